"""Generated kernels compile with NVRTC for every architecture."""

import re

import pytest
import torch

from benchmarks.scan_programs import program_of
from lstm_ext.backends.cuda import compiler
from lstm_ext.backends.cuda.gpus import GPUS
from lstm_ext.scanning.backends.cuda import planner
from tests.scan.cuda.cells import CELLS, PERSISTENT

CARDS = "T4", "A100", "RTX 3090", "L4", "H100", "B200", "RTX 5090"
USUAL = [("every_function", "T4"), ("shuffling", "RTX 5090"), ("decaying_gru", "H100")]


def best_plans(name, card, dtype=torch.float32, sizes=(16, 256)):
    program = program_of(*CELLS[name](2, sizes[0], 8, sizes[1]).to("cpu", dtype))
    for backward in False, True:
        task = planner.task_of(program, backward, True, exact=dtype == torch.float32)
        yield planner.ranked(task, sizes[0], GPUS[card]).candidates[0].plan


@pytest.mark.parametrize(
    ("name", "card"),
    [
        pytest.param(name, card, marks=[] if (name, card) in USUAL else pytest.mark.slow)
        for name in CELLS
        for card in CARDS
    ],
)
def test_every_cell_compiles(name, card):
    for plan in best_plans(name, card):
        log = compiler.compile_kernel(plan.kernel(), GPUS[card].arch).log
        # A few registers may spill, and a sine takes some local memory. A whole object must not.
        (local_bytes,) = re.findall(r"(\d+) bytes stack frame", log)[:1]
        assert int(local_bytes) <= 64 and "warning" not in log, (plan, log)


@pytest.mark.sampled(0)
def test_which_cells_are_persistent():
    found = [name for name in CELLS if all(p.persistent for p in best_plans(name, "H100"))]
    assert sorted(found) == sorted(PERSISTENT)
