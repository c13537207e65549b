"""Frozen layers on the CPU, beside ONNX Runtime and torch."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import product

import lstm_ext
from benchmarks import serving, workloads
from benchmarks.rows import BOTH_SETTINGS, Row
from benchmarks.workloads import DEVICE, Call, Workload

FLOAT32, INT8 = ["ONNX Runtime", "torch"], ["ONNX Runtime int8", "torch int8"]
PEERS = {"frozen": FLOAT32, "unfrozen": FLOAT32, "frozen int8": INT8}


def rows(shapes: list[Workload]) -> Iterator[Row]:
    settings = BOTH_SETTINGS if DEVICE == "cpu" else []
    for setting, shape in product(settings, shapes or workloads.serving()):
        w = replace(shape, extra="state", mode="infer")
        contenders = {
            "frozen": partial(serving.converted, w, lstm_ext.freeze),
            "unfrozen": partial(serving.converted, w, lstm_ext.fuse),
            "ONNX Runtime": partial(serving.exported, w),
            "torch": partial(serving.converted, w, lambda layer: layer),
            "frozen int8": partial(serving.converted, w, partial(lstm_ext.freeze, int8=True)),
            "ONNX Runtime int8": partial(serving.exported, w, int8=True),
            "torch int8": partial(serving.converted, w, serving.quantized_by_torch),
        }
        yield Row("serving", w.name, w.shape(), contenders, setting=setting, peers=PEERS)


def test_serving(measure: Call) -> None:
    measure()
