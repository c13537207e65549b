"""The fused layers and cells: torch's interface and nothing else."""

from typing import Any

from lstm_ext.modules.gru import FusedGRU, FusedGRUCell
from lstm_ext.modules.lstm import FusedLSTM, FusedLSTMCell
from lstm_ext.modules.rnn import FusedRNN, FusedRNNCell

__all__ = ["FusedGRU", "FusedGRUCell", "FusedLSTM", "FusedLSTMCell", "FusedRNN", "FusedRNNCell"]

FUSED_CLASSES: dict[type, Any] = {  # by torch's class
    fused.stock_class: fused
    for fused in (FusedLSTM, FusedLSTMCell, FusedGRU, FusedGRUCell, FusedRNN, FusedRNNCell)
}
