"""FusedGRU and FusedGRUCell."""

from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from lstm_ext.core import torch_private
from lstm_ext.core.config import Config
from lstm_ext.engines import inspection, stock
from lstm_ext.modules.base import GRU_OPTIONS, FusedCell, FusedLayers


class FusedGRU(FusedLayers, nn.GRU):
    """nn.GRU on fused kernels. `reverse`, `recurrent_dropout` and `save_memory` are FusedLSTM's."""

    extra_options: ClassVar[dict[str, Any]] = {"reverse": False, **GRU_OPTIONS}
    stock_class = nn.GRU

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        device: Any = None,
        dtype: Any = None,
        *,
        reverse: bool = False,
        recurrent_dropout: float = 0.0,
        save_memory: bool = False,
        **refused: Any,  # for nn.GRU's own word on proj_size
    ) -> None:
        nn.GRU.__init__(
            self, input_size, hidden_size, num_layers, bias, batch_first, dropout, bidirectional,
            device=device, dtype=dtype, **refused,
        )  # fmt: skip
        self._set_options(
            device, dtype, reverse=reverse, recurrent_dropout=recurrent_dropout,
            save_memory=save_memory,
        )  # fmt: skip

    def fused_config(self) -> Config:
        return Config(
            input_size=self.input_size,
            hidden_size=self.hidden_size,
            num_layers=self.num_layers,
            bidirectional=bool(self.bidirectional),
            bias=self.bias,
            batch_first=self.batch_first,
            kind=1,
            reverse=self.reverse,
            save_memory=self.save_memory,
            recurrent_dropout=self.recurrent_dropout if self.training else 0.0,
            dropout=self.dropout if self.training else 0.0,
        )

    @torch_private.overload_method
    def forward(
        self,
        input: Tensor,
        hx: Tensor | None = None,
        lengths: Tensor | None = None,
        resets: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]: ...

    @torch_private.overload_method
    def forward(
        self,
        input: PackedSequence,
        hx: Tensor | None = None,
        lengths: Tensor | None = None,
        resets: Tensor | None = None,
    ) -> tuple[PackedSequence, Tensor]: ...

    def forward(self, input: Any, hx: Any = None, lengths: Any = None, resets: Any = None) -> Any:
        """Return `output, h_n`, as nn.GRU does. `lengths` and `resets` are FusedLSTM's."""
        if torch.jit.is_scripting():
            self._refuse_when_scripted(lengths, resets)
            config, weights = self.fused_config(), self.scripted_weights()
            if isinstance(input, PackedSequence):
                return stock.packed_gru(config, weights, input, hx, self.training)
            else:
                return stock.dense_gru(config, weights, input, hx, self.training)
        else:
            return self._run_fused(input, hx, lengths, resets)

    def states(
        self,
        input: Tensor | PackedSequence,
        hx: Tensor | None = None,
        lengths: Any = None,
        resets: Any = None,
    ) -> Tensor:
        """h after every step, of shape (layers * directions, T, B, size)."""
        config = self.fused_config()
        weights = self.current_weights(config)
        return inspection.record_states(config, weights, input, hx, lengths, resets)[0]


class FusedGRUCell(FusedCell, nn.GRUCell):
    """nn.GRUCell on fused kernels. The options are FusedLSTM's."""

    extra_options: ClassVar[dict[str, Any]] = GRU_OPTIONS
    stock_class = nn.GRUCell

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        device: Any = None,
        dtype: Any = None,
        *,
        recurrent_dropout: float = 0.0,
        save_memory: bool = False,
    ) -> None:
        nn.GRUCell.__init__(self, input_size, hidden_size, bias, device, dtype)
        self._set_options(
            device, dtype, recurrent_dropout=recurrent_dropout, save_memory=save_memory
        )

    def fused_config(self) -> Config:
        return Config(
            input_size=self.input_size,
            hidden_size=self.hidden_size,
            bias=bool(self.bias),
            is_cell=True,
            kind=1,
            save_memory=self.save_memory,
            recurrent_dropout=self.recurrent_dropout if self.training else 0.0,
        )

    def forward(self, input: Tensor, hx: Tensor | None = None) -> Tensor:
        """Return the next h, as nn.GRUCell does."""
        if torch.jit.is_scripting():
            self._refuse_when_scripted(None, None)
            return stock.gru_cell(
                input, hx, self.weight_ih, self.weight_hh, self.bias_ih, self.bias_hh
            )
        else:
            return self._run_fused(input, hx)


torch_private.let_dynamo_trace(FusedGRU)
