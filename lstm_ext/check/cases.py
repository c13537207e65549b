"""The layers of `--check`, and their time beside torch's."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from lstm_ext.check.accuracy import MODES, precision
from lstm_ext.core.call import Call
from lstm_ext.diagnostics import stopwatch
from lstm_ext.modules import FusedGRU, FusedLSTM

CHECKED_STEPS, TIMED_STEPS, TIMED_SECONDS = 12, 100, 0.05


@dataclass(frozen=True)
class Case:
    mode: str
    hidden: int
    batch: int
    proj: int = 0
    gru: bool = False
    layer_norm: bool = False
    ragged: bool = False  # both ways, with lengths and resets

    @property
    def input(self) -> int:
        return self.proj or self.hidden

    def __str__(self) -> str:
        notes = {
            f"to {self.proj}": self.proj,
            "layer_norm": self.layer_norm,
            "ragged": self.ragged,
            self.mode: True,
        }
        name = f"{'GRU' if self.gru else 'LSTM'} {self.hidden} x {self.batch}"
        return ", ".join([name, *(note for note, applies in notes.items() if applies)])

    def layer(self, device: str, fused: bool = True) -> Any:
        options: Any = {"bidirectional": self.ragged, "device": device, "dtype": MODES[self.mode]}
        if self.gru:
            return (FusedGRU if fused else nn.GRU)(self.input, self.hidden, **options)
        options |= {"proj_size": self.proj} | ({"layer_norm": self.layer_norm} if fused else {})
        return (FusedLSTM if fused else nn.LSTM)(self.input, self.hidden, **options)

    def call(self, device: str) -> Call:
        config, steps = self.layer("meta").fused_config(), CHECKED_STEPS
        place = torch.device(device, 0) if device == "cuda" else torch.device(device)
        call = Call(config, MODES[self.mode], place, steps, self.batch, steps * self.batch)
        return call._replace(has_lengths=self.ragged, has_resets=self.ragged)


def speedup(case: Case, device: str) -> float:
    """Of a training call, over torch's layer without the options that it lacks."""
    shape = TIMED_STEPS, case.batch
    x = torch.randn(*shape, case.input, device=device, dtype=MODES[case.mode], requires_grad=True)
    lengths = torch.randint(TIMED_STEPS // 2, TIMED_STEPS + 1, (case.batch,), device=device)
    rows = (lengths, torch.rand(shape, device=device) < 0.1) if case.ragged else ()

    def training(layer: nn.Module, *arguments: Any) -> Callable[[], Any]:
        def call() -> Any:
            y = layer(x, *arguments)[0]
            return torch.autograd.grad(y, [x, *layer.parameters()], y.detach())

        return call

    ours, stock = training(case.layer(device), None, *rows), training(case.layer(device, False))
    with precision(case.mode):
        seconds = stopwatch.medians({"ours": ours, "stock": stock}, device, TIMED_SECONDS)
    return seconds["stock"] / seconds["ours"]
