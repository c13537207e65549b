"""Records a cell's first steps, and finds the program for them.

Every call records, so nothing is ever stale: the recording is the key of the cache.
"""

import pickle
import random
from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lstm_ext.scanning import torch_private
from lstm_ext.scanning.arguments import FlatCell
from lstm_ext.scanning.loop import Loop
from lstm_ext.scanning.program.ir import Program
from lstm_ext.scanning.program.passes import program_of
from lstm_ext.scanning.tracing.lowering import RESHAPES, lower
from lstm_ext.scanning.tracing.recorder import Recorder
from lstm_ext.scanning.tracing.trace import STATE, Trace, Unfusable, bound, name_of

_CHANGES = "its first two steps differ in more than the input and the state, as when it counts them"


class Plan:
    """All that calls with the same trace share."""

    def __init__(self, *recorded: Any) -> None:
        self.trace = trace = Trace.of(*recorded)
        self.draws = [index for index, entry in enumerate(trace.entries) if entry.is_draw]
        # By the cell's code, once its second step has matched its first: the states' dtypes,
        # which autocast may have changed, or why it is not fused.
        self.verdicts: dict[Any, list[torch.dtype] | str] = {}
        self._programs: dict[Any, Program] = {}
        self.failure: Unfusable | None = None
        try:
            self.lowered = lower(trace)
        except Unfusable as error:
            self.failure = error.with_traceback(None)

    def program(self, needed: tuple[bool, ...], rebuilds_states: bool) -> Program:
        key = needed, rebuilds_states
        if key not in self._programs:
            step, *_, dtype, weight_dtype = self.lowered
            self._programs[key] = program_of(step, dtype, weight_dtype, *key)
        return self._programs[key]


_cached_plan = lru_cache(512)(Plan)


def _plan_of(recording: Recorder, batch: int, autocast: bool) -> Plan:
    return _cached_plan(tuple(recording.entries), recording.results, batch, autocast)


class Fusion(NamedTuple):
    plan: Plan
    recordings: list[Recorder]
    dtypes: list[torch.dtype]


def fuse(cell: FlatCell, loop: Loop) -> Fusion | str:
    """Takes one or two steps of the loop. A string says why the loop must take the rest too."""
    recordings = [_record(cell, loop, notes_lines=False)]
    if refusal := recordings[0].refusal:
        return refusal
    plan = _plan_of(recordings[0], loop.walk.batch, cell.autocast)
    code = _code_of(cell.cell)
    verdict = plan.verdicts.get(code)
    # On a GPU the numbers that a seed gives depend on how many steps were recorded.
    if verdict is None or (plan.draws and not loop.states[0].is_cpu):
        seeds = _other_generators() if verdict is None else None
        recordings.append(second := _record(cell, loop, notes_lines=True))
        if second.refusal:
            return second.refusal
    if verdict is None:
        if seeds != _other_generators():
            return "it draws random numbers from Python or NumPy"
        later = _plan_of(second, loop.walk.batch, cell.autocast)
        if later.failure:
            verdict = _reason(later.failure, second)
        elif plan.failure or not _are_alike(recordings, plan, later):
            return _CHANGES
        else:
            verdict = [state.dtype for state in loop.states]
        plan.verdicts[code] = verdict
    return verdict if isinstance(verdict, str) else Fusion(plan, recordings, verdict)


def _record(cell: FlatCell, loop: Loop, notes_lines: bool) -> Recorder:
    recorder = Recorder(notes_lines)

    def step(inputs: Sequence[Tensor], states: Sequence[Tensor]) -> Sequence[Tensor]:
        # Aliases tell a state from the same tensor in another place, such as the cell's closure.
        results = recorder.record(cell, inputs, [state.view_as(state) for state in states])
        cell.check(states, results)
        return results

    # A checkpoint expects as many saved tensors when it repeats a call, which may record less.
    with torch_private.without_saved_tensor_hooks():
        loop.advance(step)
    return recorder


def _other_generators() -> Any:
    return random.getstate(), pickle.dumps(np.random.get_state())


def _code_of(cell: Any) -> Any:
    if isinstance(cell, partial):
        return _code_of(cell.func)
    return getattr(cell, "__code__", type(cell))


def _reason(failure: Unfusable, recording: Recorder) -> str:
    assert failure.entry is not None and recording.lines is not None
    op = recording.entries[failure.entry][0]
    if op == STATE:
        return f"the state {failure}"
    return f"{name_of(op)} at {recording.lines[failure.entry]} {failure}"


def _are_alike(recordings: Sequence[Recorder], first: Plan, second: Plan) -> bool:
    """Their traces may differ in what changes no value, such as a copy or autocast's casts."""
    numbers = [
        [repr(slot) for slot in r.slots if not isinstance(slot, torch.Generator)]
        for r in recordings
    ]
    invariants = [[t.detach() for t in r.invariants.values()] for r in recordings]
    programs = [(plan.lowered.step, _operations(plan.trace)) for plan in (first, second)]
    if programs[0] != programs[1] or numbers[0] != numbers[1]:
        return False
    if len(invariants[0]) != len(invariants[1]):
        return False
    return all(
        a.shape == b.shape and (a.is_set_to(b) or bool(((a == b) | (a != a)).all()))
        for a, b in zip(*invariants, strict=True)
    )


def _operations(trace: Trace) -> list[Any]:
    """Without their tensors and numbers."""
    entries = (entry for entry in trace.entries if name_of(entry.op) not in RESHAPES)
    return [
        (entry.op, bound(entry, lambda given: getattr(given, "values", None))) for entry in entries
    ]
