"""Runs the benchmarks on the GPU, or else on the CPU, and writes tables and a chart."""

import argparse
import sys
import traceback
import warnings
from pathlib import Path

from benchmarks import comparisons, first_call, report
from benchmarks.workloads import DEVICE
from lstm_ext import check

GROUPS = comparisons.GROUPS + ["first_call"] * (DEVICE == "cuda")
HEADLINES = "workloads", "models"
FAILED = "**Failed**"


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("groups", nargs="*", metavar="GROUP", help=f"any of {', '.join(GROUPS)} (default: all)")
    add("-k", default="", metavar="TEXT", help="only the rows whose name or shape has this text")
    add("--seconds", type=float, default=0.3, help="for each timing (default: %(default)s)")
    add("--passes", type=int, default=3, help="over workloads and models (default: %(default)s)")
    add("--out", type=Path, help="default: docs/results, or build/results for a part")
    options = parser.parse_args()
    if unknown := set(options.groups) - set(GROUPS):
        parser.error(f"no such group: {', '.join(sorted(unknown))}")
    if options.passes < 1 or options.seconds < 0:
        parser.error("--passes must be positive, and --seconds not negative")
    folder = "build" if options.groups or options.k else "docs"
    options.out = options.out or Path(__file__).parents[1] / folder / "results"
    return options


def measure(group: str, options: argparse.Namespace, results: report.Results) -> None:
    """Of several passes over a group, each row keeps the one with the median speed-up."""
    chosen = {c.label: c for c in comparisons.of_group(group) if options.k in c.label}
    rows: dict[str, list[report.Row]] = {label: [] for label in chosen}
    for label in [*chosen] * (options.passes if group in HEADLINES else 1):
        try:
            rows[label].append(row := chosen[label].measure(options.seconds))
            times = (f"{who} {seconds * 1e3:.4g} ms" for who, seconds in row.seconds.items())
            print(f"{label}: {', '.join(times)}", flush=True)
        except Exception:  # it should not cost the other rows' results
            results.notes.append(f"{FAILED}: {label}")
            traceback.print_exc()
    for passes in filter(None, rows.values()):
        if len(passes) > 1:
            passes.sort(key=report.Row.speedup)
        results.rows.append(passes[(len(passes) - 1) // 2])


def main() -> None:
    options = parse()
    warnings.simplefilter("ignore")
    options.out.mkdir(parents=True, exist_ok=True)
    stem, results = options.out / DEVICE, report.Results(check.machine(DEVICE))
    for group in options.groups or GROUPS:
        if group != "first_call":
            measure(group, options, results)
        elif not options.k:
            results.notes.append(first_call.table())
        results.save(stem.with_suffix(".json"))  # after each group, in case the run is cut short
        report.write_tables(results, stem.with_suffix(".md"))
        if group in HEADLINES:
            report.draw_chart(results, stem.with_suffix(".png"))
    print(f"Wrote {stem}.md")
    sys.exit(any(note.startswith(FAILED) for note in results.notes))


if __name__ == "__main__":
    main()
