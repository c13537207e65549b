"""The benchmarks run and write their tables. No time is judged."""

import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.report import Results


def timing(name, contender, seconds):
    row = {"group": "workloads", "setting": "eager", "name": name, "shape": "5 x 2, train"}
    return row | {"contender": contender, "seconds": seconds}


def test_a_row_keeps_the_pass_with_the_median_speedup():
    passes = [(9, 1), (2, 2), (12, 4)]
    timings = [timing("a", *t) for p in passes for t in zip(("stock", "ours"), p, strict=True)]
    results = Results.of("machine", [*timings, timing("b", "stock", 1), timing("b", "ours", 3)])
    assert [row.seconds for row in results.rows] == [
        {"stock": 12, "ours": 4},
        {"stock": 1, "ours": 3},
    ]
    assert "ours 1.00x (least 0.33x)" in results.tables() and "**0.33x**" in results.tables()


@pytest.mark.sampled(0)
def test_a_run_updates_the_results(tmp_path, monkeypatch):
    monkeypatch.delenv("PYTEST_XDIST_WORKER", raising=False)  # it turns the timing off

    def run(rows):
        command = [sys.executable, "-m", "pytest", "benchmarks", "--shape=3,1,4,8", "--passes=1"]
        command += ["--benchmark-max-time=0", f"--results={tmp_path}", "-k", rows]
        subprocess.run(command, cwd=Path(__file__).parents[1], check=True)
        return Results.load(next(tmp_path.glob("*.json"))).rows

    first, both = run("workloads"), run("gru or serving")
    assert both[: len(first)] == first and all(row.speedups() for row in both)
    assert {"workloads", "gru"} <= {row.group for row in both}
    assert {path.suffix for path in tmp_path.iterdir()} == {".json", ".md", ".png"}
