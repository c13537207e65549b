"""Compares scan with the loop."""

import copy
import warnings
from contextlib import contextmanager

import torch

import lstm_ext
from lstm_ext.check.accuracy import FACTOR, ULPS
from lstm_ext.engines import observer
from tests.scan.cells import loop, results


@contextmanager
def fused():
    """Every scan inside must run the kernels."""
    routes = []

    def note(event, run):
        routes.extend([event.route] * (event.owner is not None))
        return run()

    with warnings.catch_warnings(), observer.observing(note):
        warnings.filterwarnings("error", "lstm_ext")
        yield
    assert routes and all(route.fused for route in routes), routes


def assert_equals_the_loop(sample, tolerance=1e-11, **options):
    """In float64, on a first call and a repeated one."""
    sample = sample.to("cpu", torch.float64)
    expected = results(loop, sample, **options)
    for _ in range(2):
        with fused():
            found = results(lstm_ext.scan, sample, **options)
        torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance, equal_nan=True)


def assert_as_accurate_as_the_loop(sample, dtype, context=torch.enable_grad, **options):
    """The accuracy rule, with the loop in this dtype as the yardstick."""
    sample = sample.to("cpu", dtype)
    truth = results(loop, copy.deepcopy(sample).to("cpu", torch.float64), **options)

    def under_context(run):
        def call(*args, **kwargs):
            with context():
                return run(*args, **kwargs)

        return results(call, sample, **options)

    theirs = under_context(loop)
    with fused():
        ours = under_context(lstm_ext.scan)
    for name, exact in truth.items():
        assert ours[name].dtype == theirs[name].dtype, name
        error, yardstick = ((t[name].double() - exact).norm() for t in (ours, theirs))
        assert error <= FACTOR * yardstick + ULPS * torch.finfo(dtype).eps * exact.norm(), name
