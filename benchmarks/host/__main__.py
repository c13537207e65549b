"""python -m benchmarks.host [PART ...] [--against CHECKOUT]. It needs a C++ compiler and no GPU."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
_COUNTS = "calls", "launches and products", "peak MB"
PARTS = {"workloads": _COUNTS, "options": _COUNTS, "eager": ("us",), "compiled": ("us",)}
PARTS["scan"] = _COUNTS[:2]

# Like torch's allocator for a GPU, malloc then keeps what is freed.
_SETTINGS = os.environ | dict.fromkeys(("MALLOC_TRIM_THRESHOLD_", "MALLOC_TOP_PAD_"), str(1 << 28))
_SETTINGS["MALLOC_MMAP_THRESHOLD_"] = str(32 << 20)

Table = dict[str, list[float]]


def measure(checkouts: list[Path], parts: list[str]) -> list[dict[str, Table]]:
    """Each checkout must have been built in place."""
    with tempfile.TemporaryDirectory() as folder:
        library = str(Path(folder, "idle_gpu.so"))
        build = [os.environ.get("CXX", "c++"), "-std=c++20", "-O2", "-shared", "-fPIC", "-o"]
        subprocess.run([*build, library, str(HERE / "idle_gpu.cpp")], check=True)
        command = [sys.executable, str(HERE / "worker.py"), library, *parts]
        return [
            json.loads(subprocess.check_output(command, env=_SETTINGS | {"PYTHONPATH": str(path)}))
            for path in checkouts
        ]


def show(part: str, tables: list[Table]) -> None:
    def cell(values: tuple[float, ...]) -> str:
        text = " to ".join(f"{value:.{int(value % 1 > 0 and value < 100)}f}" for value in values)
        return f"{text} ({values[1] / values[0]:.0%})" if len(values) > 1 and values[0] else text

    if part == "workloads":
        for table in tables:
            table["in all"] = [sum(column) for column in zip(*table.values(), strict=True)]
    print(f"\n| {part} | {' | '.join(PARTS[part])} |\n|{' --- |' * (1 + len(PARTS[part]))}")
    for name in tables[0]:
        columns = zip(*(table[name] for table in tables), strict=True)
        print(f"| {name} | {' | '.join(map(cell, columns))} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)}")
    parser.add_argument("--against", type=Path, help="a built checkout of an earlier commit")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(PARTS):
        parser.error(f"no such part: {', '.join(sorted(unknown))}")
    parts = arguments.parts or [part for part in PARTS if part != "scan" or not arguments.against]
    results = measure([*filter(None, [arguments.against]), HERE.parents[1]], parts)
    for part in parts:
        show(part, [result[part] for result in results])


if __name__ == "__main__":
    main()
