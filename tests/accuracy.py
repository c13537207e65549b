"""Holds a case to the accuracy rule."""

from lstm_ext.check.accuracy import errors, measure, precision
from tests.cases import Sample

__all__ = ["check", "errors", "measure", "precision"]


def check(case, device, seeds=3, state_dict=None):
    ours, limits = measure([Sample(case, seed, state_dict) for seed in range(seeds)], device)
    failures = {
        name: f"{ours[name]:.2e} > {limits[name]:.2e}"
        for name in ours
        if not ours[name] <= limits[name]
    }
    assert not failures, f"{case}: {failures}"
