"""Other ways to run a model, and a way to see whether the kernels did."""

import io
from contextlib import contextmanager
from unittest import mock

import onnx
import pytest
import torch

from lstm_ext.backends.passes import Passes


class Holding(torch.nn.Module):
    """Scripted by themselves, torch's layers have no `forward`."""

    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        return self.layer(x)


@contextmanager
def counting_passes():
    """A list of the forward passes that reach the kernels."""
    with mock.patch.object(Passes, "forward", autospec=True, side_effect=Passes.forward) as spy:
        yield spy.call_args_list


def torchscript():
    if not hasattr(torch.jit, "script"):
        pytest.skip("this torch has no TorchScript")
    return torch.jit


def to_onnx(model, *inputs, dynamo, axes=({1: "steps"},)):
    """`axes` names the dynamic axes of each input."""
    names = [f"input{index}" for index in range(len(inputs))]
    if dynamo:
        options = {"input_names": names, "dynamic_shapes": axes, "verbose": False}
        return torch.onnx.export(model, inputs, **options).model_proto
    torchscript()
    file, axes = io.BytesIO(), dict(zip(names, axes, strict=True))
    torch.onnx.export(model, inputs, file, dynamo=False, input_names=names, dynamic_axes=axes)
    return onnx.load_from_string(file.getvalue())
