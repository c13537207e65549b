"""A workload as one whole call of each contender. Training takes every gradient."""

from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence
from torch.utils._pytree import tree_map

import lstm_ext
from benchmarks import loops
from benchmarks.workloads import DEVICE, Call, Workload

_CONSTRUCTOR_OPTIONS: dict[str, Any] = {
    "reverse": True,
    "peephole": True,
    "recurrent_dropout": 0.2,
    "save_memory": True,
    "layer_norm": True,
}


class Setup:
    """The same module and data for every contender."""

    def __init__(self, w: Workload) -> None:
        torch.manual_seed(0)
        self.w, self.make = w, {"device": DEVICE, "dtype": getattr(torch, w.dtype)}
        shape = (w.batch, w.steps) if w.batch_first else (w.steps, w.batch)
        self.x = torch.randn(*shape, w.input * (1 + (w.extra == "strided")), **self.make)[
            ..., : w.input
        ]
        self.lengths = torch.randint(w.steps // 2 or 1, w.steps + 1, (w.batch,))
        self.lengths[0] = w.steps
        self.resets = torch.rand(shape, device=DEVICE) < 0.02
        count = w.layers * (1 + w.bidirectional)
        state = tuple(
            torch.randn(count, w.batch, n, **self.make).tanh()
            for n in (w.proj or w.hidden, w.hidden)
        )
        self.hx: Any = None
        if w.extra in ("state", "resets"):
            self.hx = state if w.kind == "LSTM" else state[0]
        self.input: Any = self.x
        if w.extra == "packed":
            self.input = pack_padded_sequence(self.x, self.lengths, w.batch_first, False)
            self.x = self.input.data
        self.x.requires_grad_(w.mode == "train")

    def module(self, fused: bool) -> Any:
        w = self.w
        library, name = (lstm_ext, f"Fused{w.kind}") if fused else (nn, w.kind)
        if w.extra == "cell":
            return getattr(library, f"{name}Cell")(w.input, w.hidden, **self.make)
        options: dict[str, Any] = {"batch_first": w.batch_first, "bidirectional": w.bidirectional}
        if w.proj:
            options["proj_size"] = w.proj
        if fused and w.extra in _CONSTRUCTOR_OPTIONS:
            options[w.extra] = _CONSTRUCTOR_OPTIONS[w.extra]
        return getattr(library, name)(w.input, w.hidden, w.layers, **options, **self.make)

    def whole_call(self, module: nn.Module, forward: Call) -> Call:
        def output() -> Any:
            with (
                torch.autocast(DEVICE, torch.bfloat16)
                if self.w.extra == "autocast"
                else nullcontext()
            ):
                y = forward()
            return y.data if isinstance(y, PackedSequence) else y

        if self.w.mode == "infer":
            return output if self.w.extra == "autocast" else forward
        leaves, dy = [self.x, *module.parameters()], tree_map(torch.randn_like, output())
        return lambda: torch.autograd.grad(output(), leaves, dy)


def fused(w: Workload) -> Call:
    s = Setup(w)
    layer, x, hx, lengths = s.module(fused=True), s.input, s.hx, s.lengths.to(DEVICE)
    run = torch.compile(layer, fullgraph=True) if w.extra == "compiled" else layer
    if w.extra == "functional":
        weights = [lstm_ext.functional.Weights(*direction) for direction in layer.all_weights]
    special: dict[str, Call] = {
        "cell": lambda: loops.over_a_cell(layer, x),
        "functional": lambda: lstm_ext.functional.lstm(x, weights)[0],
        "lengths": lambda: layer(x, lengths=lengths)[0],
        "resets": lambda: layer(x, hx, resets=s.resets)[0],
        "states": lambda: tuple(layer.states(x)),
    }
    return s.whole_call(layer, special.get(w.extra, lambda: run(x, hx)[0]))


def stock(w: Workload) -> Call:
    """What torch's layers need to do the same. Options that they cannot express are left out."""
    s = Setup(w)
    layer, x, hx = s.module(fused=w.extra == "layer_norm"), s.input, s.hx
    run = torch.compile(layer) if w.extra == "compiled" else layer

    def with_packing() -> Tensor:
        packed = pack_padded_sequence(x, s.lengths, enforce_sorted=False)
        return pad_packed_sequence(layer(packed)[0])[0]

    special: dict[str, Call] = {
        "cell": lambda: loops.over_a_cell(layer, x),
        "lengths": with_packing,
        "resets": lambda: loops.with_resets(layer, x, hx, s.resets),
        "reverse": lambda: layer(x.flip(0))[0].flip(0),
        "layer_norm": lambda: loops.normalized(layer, x),
        "states": lambda: loops.every_state(layer, x),
    }
    return s.whole_call(layer, special.get(w.extra, lambda: run(x, hx)[0]))
