"""Estimate the cycles of a persistent kernel's time loop from its sm_90 machine code, with no GPU.

    python -m benchmarks.loop_cycles 64 128 256 --batch 16 [--with packed resets] [--list]
    python -m benchmarks.loop_cycles 64 128 256 --cell lstm    # a cell of tests/scan, through scan

It replays the consumer and producer loops on the warps of one scheduler, from the compiler's own
stall counts and scoreboards and a table of latencies. Conditional branches fall through, every wait
for another block ends at once, and every global load hits L2. So the result is the block's own
work; bank conflicts are not seen. It needs nvdisasm, on the path or named by NVDISASM.
"""

import argparse
import os
import re
import subprocess
import tempfile
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from math import inf
from pathlib import Path
from typing import Any, NamedTuple, get_args

import torch

from benchmarks.scan_programs import program_of
from lstm_ext.backends.cuda import cache, planner
from lstm_ext.backends.cuda.families.persistent import PersistentPlan
from lstm_ext.backends.cuda.gpus import GPUS
from lstm_ext.backends.cuda.plan import Dtype, Problem, ceil_div
from lstm_ext.core import cells
from lstm_ext.scanning.backends.cuda import planner as scan_planner
from tests.scan.cells import CELLS

LATENCY = {"LDS": 26, "SHFL": 26, "REDUX": 26, "MUFU": 20, "LDG": 300, "LD": 300, "LDL": 35}
LATENCY |= {"LDC": 30, "S2R": 25, "S2UR": 25, "SYNCS": 30, "BAR": 25}
READ_LATENCY, OTHER_LATENCY = 12, 15
_MEMORY = "LDS STS STAS LDG STG CCTL LDL STL SHFL"
_INTEGER = "IADD3 LOP3 ISETP SHF SEL LEA PRMT FSETP FSEL FMNMX F2FP MOV"
# The cycles for which an instruction keeps a unit busy. Four schedulers share the memory pipe.
UNITS = {"HMMA": ("tensor", 6), "MUFU": ("special", 8), "F2F": ("special", 8)}
UNITS |= dict.fromkeys(_MEMORY.split(), ("memory", 4))
UNITS |= dict.fromkeys(_INTEGER.split(), ("integer", 2))
# As in csrc/cuda/kernels/persistent/cta_group.cuh.
HANDOFF_BARRIER, PRODUCERS_BARRIER, CELL_WARPS_BARRIER = "0x1", "0x3", "0x4"
TRIPS = 6
OPTIONS: dict[str, dict[str, Any]] = {
    "packed": {"packed": True, "ragged": True},
    "lengths": {"ragged": True},
    "gru": {"kind": cells.GRU},
    **{name: {name: True} for name in ("resets", "dropout", "peephole", "states", "exact")},
}


class Instruction(NamedTuple):
    text: str
    op: str
    stall: int
    sets: int  # scoreboards
    reads: int
    waits: int
    target: int | None

    @property
    def barrier(self) -> str | None:
        return self.text.split(",")[0].split()[-1] if self.op == "BAR" else None


Code = list[Instruction]


def disassemble(cubin: bytes) -> Code:
    """The machine code of a module's only kernel."""
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(cubin)
        command = [os.environ.get("NVDISASM", "nvdisasm"), "-hex", file.name]
        listing = subprocess.check_output(command, text=True)
    body = re.split(r"\n\.text\.\w+:", listing)[1].split("//-----")[0]
    lines = re.findall(r"^(\.L\w+):|/\*\w{4,}\*/\s+([^;\n]*);.*\n\s*/\* 0x(\w{16})", body, re.M)
    labels: dict[str, int] = {}
    for at, (label, _, _) in enumerate(lines):
        if label:
            labels[label] = at - len(labels)
    code = []
    for _, text, high in (line for line in lines if not line[0]):
        control, op = int(high, 16) >> 41, re.sub(r"^@\S+ ", "", text).split()[0].split(".")[0]
        target = labels[text.split("`(")[1].split(")")[0]] if op == "BRA" else None
        fields = control & 15, control >> 5 & 7, control >> 8 & 7, control >> 11 & 63
        code.append(Instruction(text, op, *fields, target))
    return code


def _loops(code: Code) -> Iterator[range]:
    """Shortest first. Rare paths lie past the last exit, and jump back."""
    last = max(at for at, i in enumerate(code) if i.op == "EXIT")
    while not code[last - 1].text.startswith("BRA `") and code[last].text.strip() != "EXIT":
        last += 1  # a loop may end in a conditional exit
    spans = (range(i.target, at + 1) for at, i in enumerate(code[:last]) if i.target is not None)
    return iter(sorted(filter(None, spans), key=len))


def _trip(code: Code, loop: range, cell_warp: bool = True) -> Code:
    """A warp that has no cells skips whatever it can without missing a GEMM or a barrier."""
    path, at = [], loop.start
    while at in loop:
        path.append(i := code[at])
        at += 1
        if i.target is not None and at <= i.target < loop.stop:
            needed = any(
                j.op == "HMMA" or j.barrier not in (None, CELL_WARPS_BARRIER)
                for j in code[at : i.target]
            )
            if i.text.startswith("BRA `") or not (cell_warp or needed):
                at = i.target
    return path


def time_loops(code: Code) -> tuple[range, range | None]:
    """The consumers' time loop, and the producers' if there are any."""

    def barriers(loop: range) -> set[str | None]:
        return {code[at].barrier for at in loop} - {None}

    consumers = next(
        loop
        for loop in _loops(code)
        if any(code[at].op == "HMMA" for at in loop)
        and barriers(loop)
        and PRODUCERS_BARRIER not in barriers(loop)
    )
    apart = (loop for loop in _loops(code) if not set(loop) & set(consumers))
    return consumers, next((loop for loop in apart if HANDOFF_BARRIER in barriers(loop)), None)


@dataclass
class Warp:
    path: Code
    ready: int = 0
    issued: list[int] = field(default_factory=list)
    boards: list[int] = field(default_factory=lambda: [0] * 8)
    arrivals: Counter[str | None] = field(default_factory=Counter)

    def instruction(self, offset: int = 0) -> Instruction:
        return self.path[(len(self.issued) + offset) % len(self.path)]


def replay(paths: list[Code]) -> list[int]:
    """When the first warp issues each instruction of a late trip, and then starts the next."""
    warps, clock = [Warp(path) for path in paths], 0
    free: Counter[str] = Counter()
    members = {
        name: [warp for warp in warps if name in {i.barrier for i in warp.path}]
        for name in {i.barrier for path in paths for i in path} - {None}
    }

    def earliest(warp: Warp) -> float:
        i, name = warp.instruction(), warp.instruction(-1).barrier
        if name and any(other.arrivals[name] < warp.arrivals[name] for other in members[name]):
            return inf
        unit = UNITS.get(i.op, ("", 0))[0]
        waited = (warp.boards[board] for board in range(6) if i.waits >> board & 1)
        return max(clock, warp.ready, free[unit] - 8 * (unit == "memory"), *waited)

    while len(warps[0].issued) <= TRIPS * len(paths[0]):
        warp = min(warps, key=earliest)
        now, i = int(earliest(warp)), warp.instruction()
        start = now
        if i.op in UNITS:
            unit, cycles = UNITS[i.op]
            words = 4 if ".128" in i.text else 2 if ".64" in i.text else 1
            start = max(now, free[unit])
            free[unit] = start + cycles * (words if unit == "memory" else 1)
        warp.boards[i.sets] = max(warp.boards[i.sets], start + LATENCY.get(i.op, OTHER_LATENCY))
        warp.boards[i.reads] = max(warp.boards[i.reads], start + READ_LATENCY)
        warp.ready, clock = now + max(i.stall, 1) + LATENCY["BAR"] * (i.op == "BAR"), now + 1
        warp.arrivals[i.barrier] += 1
        warp.issued.append(now)
    last = warps[0].issued[-len(paths[0]) - 1 :]
    return [cycle - last[0] for cycle in last]


class Trips(NamedTuple):
    """A step's cycles for each role with a scheduler to itself, and when they share one."""

    consumers: int
    producers: int
    together: int
    listing: str


def _steps(role: list[Code]) -> int:
    """The time steps in one trip round the loop."""
    return sum(i.barrier == HANDOFF_BARRIER for i in role[0]) if role else 1


def trips(plan: PersistentPlan) -> Trips:
    code = disassemble(cache.cubin(plan.kernel(), 90))
    consumer_loop, producer_loop = time_loops(code)
    cell_warp = ceil_div(plan.rows * plan.units, 128 * plan.width)
    consumers = [_trip(code, consumer_loop, warp < cell_warp) for warp in range(plan.warps // 4)]
    producers = [_trip(code, producer_loop)] if producer_loop else []
    alone = [replay(role) if role else [0] for role in (consumers, producers)]
    listing = "\n\n".join(
        "\n".join(f"{cycle:5} {i.text}" for cycle, i in zip(cycles, role[0], strict=False))
        for cycles, role in zip(alone, (consumers, producers), strict=True)
        if role
    )
    together = replay(consumers + producers)[-1] // _steps(consumers)
    return Trips(
        alone[0][-1] // _steps(consumers), alone[1][-1] // _steps(producers), together, listing
    )


def best_plan(problem: Problem, batch: int, cell: str | None) -> PersistentPlan:
    if cell is None:
        plans = [plan for plan, _ in planner.ranked(problem, batch, GPUS["H100"])]
    else:
        sample = CELLS[cell](2, batch, problem.input, problem.hidden)
        program = program_of(*sample.to("cpu", getattr(torch, problem.dtype)))
        task = scan_planner.Task(program, problem, saves_wide=True)
        candidates, reason = scan_planner.all_candidates(task, batch, GPUS["H100"])
        if reason:
            raise SystemExit(f"{cell} has no persistent kernel: {reason}")
        plans = [candidate.plan for candidate in candidates]
    return next(plan for plan in plans if isinstance(plan, PersistentPlan))


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.loop_cycles", None, __doc__, None, [], argparse.RawTextHelpFormatter
    )
    parser.add_argument("hidden", type=int, nargs="+")
    parser.add_argument("--batch", type=int, default=16)
    parser.add_argument("--input", type=int, default=512)
    parser.add_argument("--dtype", choices=get_args(Dtype), default="float32")
    parser.add_argument("--with", dest="options", choices=OPTIONS, nargs="*", default=[])
    parser.add_argument("--cell", choices=CELLS, help="in place of the built-in LSTM")
    parser.add_argument("--list", action="store_true", help="print when each instruction issues")
    arguments = parser.parse_args()
    options = {name: v for option in arguments.options for name, v in OPTIONS[option].items()}
    print("hidden  pass     consumers producers  together  plan")
    for hidden in arguments.hidden:
        for backward in False, True:
            sizes = arguments.input, hidden, hidden
            problem = Problem(backward, arguments.dtype, *sizes, fills_h_prev=backward, **options)
            plan = best_plan(problem, arguments.batch, arguments.cell)
            consumers, producers, together, listing = trips(plan)
            name = "backward" if backward else "forward"
            print(f"{hidden:6}  {name:8} {consumers:9} {producers:9} {together:9}", end="  ")
            print(f"{plan.family}, {plan.describe()}" + f"\n{listing}" * arguments.list)


if __name__ == "__main__":
    main()
