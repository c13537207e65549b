"""The layer alone, beside torch's."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch

from benchmarks import calls, serving, workloads
from benchmarks.rows import BOTH_SETTINGS, USUAL, Row
from benchmarks.workloads import DEVICE, Call, Workload


def stock_lacks_autocast() -> bool:
    """nn.LSTM raises under autocast where oneDNN has no bfloat16, as with AVX2 alone."""
    has_onednn = DEVICE == "cpu" and torch.backends.mkldnn.is_available()
    return has_onednn and not torch.ops.mkldnn._is_mkldnn_bf16_supported()


def row(group: str, w: Workload, setting: str = USUAL) -> Row:
    contenders = {"stock": partial(calls.stock, w), "ours": partial(calls.fused, w)}
    if group in ("options", "layer_norm", "states") or w.extra == "enable":
        contenders["plain call"] = partial(calls.fused, replace(w, extra=""))
    if group in ("layer_norm", "states") or (w.extra == "autocast" and stock_lacks_autocast()):
        del contenders["stock"]
    if group == "gru":
        contenders["our LSTM"] = partial(calls.fused, replace(w, kind="LSTM"))
    if group == "workloads" and DEVICE == "cpu" and w.mode == "infer" and w.batch == 1:
        contenders["ONNX Runtime"] = partial(serving.exported, w)
    if w.extra == "enable":
        contenders["ours"] = contenders["stock"]
    loop = "stock" in contenders and w.extra in ("resets", "layer_norm", "states")
    enabled = "ours" if w.extra == "enable" else None
    trains = w.mode == "train"
    return Row(group, w.name, w.shape(), contenders, trains, setting, loop=loop, enabled=enabled)


def rows(shapes: list[Workload]) -> Iterator[Row]:
    own = [replace(w, name=f"{w.name} {m}", mode=m) for w in shapes for m in ("train", "infer")]
    real = own or workloads.real_models()
    for setting in BOTH_SETTINGS:
        yield from (row("workloads", w, setting) for w in real)
    yield from (row("gru", replace(w, kind="GRU")) for w in real if not w.proj)
    for extra in "layer_norm", "states":
        yield from (row(extra, replace(w, extra=extra)) for w in real if not w.extra)
    if not shapes:
        for group in "cells", "options", "interfaces", "sweep", "scaling":
            yield from (row(group, w) for w in getattr(workloads, group)())


def test_layer(measure: Call) -> None:
    measure()
