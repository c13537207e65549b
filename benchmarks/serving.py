"""A workload's layer as each runtime would serve it."""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import onnxruntime
import torch
from onnxruntime import quantization
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from benchmarks.calls import Setup
from benchmarks.workloads import Call, Workload


def onnx_runtime(layer: nn.Module, x: Tensor, hx: Any, int8: bool = False) -> Call:
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "layer.onnx")
        torch.onnx.export(layer, (x, hx), file, dynamo=False)
        if int8:
            quantization.quantize_dynamic(file, file, weight_type=quantization.QuantType.QInt8)
        settings = onnxruntime.SessionOptions()
        settings.intra_op_num_threads = torch.get_num_threads()
        session = onnxruntime.InferenceSession(file, settings)
    tensors = [t for t in tree_leaves((x, hx)) if t is not None]
    feed = {i.name: t.numpy() for i, t in zip(session.get_inputs(), tensors, strict=True)}
    return lambda: session.run(None, feed)


def exported(w: Workload, int8: bool = False) -> Call:
    s = Setup(w)
    return onnx_runtime(s.module(fused=False), s.x, s.hx, int8)


def quantized_by_torch(layer: nn.Module) -> nn.Module:
    return torch.ao.quantization.quantize_dynamic(nn.Sequential(layer), {type(layer)})[0]


def converted(w: Workload, convert: Callable[[nn.Module], nn.Module]) -> Call:
    s = Setup(w)
    layer, x, hx = convert(s.module(fused=False).eval()), s.x, s.hx
    return lambda: layer(x, hx)
