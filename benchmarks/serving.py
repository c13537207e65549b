"""python -m benchmarks.serving: frozen layers on the CPU, beside ONNX Runtime and torch."""

import argparse
import logging
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import geometric_mean
from typing import Any, NamedTuple

import onnxruntime
import torch
from onnxruntime import quantization
from torch import Tensor, nn

from benchmarks.report import markdown
from lstm_ext import FusedLSTM, stopwatch
from lstm_ext.frozen import freeze


class Shape(NamedTuple):
    steps: int
    batch: int
    input: int
    hidden: int
    layers: int


SHAPES = [
    Shape(1, 1, 128, 128, 1),
    Shape(1, 1, 640, 640, 2),
    Shape(1, 8, 1024, 1024, 1),
    Shape(200, 1, 256, 256, 1),
    Shape(160, 10, 40, 256, 3),
    Shape(1, 1, 64, 96, 2),
    Shape(1, 1, 257, 384, 1),
    Shape(1, 4, 256, 256, 2),
    Shape(1, 32, 300, 512, 1),
    Shape(16, 1, 80, 512, 2),
    Shape(50, 3, 100, 200, 1),
]
FLOAT_PEERS, INT8_PEERS = ("ONNX Runtime", "torch"), ("ONNX Runtime int8", "torch int8")
PEERS = {"frozen": FLOAT_PEERS, "frozen int8": INT8_PEERS, "unfrozen": FLOAT_PEERS}


def onnx_runtime(lstm: nn.LSTM, x: Tensor, hx: Any, int8: bool) -> Callable[[], Any]:
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "lstm.onnx")
        torch.onnx.export(lstm, (x, hx), file, dynamo=False)
        if int8:
            quantization.quantize_dynamic(file, file, weight_type=quantization.QuantType.QInt8)
        settings = onnxruntime.SessionOptions()
        settings.intra_op_num_threads = torch.get_num_threads()
        session = onnxruntime.InferenceSession(file, settings)
    feed = {i.name: t.numpy() for i, t in zip(session.get_inputs(), (x, *hx), strict=True)}
    return lambda: session.run(None, feed)


def contenders(shape: Shape) -> dict[str, Callable[[], Any]]:
    torch.manual_seed(0)
    lstm = nn.LSTM(shape.input, shape.hidden, shape.layers).eval()
    x = torch.randn(shape.steps, shape.batch, shape.input)
    hx = tuple(torch.randn(shape.layers, shape.batch, shape.hidden).tanh() for _ in range(2))
    fused = FusedLSTM(shape.input, shape.hidden, shape.layers).eval()
    fused.load_state_dict(lstm.state_dict())
    modules = {
        "frozen": freeze(lstm),
        "unfrozen": fused,
        "torch": lstm,
        "frozen int8": freeze(lstm, int8=True),
        "torch int8": torch.ao.quantization.quantize_dynamic(nn.Sequential(lstm), {nn.LSTM})[0],
    }

    def call_of(module: nn.Module) -> Callable[[], Any]:
        return lambda: module(x, hx)

    return {name: call_of(module) for name, module in modules.items()} | {
        "ONNX Runtime": onnx_runtime(lstm, x, hx, False),
        "ONNX Runtime int8": onnx_runtime(lstm, x, hx, True),
    }


@contextmanager
def after_a_pause() -> Iterator[None]:
    """The threads of the last contender spin for a while, on the cores that the next one needs."""
    if torch.get_num_threads() > 1:
        time.sleep(0.04)
    yield


def table(shapes: list[Shape], seconds_each: float) -> str:
    rows = []
    speedups: dict[str, list[float]] = {name: [] for name in PEERS}
    for shape in shapes:
        calls = contenders(shape)
        seconds = stopwatch.medians(calls, "cpu", seconds_each, dict.fromkeys(calls, after_a_pause))
        row = {", ".join(Shape._fields): ", ".join(map(str, shape))}
        for name in "frozen", "unfrozen", *FLOAT_PEERS, "frozen int8", *INT8_PEERS:
            row[name] = f"{seconds[name] * 1e6:.{int(seconds[name] < 1e-4)}f}"
            if name in PEERS:
                speedups[name].append(min(seconds[peer] for peer in PEERS[name]) / seconds[name])
                row[name] += f" ({speedups[name][-1]:.2f}x)"
        rows.append(row)
    means = (f"{n} {geometric_mean(s):.2f}x (least {min(s):.2f}x)" for n, s in speedups.items())
    return f"{markdown(rows)}\n\nGeometric means: {', '.join(means)}."


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--seconds", type=float, default=0.5, help="for each figure")
    parser.add_argument(
        "shapes",
        nargs="*",
        type=lambda text: Shape(*map(int, text.split(","))),
        default=SHAPES,
        metavar=",".join(Shape._fields).upper(),
    )
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")  # the peers' exporter and quantizers have much to say
    logging.disable(logging.WARNING)
    for threads in arguments.threads:
        torch.set_num_threads(threads)
        print(f"\nMicroseconds on {threads} thread(s), and the speed-up over the faster peer:\n")
        with torch.no_grad():
            print(table(arguments.shapes, arguments.seconds))


if __name__ == "__main__":
    main()
