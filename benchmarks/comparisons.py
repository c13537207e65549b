"""The rows of the report: who is set beside whom, and under which setting."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import torch

import lstm_ext
from benchmarks import calls, memory, models, workloads
from benchmarks.calls import Call
from benchmarks.report import Row
from benchmarks.workloads import DEVICE, Workload
from lstm_ext.diagnostics import stopwatch

THREADS = torch.get_num_threads()
USUAL = "eager" if DEVICE == "cuda" else f"{THREADS} thread{'s' * (THREADS > 1)}"
OTHER = "graph" if DEVICE == "cuda" else "1 thread"
# Stock code for these is a Python loop, which would flatter a mean.
LOOPS = "resets", "layer_norm", "states"


@dataclass
class Comparison:
    group: str
    setting: str
    name: str
    shape: str
    trains: bool
    contenders: dict[str, Callable[[], Call]]
    loop: bool = False
    enabled: str | None = None  # the contender that runs under lstm_ext.enable()

    @property
    def label(self) -> str:
        return f"{self.group}, {self.setting}: {self.name} ({self.shape})"

    def measure(self, seconds_each: float) -> Row:
        torch.set_num_threads(1 if self.setting == "1 thread" else THREADS)
        graph = self.setting == "graph"
        # Stock inference is slower with gradients on, even where no tensor needs one.
        with torch.set_grad_enabled(self.trains):
            made = {n: calls.as_graph(f) if graph else f() for n, f in self.contenders.items()}
            surroundings = {self.enabled: lstm_ext.enable} if self.enabled else {}
            seconds = stopwatch.medians(made, DEVICE, seconds_each, surroundings)
            peaks = {}
            if "stock" in made and not (graph or self.enabled):
                peaks = {name: memory.peak_bytes(made[name]) for name in ("stock", "ours")}
        return Row(self.group, self.setting, self.name, self.shape, seconds, peaks, self.loop)


def _of_layer(group: str, w: Workload, setting: str = USUAL) -> Comparison:
    contenders = {"stock": partial(calls.stock, w), "ours": partial(calls.fused, w)}
    if group in ("options", "layer_norm", "states") or w.extra == "enable":
        contenders["plain call"] = partial(calls.fused, replace(w, extra=""))
    if group in ("layer_norm", "states"):
        del contenders["stock"]
    if group == "gru":
        contenders["our LSTM"] = partial(calls.fused, replace(w, kind="LSTM"))
    if group == "workloads" and DEVICE == "cpu" and w.mode == "infer" and w.batch == 1:
        contenders["ONNX Runtime"] = partial(calls.onnx_runtime, w)
    if w.extra == "enable":
        contenders["ours"] = contenders["stock"]
    enabled = "ours" if w.extra == "enable" else None
    trains, loop = w.mode == "train", w.extra in LOOPS
    return Comparison(group, setting, w.name, w.shape(), trains, {**contenders}, loop, enabled)


def _of_model(name: str, kind: type[models.Model]) -> Comparison:
    stock = partial(models.whole_step, kind)
    shape = f"{models.build(kind).description}, {'train' if kind.trains else 'infer'}"
    contenders = {"stock": stock, "ours": partial(stock, lstm_ext.fuse), "enable()": stock}
    return Comparison("models", USUAL, name, shape, kind.trains, {**contenders}, enabled="enable()")


_LAYERS: dict[str, Callable[[], list[Workload]]] = {
    "workloads": workloads.real_models,
    "gru": workloads.gru,
    "cells": workloads.cells,
    "options": workloads.options,
    "layer_norm": partial(workloads.real_models_with, "layer_norm"),
    "states": partial(workloads.real_models_with, "states"),
    "interfaces": workloads.interfaces,
    "sweep": workloads.sweep,
    "scaling": workloads.scaling,
}
GROUPS = ["workloads", "models", *list(_LAYERS)[1:]]


def of_group(group: str) -> Iterator[Comparison]:
    if group == "models":
        yield from (_of_model(name, kind) for name, kind in models.MODELS.items())
        return
    for setting in dict.fromkeys((USUAL, OTHER) if group == "workloads" else (USUAL,)):
        yield from (_of_layer(group, w, setting) for w in _LAYERS[group]())
