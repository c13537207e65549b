"""The planner, on the properties of cards that are not here."""

from itertools import product

import pytest
import torch

from lstm_ext import FusedLSTM, FusedLSTMCell, explain
from lstm_ext.backends.cuda import backend, planner
from lstm_ext.backends.cuda.gpus import GPUS
from lstm_ext.backends.cuda.plan import Problem
from tests import accuracy

H100 = GPUS["H100"]


def problem(hidden, backward=False, dtype="float32", **options):
    return Problem(
        backward,
        dtype,
        options.pop("input", hidden),
        hidden,
        options.pop("output", hidden),
        **options,
    )


@pytest.mark.parametrize("name", GPUS)
def test_every_candidate_fits_the_device(name):
    gpu = GPUS[name]
    for hidden, backward, exact in product(
        [1, 25, 128, 392, 1000, 2048, 5000], [False, True], [False, True]
    ):
        p = problem(hidden, backward, exact=exact, input=31)
        for plan, _ in planner.candidates(p, gpu):
            geometry = plan.geometry(gpu)
            assert geometry.shared_bytes <= gpu.shared_bytes
            if plan.persistent:
                assert gpu.arch >= (90 if plan.family == "cluster" else 80)
                assert 0 < geometry.group_blocks * geometry.groups_at_once <= gpu.sm_count


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("backward", [False, True])
def test_an_h100_has_a_cluster_plan_for_every_hidden_size_to_512(dtype, backward):
    for hidden in [*range(1, 512, 23), 512]:
        ranking = planner.ranked(problem(hidden, backward, dtype), 8, H100)
        assert ranking[0][0].persistent
        assert {"block", "cluster"} & {plan.family for plan, _ in ranking}


@pytest.mark.parametrize("hidden", [640, 768, 1000, 1024, 1152, 1536, 2048])
@pytest.mark.parametrize("backward", [False, True])
def test_wide_layers_are_persistent_on_an_h100(hidden, backward):
    assert planner.choose(problem(hidden, backward), 8, H100).family in ("grid", "wide")


@pytest.mark.parametrize(
    "options", [{"exact": True}, {"output": 128}, {"packed": True, "ragged": True}], ids=str
)
@pytest.mark.parametrize(
    "name", ["A100", "L4", "RTX 4090", "H100", "B200", "RTX 5090", "A100 slice", "H100 slice"]
)
def test_mid_size_layers_are_persistent_everywhere_from_sm_80(name, options):
    assert all(
        planner.choose(problem(256, b, **options), 8, GPUS[name]).persistent for b in (False, True)
    )


def test_only_cluster_sizes_that_the_device_can_schedule():
    gpu = H100._replace(clusters=(66, 0, 30))
    sizes = {p.blocks for p, _ in planner.candidates(problem(256), gpu) if p.family == "cluster"}
    assert sizes == {2, 4}


def test_what_goes_to_the_cell_kernel():
    assert planner.choose(problem(256), 16, GPUS["T4"]).family == "cell"
    assert planner.choose(problem(64, dtype="float64"), 16, H100).family == "cell"
    assert planner.choose(problem(640, one_step=True), 16, H100).fuses_input
    assert planner.choose(problem(4096), 512, H100).family == "cell+cublas"


def test_a_narrow_input_is_fused():
    assert planner.choose(problem(128, input=31), 256, H100).fuses_input


@pytest.mark.parametrize("hidden", [64, 256, 1024])
def test_changing_batches_need_few_kernels(hidden):
    assert len({planner.choose(problem(hidden), batch, H100) for batch in range(1, 4096, 3)}) <= 32


@pytest.mark.sampled(0)
def test_a_new_length_compiles_nothing(cuda):
    lstm, loaded = FusedLSTM(5, 24, device=cuda), backend.open_device(0)._loaded
    counts = []
    for steps in 2, 3, 17:
        lstm(torch.randn(steps, 3, 5, device=cuda))[0].sum().backward()
        counts.append(len(loaded))
    assert counts[0] == counts[-1] >= 2


def test_explain_names_the_kernel_and_the_reason(cuda):
    lstm, x = FusedLSTM(5, 64, 2, device=cuda), torch.randn(9, 3, 5, device=cuda)
    lines = explain(lstm, x).splitlines()[2:]
    assert [line.split(":")[0].strip() for line in lines[1:]] == [
        f"{p}, {n}" for p in ("forward", "backward") for n in ("layer 0", "later layers")
    ]
    assert "a single step" in explain(lstm, x[:1]) and "a single step" not in lines[1]
    assert "do not do float64" in explain(lstm.double(), x.double())


def test_each_module_follows_its_stock_counterparts_tf32_switch(cuda):
    lstm, cell, x = (
        FusedLSTM(5, 8, device=cuda),
        FusedLSTMCell(5, 8, device=cuda),
        torch.randn(3, 5, device=cuda),
    )
    assert ["true float32" in explain(m, x) for m in (lstm, cell)] == [False, True]
    with torch.backends.cudnn.flags(allow_tf32=False):
        assert "true float32" in explain(lstm, x)
    with accuracy.precision("tf32"):
        assert "true float32" not in explain(cell, x)
