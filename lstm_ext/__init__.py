"""Fused CUDA and CPU LSTM kernels: a drop-in for torch.nn.LSTM."""

from lstm_ext.run import launcher as _launcher

_launcher.launch_if_asked()  # before anything imports torch

from lstm_ext import functional, reference
from lstm_ext.convert.dispatch import disable, enable
from lstm_ext.convert.fusing import fuse, unfuse
from lstm_ext.core.version import __version__
from lstm_ext.diagnostics.comparison import compare
from lstm_ext.diagnostics.explanation import explain
from lstm_ext.frozen import freeze
from lstm_ext.modules import (
    FusedGRU,
    FusedGRUCell,
    FusedLSTM,
    FusedLSTMCell,
    FusedRNN,
    FusedRNNCell,
)
from lstm_ext.reference import Gates
from lstm_ext.scanning.call import scan

__all__ = [
    "FusedGRU",
    "FusedGRUCell",
    "FusedLSTM",
    "FusedLSTMCell",
    "FusedRNN",
    "FusedRNNCell",
    "Gates",
    "__version__",
    "compare",
    "disable",
    "enable",
    "explain",
    "freeze",
    "functional",
    "fuse",
    "reference",
    "scan",
    "unfuse",
]
