"""Compares scan on the CUDA kernels with the loop, and picks the kernels."""

import copy
from contextlib import contextmanager, nullcontext
from operator import itemgetter
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import lstm_ext
from lstm_ext.backends.cuda import backend
from lstm_ext.check.accuracy import FACTOR, FLOAT64_TOLERANCE, MODES, ULPS, precision, round_operand
from lstm_ext.scanning.backends.cuda import planner
from tests.scan.cells import loop, results
from tests.scan.checks import fused

aten = torch.ops.aten


class Tf32(TorchDispatchMode):
    """Rounds the operands of every float32 GEMM, in both passes."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.overloadpacket in (aten.mm, aten.addmm, aten.bmm):
            args = (*args[:-2], *(round_operand(t, "tf32") for t in args[-2:]))
        return function(*args, **kwargs or {})


@contextmanager
def forcing(family, wanted=lambda plan: True, pick=itemgetter(0)):
    """Each pass runs a `wanted` plan of this family, by default the best. Gives those that ran."""
    device, used = backend.open_device(0), []
    if device.arch < {"stepwise": 0, "cluster": 90}.get(family, 80):
        pytest.skip(f"this GPU has no {family} family")

    def ranked(task, batch, gpu):
        options, reason = planner.all_candidates(task, batch, gpu)
        members = [c for c in options if c.plan.family == family and wanted(c.plan)]
        assert members, f"no {family} plan: {reason}"
        used.append((chosen := pick(members)).plan)
        return planner.Ranking([chosen], "")

    device.forget_choices()
    with mock.patch.object(planner, "ranked", ranked):
        yield used
    device.forget_choices()
    assert used


def row_options(steps, batch):
    """The first row is whole, and the last is empty."""
    lengths = torch.randint(1, steps + 1, (batch,))
    lengths[0], lengths[-1] = steps, 0
    return {"lengths": lengths, "resets": torch.rand(steps, batch) < 0.2}


def _pooled(run, sample, **options):
    """The rule compares norms, and one number's error is luck. So such a cell gets many losses."""
    has_a_scalar = any(parameter.numel() == 1 for parameter in sample.cell.parameters())
    runs = [results(run, sample, seed, **options) for seed in range(16 if has_a_scalar else 1)]
    return {name: torch.stack([found[name] for found in runs]) for name in runs[0]}


def assert_accurate(sample, device, mode, context=nullcontext, **options):
    """The accuracy rule, with the loop in this mode as the yardstick."""
    sample = sample.to(device, MODES[mode])
    options = {k: v.to(device) if torch.is_tensor(v) else v for k, v in options.items()}
    truth = _pooled(loop, copy.deepcopy(sample).to(device, torch.float64), **options)

    def under_context(run):
        def call(*args, **kwargs):
            with context():
                return run(*args, **kwargs)

        return _pooled(call, sample, **options)

    with precision(mode):
        with Tf32() if mode == "tf32" else nullcontext():
            theirs = under_context(loop)
        with fused():
            ours = under_context(lstm_ext.scan)
    slack = FLOAT64_TOLERANCE if mode == "float64" else ULPS * torch.finfo(MODES[mode]).eps
    for name, exact in truth.items():
        assert ours[name].dtype == theirs[name].dtype, name
        error, yardstick = (float((t[name].double() - exact).norm()) for t in (ours, theirs))
        assert error <= FACTOR * yardstick + slack * exact.norm(), (name, error, yardstick)


def assert_equals_the_loop(sample, device, mode, **options):
    """For cells that draw masks, which are others in float64."""
    sample = sample.to(device, MODES[mode])
    options = {k: v.to(device) if torch.is_tensor(v) else v for k, v in options.items()}
    with precision(mode):
        expected = results(loop, sample, **options)
        with fused():
            torch.testing.assert_close(results(lstm_ext.scan, sample, **options), expected)
