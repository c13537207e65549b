"""Runs a job with torch's recurrent layers and with ours, and says what was gained."""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from statistics import median
from typing import Any, NamedTuple

import torch

from lstm_ext.convert import dispatch
from lstm_ext.diagnostics import replay, stopwatch
from lstm_ext.diagnostics.layers import Layer
from lstm_ext.diagnostics.recorder import HAND_WRITTEN, Recorder, Usage, recording, uncompiled
from lstm_ext.diagnostics.table import Row, Table, milliseconds
from lstm_ext.engines import observer

SIDES = TORCH, OURS = "torch", "lstm_ext"


class LayerGain(NamedTuple):
    """A layer's seconds in one run of the job, forward and backward."""

    name: str
    torch_seconds: float
    seconds: float

    @property
    def speedup(self) -> float:
        return self.torch_seconds / self.seconds


@dataclass(frozen=True, repr=False)
class Comparison:
    """It prints as a table. Times are medians, for one run of the job."""

    torch_seconds: float
    seconds: float
    recurrent_share: float  # of the job's time with torch's layers
    layers: list[LayerGain]
    difference: float | None  # the largest in what the job returned, if anything
    torch_peak_bytes: int | None  # on the GPU, if the job used one
    peak_bytes: int | None
    runs: int
    table: Table

    @property
    def speedup(self) -> float:
        return self.torch_seconds / self.seconds

    def __repr__(self) -> str:
        return str(self.table)

    def _repr_html_(self) -> str:
        return self.table._repr_html_()


def compare(fn: Callable[[], Any], *, seconds: float = 3.0) -> Comparison:
    """Time `fn()` with torch's recurrent layers and with lstm_ext's, taking turns.

    `fn` is run many times: at least 13, and for about `seconds`. So a training step trains its
    model. The model may be fused, frozen or neither, and `enable()` is left as it was found.
    """
    if not callable(fn):
        raise TypeError(f"compare takes a function of no arguments, got {type(fn).__name__}")
    if not 0 <= seconds < float("inf"):
        raise ValueError(f"seconds must be finite and not negative, got {seconds}")
    runs = 0

    def job() -> Any:
        nonlocal runs
        runs += 1
        return fn()

    with uncompiled():
        for side in SIDES:  # compiles kernels, and lets optimizers make their state
            with _using(side):
                job()
        device = "cuda" if torch.cuda.is_initialized() else "cpu"
        first, torch_peak = _replayed(job, TORCH, device)
        ours, peak = _replayed(job, OURS, device)
        drift = replay.largest_difference(first, _replayed(job, TORCH, device)[0])
        whole = _in_turns(dict.fromkeys(SIDES, job), device, seconds * 2 / 3, least_turns=3)
        profiles = _profile(job, device, seconds / 3)

    rows, layers = _by_layer(profiles)
    shares = {side: median(run.share for run in profiles[side]) for side in SIDES}
    difference = replay.largest_difference(first, ours)
    above = [
        f"The whole job runs {whole[TORCH] / whole[OURS]:.2f}x as fast: "
        f"{milliseconds(whole[TORCH])} ms with torch's layers, {milliseconds(whole[OURS])} ms with "
        "lstm_ext's.",
        f"Recurrent layers take {shares[TORCH]:.0%} of its time with torch's, and "
        f"{shares[OURS]:.0%} with lstm_ext's.",
    ]
    if not rows:
        above[1:] = ["None of torch's recurrent layers ran, so any gain is noise.", HAND_WRITTEN]
    below = _on_results(difference, drift, profiles[OURS][0].usages)
    if threading.active_count() > 1 and any(_is_brief(u) for u in profiles[TORCH][0].usages):
        below.append(
            "Other threads exist, so torch's operators stayed hooked, which adds about 20 "
            "microseconds to each call on torch's side. Calls as short as these look better for it."
        )
    if torch_peak and peak:
        below.append(
            f"Peak GPU memory: {torch_peak / 2**20:,.0f} MB with torch's layers, "
            f"{peak / 2**20:,.0f} MB with lstm_ext's."
        )
    table = Table(rows, above, [*below, f"The job was run {runs:,} times."])
    times = whole[TORCH], whole[OURS]
    return Comparison(*times, shares[TORCH], layers, difference, torch_peak, peak, runs, table)


@contextmanager
def _using(side: str) -> Iterator[None]:
    earlier, observer.use_torch = observer.use_torch, side == TORCH
    try:
        with dispatch.disable() if side == TORCH else dispatch.enable():
            yield
    finally:
        observer.use_torch = earlier


def _in_turns(
    calls: dict[str, Callable[[], Any]], device: str, seconds: float, least_turns: int
) -> dict[str, float]:
    sides = {side: partial(_using, side) for side in SIDES}
    return stopwatch.medians(calls, device, seconds / 2, sides, 0, least_turns)


def _replayed(job: Callable[[], Any], side: str, device: str) -> tuple[list[Any], int | None]:
    """What the job returns, and its peak memory on a GPU."""
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
    with _using(side), replay.undone():
        values = replay.values_in(job())
        return values, torch.cuda.max_memory_allocated() if device == "cuda" else None


class _Profile(NamedTuple):
    usages: list[Usage]
    share: float


def _profile(job: Callable[[], Any], device: str, seconds: float) -> dict[str, list[_Profile]]:
    """These runs are apart from those that time the whole job, since recording slows it."""
    profiles: dict[str, list[_Profile]] = {side: [] for side in SIDES}

    def record(side: str) -> None:
        with recording(recorder := Recorder()):
            elapsed = stopwatch.seconds_of(job, device)
        usages = list(recorder.usages.values())
        recurrent = sum(usage.timer.seconds() for usage in usages)
        share = recurrent / max(elapsed - recorder.overhead, recurrent, 1e-9)
        profiles[side].append(_Profile(usages, share))

    _in_turns({side: partial(record, side) for side in SIDES}, device, seconds, least_turns=1)
    return profiles


def _by_layer(profiles: dict[str, list[_Profile]]) -> tuple[list[Row], list[LayerGain]]:
    def seconds_in(layer: Layer, side: str) -> float:
        runs = ([u.timer.seconds() for u in p.usages if u.layer == layer] for p in profiles[side])
        return median([sum(run) for run in runs if run] or [0.0])

    usages = defaultdict(list)
    for usage in profiles[OURS][0].usages:
        usages[usage.layer].append(usage)
    rows, gains = [], []
    for layer, found in usages.items():
        gain = LayerGain(layer.name or layer.kind, *(seconds_in(layer, side) for side in SIDES))
        cells = found[0].cells() | {"calls": f"{sum(usage.calls for usage in found):,}"}
        if gain.torch_seconds and gain.seconds:
            gains.append(gain)
            cells["torch, ms"], cells["lstm_ext, ms"] = map(milliseconds, gain[1:])
            if any(usage.route.fused for usage in found):  # or the ratio is noise
                cells["speed-up"] = f"{gain.speedup:.2f}x"
        notes = [note for usage in found if not usage.route.fused for note in usage.notes()]
        theirs = [u.route for u in profiles[TORCH][0].usages if u.layer == layer]
        if not notes and any(route.engine for route in theirs):
            notes = ["is set beside a Python loop, since torch's layers cannot make this call."]
        rows.append(Row(cells, notes))
    return rows, gains


def _is_brief(usage: Usage) -> bool:
    return usage.calls > 10 and usage.timer.seconds() < 500e-6 * usage.calls


def _on_results(difference: float | None, drift: float | None, usages: list[Usage]) -> list[str]:
    if difference is None:
        return ["The job returned nothing to compare."]
    lines = [f"The largest difference in what the job returned is {difference:.2g}."]
    if drift:
        lines.append(
            f"Two runs with torch's layers differ by {drift:.2g}, so the job does not repeat."
        )
    if difference and any(usage.draws_masks for usage in usages):
        lines.append("Dropout between layers draws other masks than torch's. Try model.eval().")
    return lines
