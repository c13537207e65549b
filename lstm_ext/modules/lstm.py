"""FusedLSTM and FusedLSTMCell."""

from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from lstm_ext.core import torch_patches, torch_private
from lstm_ext.core.config import State
from lstm_ext.engines import inspection
from lstm_ext.modules.base import LSTM_OPTIONS, FusedCell, FusedLayers
from lstm_ext.reference import Gates


class FusedLSTM(FusedLayers, nn.LSTM):
    """nn.LSTM on fused kernels, with the same arguments, parameters and state dict.

    Args:
        reverse: Run the one direction from right to left.
        peephole: Let the gates see the cell state, through `weight_ph_l{k}` of shape (3H,).
        forget_gate: False fixes the forget gate at 1.
        layer_norm: Normalise the two GEMMs and the cell state that feeds the output, with the
            gains `weight_ln_ih_l{k}`, `weight_ln_hh_l{k}`, `weight_ln_c_l{k}` and `bias_ln_c_l{k}`.
        recurrent_dropout: In training, the rate of a mask on the h that feeds the gates, drawn
            once in each call for each layer, direction and row.
        save_memory: Recompute the gates in backward instead of keeping them.
    """

    extra_options: ClassVar[dict[str, Any]] = {"reverse": False, **LSTM_OPTIONS}
    stock_class = nn.LSTM

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        proj_size: int = 0,
        device: Any = None,
        dtype: Any = None,
        *,
        reverse: bool = False,
        peephole: bool = False,
        forget_gate: bool = True,
        layer_norm: bool = False,
        recurrent_dropout: float = 0.0,
        save_memory: bool = False,
    ) -> None:
        nn.LSTM.__init__(
            self, input_size, hidden_size, num_layers, bias, batch_first, dropout, bidirectional,
            proj_size, device, dtype,
        )  # fmt: skip
        self._set_options(
            device, dtype, reverse=reverse, peephole=peephole, forget_gate=forget_gate,
            layer_norm=layer_norm, recurrent_dropout=recurrent_dropout, save_memory=save_memory,
        )  # fmt: skip

    @torch_private.overload_method
    def forward(
        self,
        input: Tensor,
        hx: tuple[Tensor, Tensor] | None = None,
        lengths: Tensor | None = None,
        resets: Tensor | None = None,
    ) -> tuple[Tensor, tuple[Tensor, Tensor]]: ...

    @torch_private.overload_method
    def forward(
        self,
        input: PackedSequence,
        hx: tuple[Tensor, Tensor] | None = None,
        lengths: Tensor | None = None,
        resets: Tensor | None = None,
    ) -> tuple[PackedSequence, tuple[Tensor, Tensor]]: ...

    def forward(self, input: Any, hx: Any = None, lengths: Any = None, resets: Any = None) -> Any:
        """Return `output, (h_n, c_n)`, as nn.LSTM does.

        Args:
            lengths: Integers of shape (B,), from 0 to T. Output past a row's end is zero.
            resets: Booleans of shape (T, B), or (B, T) with batch_first. True zeroes the row's
                state before that step.
        """
        if torch.jit.is_scripting():
            given: list[Tensor] = [] if hx is None else [hx[0], hx[1]]
            if isinstance(input, PackedSequence):
                packed, last = self._scripted_packed(input, given, lengths, resets)
                return packed, (last[0], last[1])
            else:
                y, last = self._scripted_dense(input, given, lengths, resets)
                return y, (last[0], last[1])
        else:
            return self._run_fused(input, hx, lengths, resets)

    def gates(
        self,
        input: Tensor | PackedSequence,
        hx: State | None = None,
        lengths: Any = None,
        resets: Any = None,
    ) -> list[Gates]:
        """Each layer's i, f, g, o, c and h at every step, laid out like the output and detached."""
        return self._inspect(inspection.record_gates, input, hx, lengths, resets)


class FusedLSTMCell(FusedCell, nn.LSTMCell):
    """nn.LSTMCell on fused kernels. The options are FusedLSTM's; their weights have no suffix."""

    extra_options: ClassVar[dict[str, Any]] = LSTM_OPTIONS
    stock_class = nn.LSTMCell

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        device: Any = None,
        dtype: Any = None,
        *,
        peephole: bool = False,
        forget_gate: bool = True,
        layer_norm: bool = False,
        recurrent_dropout: float = 0.0,
        save_memory: bool = False,
    ) -> None:
        nn.LSTMCell.__init__(self, input_size, hidden_size, bias, device, dtype)
        self._set_options(
            device, dtype, peephole=peephole, forget_gate=forget_gate, layer_norm=layer_norm,
            recurrent_dropout=recurrent_dropout, save_memory=save_memory,
        )  # fmt: skip

    def forward(
        self, input: Tensor, hx: tuple[Tensor, Tensor] | None = None
    ) -> tuple[Tensor, Tensor]:
        """Return the next `(h, c)`, as nn.LSTMCell does."""
        if torch.jit.is_scripting():
            given: list[Tensor] = [] if hx is None else [hx[0], hx[1]]
            h, c = self._scripted("LSTM", input, given)
            return h, c
        else:
            return self._run_fused(input, hx)


torch_patches.let_dynamo_trace(FusedLSTM)
