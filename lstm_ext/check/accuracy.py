"""The accuracy rule: against float64, at most twice a yardstick's error plus two ulps.

The yardstick is the reference in float32, with the operands of its GEMMs rounded as the mode
allows and its results rounded to the dtype. Errors are pooled over runs, and taken by norm and
for the worst batch row.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

Results = dict[str, Tensor]  # by name; time-major

MODES = {
    "tf32": torch.float32,  # the default on a GPU
    "float32": torch.float32,
    "float16": torch.float16,
    "bfloat16": torch.bfloat16,
    "float64": torch.float64,
}
FACTOR, ULPS = 2, 2
# Two correct float64 programs differ by more than their rounding, since neither is the truth.
FLOAT64_TOLERANCE = 1e-12
# A norm divides by a row's spread, so one rounding can be most of an error. These scale its limits.
LAYER_NORM_MARGINS = {"float32": 8, "tf32": 2, "float16": 2, "bfloat16": 2}
# One small trial scatters more than pooled runs do, and a false alarm would cost a user speed.
TRIAL_MARGINS = {"float64": 100, "float32": 16, "tf32": 8, "float16": 4, "bfloat16": 2}
BY_ROW = "y", "h_n", "c_n", "dx", "dh0", "dc0"


def round_operand(tensor: Tensor, mode: str) -> Tensor:
    if mode == "tf32":
        return ((tensor.contiguous().view(torch.int32) + 0x1000) & ~0x1FFF).view(torch.float32)
    return tensor.to(MODES[mode]).float()


class RoundedLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, mode: str) -> Tensor:
        ctx.x, ctx.weight, ctx.mode = round_operand(x, mode), round_operand(weight, mode), mode
        return ctx.x @ ctx.weight.t()

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, Tensor, None]:
        dy = round_operand(dy, ctx.mode)
        # A norm of zeros magnifies dy, which may overflow float16 where it only meets those zeros.
        used = dy.where(ctx.x.any(-1, keepdim=True), 0)
        return dy @ ctx.weight, used.flatten(0, -2).t() @ ctx.x.flatten(0, -2), None


def yardstick(sample: Any, device: str) -> Results:
    """`sample` has a `case` with a mode, and a `reference` that takes a dtype and a GEMM."""
    mode = sample.case.mode
    results = sample.reference(device, torch.float32, lambda x, w: RoundedLinear.apply(x, w, mode))
    return {name: tensor.to(MODES[mode]) for name, tensor in results.items()}


def errors(runs: Sequence[Results], truths: Sequence[Results]) -> dict[str, float]:
    """Map each result's name, and that of its worst row, to a relative error."""
    found = {}
    for name in truths[0]:
        truth = torch.stack([run[name] for run in truths])
        error = torch.stack([run[name] for run in runs]).double() - truth
        size = truth.norm().clamp_min(1e-150)
        found[name] = float(error.norm() / size)
        if name in BY_ROW:  # a row is judged by its own size, or by the average if that is larger
            row_error, row_size = (t.transpose(0, 2).flatten(1).norm(dim=1) for t in (error, truth))
            found[f"{name}, worst row"] = float(
                (row_error / row_size.clamp_min(size / len(row_size) ** 0.5)).max()
            )
    return found


def measure(samples: Sequence[Any], device: str) -> tuple[dict[str, float], dict[str, float]]:
    """The errors of the samples' `fused` results, and the limits that the rule sets them."""
    mode = samples[0].case.mode
    with precision(mode):
        runs = [sample.fused(device) for sample in samples]
    assert all(tensor.dtype == MODES[mode] for tensor in runs[0].values())
    truths = [sample.reference(device) for sample in samples]
    yardsticks = [yardstick(sample, device) for sample in samples if mode != "float64"]
    return errors(runs, truths), limits(yardsticks, truths, mode, samples[0].case.layer_norm)


def limits(
    yardsticks: Sequence[Results], truths: Sequence[Results], mode: str, layer_norm: bool
) -> dict[str, float]:
    """The most that the rule allows for each error. float64 has no use for `yardsticks`."""
    if mode == "float64":
        return dict.fromkeys(errors(truths, truths), FLOAT64_TOLERANCE)
    slack = ULPS * torch.finfo(MODES[mode]).eps
    margin = LAYER_NORM_MARGINS[mode] if layer_norm else 1
    theirs = errors(yardsticks, truths)
    return {name: margin * (FACTOR * error + slack) for name, error in theirs.items()}


def faults(
    found: Results, truth: Results, yardstick: Results, mode: str, layer_norm: bool = False
) -> list[str]:
    """The results of one small trial that are too far off for rounding to explain."""
    allowed = limits([yardstick], [truth], mode, layer_norm)
    return [
        f"{name} off by {error:.1e}"
        for name, error in errors([found], [truth]).items()
        if not error <= TRIAL_MARGINS[mode] * allowed[name]
    ]


@contextmanager
def precision(mode: str) -> Iterator[None]:
    """Set the switches that nn.LSTM and nn.LSTMCell follow."""
    rnn: Any = torch.backends.cudnn.rnn
    matmul = torch.backends.cuda.matmul
    saved = rnn.fp32_precision, matmul.fp32_precision
    rnn.fp32_precision = matmul.fp32_precision = "tf32" if mode == "tf32" else "ieee"
    try:
        yield
    finally:
        rnn.fp32_precision, matmul.fp32_precision = saved
