"""The fused layers and cells: torch's interface and nothing else."""

from lstm_ext.modules.gru import FusedGRU, FusedGRUCell
from lstm_ext.modules.lstm import FusedLSTM, FusedLSTMCell

__all__ = ["FusedGRU", "FusedGRUCell", "FusedLSTM", "FusedLSTMCell"]
