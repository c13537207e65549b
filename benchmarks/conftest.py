"""Turns each module's `rows(shapes)` into a benchmark for every row, pass and contender."""

import os
import re
from functools import partial
from pathlib import Path
from typing import Any

import pytest
from pytest_benchmark.fixture import BenchmarkFixture

from benchmarks import report
from benchmarks.workloads import DEVICE, Call, Workload
from lstm_ext import check

os.environ["PYTHONWARNINGS"] = "error:lstm_ext has set aside"  # pytest.ini's rule, for subprocesses
_MEASURED = pytest.StashKey[list[BenchmarkFixture]]()


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("lstm_ext benchmarks").addoption
    add("--passes", type=int, default=3, help="turns of each row's contenders (default: 3)")
    add("--results", type=Path, metavar="FOLDER", help="update the tables and chart in FOLDER")
    add(
        "--shape",
        action="append",
        default=[],
        type=Workload.parse,
        metavar="STEPS,BATCH,INPUT,HIDDEN[,LAYERS]",
        help="time this shape in place of the built-in ones; may be repeated",
    )


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    options = metafunc.config.option
    turns = {
        "-".join(_slug(part) for part in (r.group, r.setting, r.name, who, f"{n + 1}")): (r, who)
        for r in metafunc.module.rows(options.shape)
        for n in range(options.passes)
        for who in r.contenders
    }
    metafunc.parametrize("measure", turns.values(), ids=list(turns), indirect=True)


def _slug(text: str) -> str:
    """In characters that `-k` takes."""
    return re.sub(r"[^\w-]+", "_", text).strip("_")


@pytest.fixture
def measure(request: pytest.FixtureRequest, benchmark: BenchmarkFixture) -> Call:
    row, contender = request.param
    benchmark.params = None  # saved runs hold the row's description, not its functions
    request.config.stash.setdefault(_MEASURED, []).append(benchmark)
    return partial(row.measure, contender, benchmark)


@pytest.hookimpl(trylast=True)
def pytest_terminal_summary(terminalreporter: Any, config: pytest.Config) -> None:
    timed = [b for b in config.stash.get(_MEASURED, []) if b.stats and not b.has_error]
    if not timed:
        return
    results = report.Results.of(
        check.machine(DEVICE), [b.extra_info | {"seconds": b.stats["median"]} for b in timed]
    )
    terminalreporter.write_line(results.tables())
    if folder := config.getoption("results"):
        results.update(folder / DEVICE)


def pytest_benchmark_update_machine_info(machine_info: dict[str, Any]) -> None:
    machine_info["lstm_ext"] = check.machine(DEVICE)
