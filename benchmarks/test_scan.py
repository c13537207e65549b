"""Cells of one's own through `scan`, and FusedRNN."""

import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._higher_order_ops.scan import scan as torch_scan

import lstm_ext
from benchmarks import calls, workloads
from benchmarks.rows import BOTH_SETTINGS, Row
from benchmarks.workloads import DEVICE, Call, Workload
from lstm_ext.scanning.arguments import flatten, like
from tests.scan.cells import CELLS, Sample, loop

REAL_CELLS = "zoneout ligru mgu normalized_gru normalized_lstm peephole_hard_lstm slstm cfc indrnn"
SIZES = ["120,4,48,48", "60,24,96,96", "80,12,256,256"]
LSTM_SIZES = ["50,4,96,96", "60,24,96,96", "100,32,128,128", "80,12,256,256", "100,32,256,256"]
Runner = Callable[[Sample], Callable[[], Tensor]]


def with_scan(sample: Sample) -> Call:
    return lambda: lstm_ext.scan(*sample)[0]


def with_the_loop(sample: Sample) -> Call:
    return lambda: loop(*sample)[0]


class FlatStep(torch.nn.Module):
    def __init__(self, sample: Sample) -> None:
        super().__init__()
        self.cell, self.state = sample.cell, sample.state

    def forward(self, x: Tensor, states: list[Tensor]) -> list[Tensor]:
        return flatten("", self.cell(x, like(self.state, iter(states))))


class ScriptedLoop(torch.nn.Module):
    def __init__(self, step: torch.nn.Module) -> None:
        super().__init__()
        self.step = step

    def forward(self, input: Tensor, states: list[Tensor]) -> Tensor:
        outputs = []
        for x in input.unbind():
            states = self.step(x, states)
            outputs.append(states[0])
        return torch.stack(outputs)


def with_torchscript(sample: Sample) -> Call:
    states = flatten("", sample.state)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        example = sample.input[0], states
        step = torch.jit.trace(FlatStep(sample), example, check_trace=False, strict=False)
        return partial(torch.jit.script(ScriptedLoop(step)), sample.input, states)


def with_a_compiled_step(sample: Sample) -> Call:
    """Compiling the whole loop unrolls it, which takes minutes."""
    torch.compiler.reset()
    cell = torch.compile(sample.cell)
    return lambda: loop(cell, sample.input, sample.state)[0]


def with_torchs_scan(sample: Sample) -> Call:
    def step(state: Any, x: Tensor) -> tuple[Any, Tensor]:
        state = sample.cell(x, state)
        state = like(state, (tensor.clone() for tensor in flatten("", state)))
        return state, flatten("", state)[0].clone()

    torch.compiler.reset()
    return torch.compile(lambda: torch_scan(step, sample.state, sample.input)[1], fullgraph=True)


def training(runner: Runner, name: str, w: Workload) -> Call:
    torch.manual_seed(0)
    sample = CELLS[name](w.steps, w.batch, w.input, w.hidden).to(DEVICE, torch.float32)
    forward, leaves = runner(sample), [sample.input, *sample.cell.parameters()]
    dy = torch.randn(w.steps, w.batch, w.hidden, device=DEVICE)
    return lambda: torch.autograd.grad(forward(), leaves, dy)


def cell_row(group: str, name: str, w: Workload, setting: str, **others: Runner) -> Row:
    runners = {"stock": with_the_loop, "ours": with_scan, **others}
    contenders = {who: partial(training, runner, name, w) for who, runner in runners.items()}
    if group == "scan lstm":
        contenders["FusedLSTM"] = partial(calls.fused, w)
    peers = {"ours": [who for who in runners if who != "ours"]}
    return Row(group, f"{name} {w.name}", w.shape(), contenders, True, setting, peers)


def rows(shapes: list[Workload]) -> Iterator[Row]:
    sizes, lstm_sizes = (shapes or list(map(Workload.parse, own)) for own in (SIZES, LSTM_SIZES))
    for setting in BOTH_SETTINGS:
        yield from (cell_row("scan lstm", "lstm", w, setting) for w in lstm_sizes)
        for name in REAL_CELLS.split():
            yield from (cell_row("scan cells", name, w, setting) for w in sizes)
        for w in shapes or workloads.real_models():
            if not w.proj:
                w = replace(w, kind="RNN")
                contenders = {"stock": partial(calls.stock, w), "ours": partial(calls.fused, w)}
                trains, is_loop = w.mode == "train", w.extra == "resets"
                yield Row("rnn", w.name, w.shape(), contenders, trains, setting, loop=is_loop)
    for name in REAL_CELLS.split():
        compilers = {"TorchScript": with_torchscript, "torch.compile": with_a_compiled_step}
        if name not in ("zoneout", "ligru"):  # its backward would draw other masks
            compilers["torch's scan"] = with_torchs_scan
        for w in sizes:
            yield cell_row("scan compilers", name, w, BOTH_SETTINGS[0], **compilers)
    if not shapes:
        for name in "lstm", "normalized_lstm", "slstm":
            yield cell_row("scan fixed cost", name, Workload.parse("2,4,48,48"), BOTH_SETTINGS[0])


def test_scan(measure: Call) -> None:
    measure()
