"""The kernels compile with NVRTC for every architecture, and do not spill."""

import pytest

from lstm_ext.backends.cuda import compiler, planner
from lstm_ext.backends.cuda.gpus import GPUS
from lstm_ext.backends.cuda.kernel import Kernel, support_kernel
from lstm_ext.backends.cuda.plan import Problem
from tests.backends.cuda.assembler import compile_cleanly

CARDS = ["T4", "A100", "L4", "H100", "RTX 5090"]
CARDS += [pytest.param(card, marks=pytest.mark.slow) for card in ("RTX 3090", "B200")]
EVERY_OPTION = {
    "packed": True,
    "ragged": True,
    "resets": True,
    "dropout": True,
    "peephole": True,
    "forget_gate": False,
}
# dtype, input, hidden, output, batch, options
SPREAD = [
    ("float32", 31, 25, 25, 3, {}),
    ("float32", 31, 128, 128, 256, {}),
    ("bfloat16", 192, 192, 192, 2000, {"directions": 2}),
    ("float16", 400, 200, 200, 64, EVERY_OPTION),
    ("float32", 256, 256, 256, 32, {"exact": True}),
    ("float32", 196, 392, 392, 136, {"directions": 2}),
    ("float32", 512, 512, 512, 1, {}),
    ("float16", 512, 1024, 512, 32, {}),
    ("bfloat16", 2048, 2048, 2048, 8, {}),
    ("float32", 640, 640, 640, 16, {"one_step": True}),
    ("float64", 9, 33, 33, 5, EVERY_OPTION),
]


@pytest.mark.parametrize("card", CARDS)
@pytest.mark.parametrize("row", SPREAD, ids=lambda row: f"{row[0]}-{row[2]}")
def test_plans_compile_without_spills(card, row):
    *shape, batch, options = row
    for backward in False, True:
        problem = Problem(backward, *shape, **options)
        plan = planner.choose(problem, batch, GPUS[card])
        compile_cleanly(plan, GPUS[card])


@pytest.mark.parametrize("card", ["T4", "H100", "RTX 5090"])
@pytest.mark.parametrize("dtype", ["float32", "float64", "float16", "bfloat16"])
def test_support_kernels_compile(card, dtype):
    cubin, log = compiler.compile_kernel(support_kernel(dtype), GPUS[card].arch)
    assert b"prepare" in cubin and "warning" not in log, log


def test_failures_say_what_to_do():
    with pytest.raises(RuntimeError, match=r"cannot compile for sm_31\. Install"):
        compiler.compile_kernel(support_kernel("float32"), 31)
    with pytest.raises(RuntimeError, match=r"(?s)unfuse.*kNonsense"):
        compiler.compile_kernel(
            Kernel("cuda/kernels/support/support.cu", (("DTYPE", "kNonsense"),)), 90
        )
