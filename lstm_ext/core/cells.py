"""The kinds of cell, each described once. reference.py defines their arithmetic."""

from typing import NamedTuple


class CellKind(NamedTuple):
    operator: str  # torch's, as in torch.lstm and torch.lstm_cell; in capitals, a layer's mode
    stock_name: str  # torch's class, and the ONNX node
    weight_blocks: int  # W_ih, W_hh and each bias are this many blocks of hidden_size rows
    has_cell_state: bool  # whether the state is the pair (h, c), or h alone
    h_is_bounded: bool  # after a step, |h| <= 1 whatever the state was
    is_built_in: bool  # in csrc/cell.h; otherwise it is a step program, as a cell of `scan` is
    onnx_blocks: tuple[int, ...]  # torch's blocks of weights in ONNX's order
    onnx_attributes: tuple[tuple[str, int | str], ...] = ()


# Config holds an index, since TorchScript and operator schemas take only scalars.
LSTM, GRU, RNN_TANH, RNN_RELU = range(4)
KINDS = (
    CellKind("lstm", "LSTM", 4, True, True, True, (0, 3, 1, 2)),
    CellKind("gru", "GRU", 3, False, False, True, (1, 0, 2), (("linear_before_reset", 1),)),
    CellKind("rnn_tanh", "RNN", 1, False, True, False, (0,), (("activations", "Tanh"),)),
    CellKind("rnn_relu", "RNN", 1, False, False, False, (0,), (("activations", "Relu"),)),
)
BY_MODE = {kind.operator.upper(): index for index, kind in enumerate(KINDS)}


def elman(nonlinearity: str) -> int:
    if nonlinearity not in ("tanh", "relu"):
        raise ValueError(f"nonlinearity must be 'tanh' or 'relu', got {nonlinearity!r}")
    return RNN_TANH if nonlinearity == "tanh" else RNN_RELU
