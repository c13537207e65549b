"""Plain `pytest` runs a sample of the costly tests' cases, and `pytest --rest` runs the others.

Naming a path, or selecting with -k, runs every case.
"""

import random
from collections import defaultdict

import pytest


def pytest_addoption(parser):
    parser.addoption("--rest", action="store_true", help="run what plain pytest leaves out")


def pytest_configure(config):
    config.addinivalue_line("markers", "sampled(count): plain pytest runs so many of these cases")


def sample_size(item):
    """None if the case always runs. Cases that build CUDA kernels are sampled without a marker."""
    if item.get_closest_marker("slow") or item.get_closest_marker("third_party"):
        return None
    if any(mark.args[0] for mark in item.iter_markers("skipif")):
        return None  # it must not take the place of a case that can run
    if mark := item.get_closest_marker("sampled"):
        return mark.args[0]
    return 1 if "cuda" in item.fixturenames or "cuda" in item.nodeid else None


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    whole_suite = config.args_source is config.ArgsSource.TESTPATHS and not config.option.keyword
    if not (whole_suite or config.option.rest):
        return
    pools = defaultdict(list)
    for item in items:
        if (size := sample_size(item)) is not None:
            pools[item.nodeid.partition("[")[0], size].append(item)
    rest = set()
    for (test, size), cases in pools.items():
        random.Random(test).shuffle(cases)
        rest.update(cases[size:])
    config.hook.pytest_deselected(items=[i for i in items if (i in rest) != config.option.rest])
    items[:] = [item for item in items if (item in rest) == config.option.rest]
