"""FusedRNN and FusedRNNCell."""

from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from lstm_ext.core import torch_patches, torch_private
from lstm_ext.modules.base import COMMON_OPTIONS, FusedCell, FusedLayers


class FusedRNN(FusedLayers, nn.RNN):
    """nn.RNN on fused kernels. `reverse`, `recurrent_dropout` and `save_memory` are FusedLSTM's."""

    extra_options: ClassVar[dict[str, Any]] = {"reverse": False, **COMMON_OPTIONS}
    stock_class = nn.RNN

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        nonlinearity: str = "tanh",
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
        **refused: Any,  # so that proj_size gets nn.RNN's own error
    ) -> None:
        nn.RNN.__init__(
            self, input_size, hidden_size, num_layers, nonlinearity, bias, batch_first, dropout,
            bidirectional, device=device, dtype=dtype, **refused,
        )  # fmt: skip
        self._set_options(
            device, dtype, reverse=reverse, recurrent_dropout=recurrent_dropout,
            save_memory=save_memory,
        )  # fmt: skip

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
        """Return `output, h_n`, as nn.RNN does. `lengths` and `resets` are FusedLSTM's."""
        if torch.jit.is_scripting():
            given: list[Tensor] = [] if hx is None else [hx]
            if isinstance(input, PackedSequence):
                packed, last = self._scripted_packed(input, given, lengths, resets)
                return packed, last[0]
            else:
                y, last = self._scripted_dense(input, given, lengths, resets)
                return y, last[0]
        else:
            return self._run_fused(input, hx, lengths, resets)


class FusedRNNCell(FusedCell, nn.RNNCell):
    """nn.RNNCell on fused kernels. The options are FusedLSTM's."""

    extra_options: ClassVar[dict[str, Any]] = COMMON_OPTIONS
    stock_class = nn.RNNCell
    _stock_settings: ClassVar[list[str]] = [*FusedCell._stock_settings, "nonlinearity"]

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        nonlinearity: str = "tanh",
        device: Any = None,
        dtype: Any = None,
        *,
        recurrent_dropout: float = 0.0,
        save_memory: bool = False,
    ) -> None:
        nn.RNNCell.__init__(self, input_size, hidden_size, bias, nonlinearity, device, dtype)
        self._set_options(
            device, dtype, recurrent_dropout=recurrent_dropout, save_memory=save_memory
        )

    def forward(self, input: Tensor, hx: Tensor | None = None) -> Tensor:
        """Return the next h, as nn.RNNCell does."""
        if torch.jit.is_scripting():
            given: list[Tensor] = [] if hx is None else [hx]
            return self._scripted("RNN_" + self.nonlinearity.upper(), input, given)[0]
        else:
            return self._run_fused(input, hx)


torch_patches.let_dynamo_trace(FusedRNN)
