"""python -m benchmarks.host [PART ...]. It needs a C++ compiler and no GPU."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
_COUNTS = "calls", "launches and GEMMs", "peak MB"
PARTS = {"workloads": _COUNTS, "options": _COUNTS, "scan": _COUNTS, "time": ("us",)}

# Like torch's allocator for a GPU, malloc then keeps what is freed.
_SETTINGS = dict.fromkeys(("MALLOC_TRIM_THRESHOLD_", "MALLOC_TOP_PAD_"), str(1 << 28))
_SETTINGS |= {"MALLOC_MMAP_THRESHOLD_": str(32 << 20), "CUDA_VISIBLE_DEVICES": ""}

Table = dict[str, list[float]]


def measure(parts: list[str]) -> dict[str, Table]:
    with tempfile.TemporaryDirectory() as folder:
        library = str(Path(folder, "idle_gpu.so"))
        build = [os.environ.get("CXX", "c++"), "-std=c++20", "-O2", "-shared", "-fPIC", "-o"]
        subprocess.run([*build, library, str(HERE / "idle_gpu.cpp")], check=True)
        command = [sys.executable, "-m", "benchmarks.host.worker", library, *parts]
        output = subprocess.check_output(command, cwd=HERE.parents[1], env=os.environ | _SETTINGS)
    tables: dict[str, Table] = json.loads(output)
    return tables


def show(part: str, table: Table) -> None:
    if part == "workloads":
        table["in all"] = [sum(column) for column in zip(*table.values(), strict=True)]
    print(f"\n| {part} | {' | '.join(PARTS[part])} |\n|{' --- |' * (1 + len(PARTS[part]))}")
    for name, values in table.items():
        figures = (f"{value:.{int(value % 1 > 0 and value < 100)}f}" for value in values)
        print(f"| {name} | {' | '.join(figures)} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)}")
    parts = parser.parse_args().parts or list(PARTS)
    if unknown := set(parts) - set(PARTS):
        parser.error(f"no such part: {', '.join(sorted(unknown))}")
    for part, table in measure(parts).items():
        show(part, table)


if __name__ == "__main__":
    main()
