"""Each kernel family against float64, on ordinary and on hard numbers."""

from dataclasses import replace

import pytest
import torch

from lstm_ext import _native
from lstm_ext.backends import cpu
from tests import accuracy, pretrained
from tests.cases import Case, Sample

pytestmark = pytest.mark.usefixtures("poisoned_memory")

FAMILIES = ["block", "cluster", "grid", "cell", "cell+cublas"]
MODES = ["tf32", "float32", "float16", "bfloat16"]
EMULATED = [pytest.param(family, marks=pytest.mark.sampled(2)) for family in FAMILIES]


def slow(*values):
    return [pytest.param(value, marks=pytest.mark.slow) for value in values]


@pytest.fixture(params=[*_native.instruction_sets(), *EMULATED])
def target(request, monkeypatch):
    """The device, with one build of the CPU kernels or one CUDA family forced."""
    if request.param not in FAMILIES:
        monkeypatch.setattr(cpu, "instruction_set", request.param)
        return "cpu"
    request.getfixturevalue("force_family")(request.param)
    return request.getfixturevalue("cuda")


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"gradient_scale": 1e-12},
        {"state_scale": 5.0},
        {"input_scale": 1e4},
        {"input_scale": 1e-6, "state_scale": 1e-6, "bias": False},
        {"weight_scale": 1e-7},
    ],
    ids=str,
)
def test_ranges(target, mode, changes):
    if mode == "float16" and min(changes.values(), default=1) < 1e-4:
        pytest.skip("below float16's range")
    accuracy.check(Case(mode, steps=5, batch=48, hidden=24, **changes), target)


@pytest.mark.parametrize("mode", ["tf32", "float16", "bfloat16"])
def test_states_of_300(target, mode):
    accuracy.check(Case(mode, steps=5, batch=48, hidden=24, state_scale=300.0), target)


@pytest.mark.sampled(1)
def test_states_of_300_in_true_float32(target):
    """Nearly every gate saturates, so a row's error is one rounding of one sum, in the yardstick
    too. The ratio of two such errors says nothing, and only norms over many rows are compared."""
    case = Case("float32", steps=2, batch=2000, hidden=24, state_scale=300.0)
    ours, limits = accuracy.measure([Sample(case, seed) for seed in range(2)], target)
    assert not [name for name in ours if "row" not in name and not ours[name] <= limits[name]]


@pytest.mark.sampled(2)
@pytest.mark.parametrize("mode", ["float32", "bfloat16", *slow("tf32", "float16")])
def test_forget_bias_of_6_over_512_steps(target, mode):
    accuracy.check(Case(mode, steps=512, batch=8, hidden=24, forget_bias=6.0), target, seeds=2)


@pytest.mark.parametrize(
    ("hidden", "mode"),
    [  # Each size has two of the modes, and the other two are slow.
        pytest.param(hidden, mode, marks=[pytest.mark.slow] * ((row + column) % 2))
        for row, hidden in enumerate([25, 200, 256, 392, 512])
        for column, mode in enumerate(MODES)
    ],
)
def test_hidden_sizes_with_the_planners_choice(device, hidden, mode):
    accuracy.check(Case(mode, steps=4, batch=9, input=33, hidden=hidden), device, seeds=2)


@pytest.mark.parametrize(("hidden", "mode"), [(640, "bfloat16"), (1000, "tf32"), (1152, "float16")])
def test_wide_layers(device, hidden, mode):
    accuracy.check(Case(mode, steps=3, batch=3, hidden=hidden), device, seeds=1)


@pytest.mark.parametrize(
    ("model", "mode"),
    [
        *(("silero", mode) for mode in MODES),
        *(pytest.param("resemblyzer", mode, marks=pytest.mark.slow) for mode in MODES[1:]),
        pytest.param("resemblyzer", "tf32", marks=pytest.mark.sampled(0)),
    ],
)
def test_pretrained_weights(device, model, mode):
    shape, scale = {
        "resemblyzer": ({"input": 40, "hidden": 256, "layers": 3, "steps": 8}, 0.05),
        "silero": ({"input": 128, "hidden": 128, "steps": 24}, 0.5),
    }[model]
    case = Case(mode, batch=8, state=False, input_scale=scale, **shape)
    accuracy.check(case, device, state_dict=pretrained.state_dict(model))


@pytest.mark.parametrize("mode", MODES)
def test_repeated_calls_give_identical_bits(target, mode):
    sample = Sample(Case(mode, steps=9, hidden=24, batch=19), 0)
    with accuracy.precision(mode):
        first, second = sample.fused(target), sample.fused(target)
    assert all(torch.equal(first[name], second[name]) for name in first)


@pytest.mark.parametrize("mode", ["tf32", "float32", "bfloat16"])
@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("where", ["x", "h0", "c0", "dy", "weight_hh_l0"])
def test_non_finite_values_spread_as_in_the_reference(target, mode, value, where):
    sample = Sample(Case(mode, steps=9, hidden=24), 0)
    tensors = sample.inputs | {
        "dy": sample.incoming[0],
        "weight_hh_l0": sample.module.weight_hh_l0.data[None],
    }
    tensors[where][len(tensors[where]) // 2, 2, 3] = value
    with accuracy.precision(mode):
        ours = sample.fused(target)
    truth = sample.reference(target)
    for name in "y", "h_n", "c_n", "dx":
        assert torch.equal(ours[name].isfinite(), truth[name].isfinite()), name
        finite = truth[name].isfinite()
        torch.testing.assert_close(
            ours[name][finite].double(), truth[name][finite], atol=0.05, rtol=0.05
        )


@pytest.mark.parametrize(
    "case",
    [
        Case(),
        Case(steps=1, layers=2),
        Case(proj=3, bidirectional=True, peephole=True, lengths=True, resets=True),
    ],
    ids=str,
)
def test_gradcheck(device, case):
    sample = Sample(
        replace(case, mode="float64", hidden=4, input=2, batch=2, steps=min(case.steps, 3)), 0
    )
    module = sample.module.to(device)
    names, weights = zip(*module.named_parameters(), strict=True)

    def call(x, h0, c0, *weights):
        arguments = x, (h0, c0), sample.lengths, sample.resets
        y, state = torch.func.functional_call(
            module, dict(zip(names, weights, strict=True)), arguments
        )
        return y, *state

    inputs = [t.nan_to_num().to(device).requires_grad_() for t in sample.inputs.values()]
    assert torch.autograd.gradcheck(call, [*inputs, *weights], fast_mode=True)
