"""The kinds of cell, each described once. csrc/cell.h has the arithmetic of the built-in ones."""

from typing import NamedTuple


class CellKind(NamedTuple):
    operator: str  # torch's, as in torch.lstm and torch.lstm_cell
    stock_name: str  # torch's class, and the ONNX node
    weight_blocks: int  # W_ih, W_hh and each bias are this many blocks of hidden_size rows
    states: tuple[str, ...]
    h_is_bounded: bool  # after a step, h is at most 1 whatever the state was

    @property
    def has_cell_state(self) -> bool:
        return len(self.states) > 1


# Config holds an index, since TorchScript and operator schemas take only scalars.
LSTM, GRU = range(2)
KINDS = (
    CellKind("lstm", "LSTM", 4, ("h", "c"), h_is_bounded=True),
    CellKind("gru", "GRU", 3, ("h",), h_is_bounded=False),
)
