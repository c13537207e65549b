"""One layer of the self-check, run on the kernels, on the reference and against the clock."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lstm_ext import reference
from lstm_ext.check.accuracy import MODES, Results, precision
from lstm_ext.core.config import group_weights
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


class Trial:
    """A sample, as `accuracy.measure` takes them."""

    def __init__(self, case: Case, device: str, steps: int) -> None:
        torch.manual_seed(0)
        self.case, self.layer = case, case.layer(device)
        self.x = torch.randn(steps, case.batch, case.input, device=device, dtype=MODES[case.mode])
        self.rows: Any = None, None
        if case.ragged:
            lengths = torch.randint(steps // 2, steps + 1, (case.batch,), device=device)
            self.rows = lengths, torch.rand(steps, case.batch, device=device) < 0.1

    def fused(self, device: str) -> Results:
        x = self.x.clone().requires_grad_()
        return self._results(self.layer(x, None, *self.rows), x, list(self.layer.parameters()))

    def reference(
        self, device: str, dtype: torch.dtype = torch.float64, linear: Any = F.linear
    ) -> Results:
        leaves = self.x, *self.layer.parameters()
        x, *weights = (t.detach().to(dtype, copy=True).requires_grad_() for t in leaves)
        run: Any = reference.gru if self.case.gru else reference.lstm
        grouped = group_weights(self.layer.fused_config(), weights)
        outputs = run(x, grouped, None, *self.rows, bidirectional=self.case.ragged, linear=linear)
        return self._results(outputs, x, weights)

    def _results(self, outputs: Any, x: Tensor, weights: list[Tensor]) -> Results:
        y, state = outputs
        found = [y, state] if self.case.gru else [y, *state]
        torch.manual_seed(1)
        incoming = [torch.randn(t.shape).to(self.x.dtype).to(t) for t in found]
        names = ["y", "h_n", "c_n"][: len(found)]
        names += ["dx", *(f"d{name}" for name, _ in self.layer.named_parameters())]
        found += torch.autograd.grad(found, [x, *weights], incoming)
        return {name: tensor.detach() for name, tensor in zip(names, found, strict=True)}


def speedup(case: Case, device: str) -> float:
    """Of a training call, over torch's layer without the options that it lacks."""
    trial = Trial(case, device, TIMED_STEPS)
    x = trial.x.requires_grad_()

    def training(layer: nn.Module, *arguments: Any) -> Callable[[], Any]:
        def call() -> Any:
            y = layer(x, *arguments)[0]
            return torch.autograd.grad(y, [x, *layer.parameters()], y.detach())

        return call

    ours, stock = training(trial.layer, None, *trial.rows), training(case.layer(device, False))
    with precision(case.mode):
        seconds = stopwatch.medians({"ours": ours, "stock": stock}, device, TIMED_SECONDS)
    return seconds["stock"] / seconds["ours"]
