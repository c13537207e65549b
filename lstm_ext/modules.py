"""FusedLSTM and FusedLSTMCell: torch's interface and nothing else."""

import math
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.fx import Proxy
from torch.nn.utils.rnn import PackedSequence

from lstm_ext import inspection
from lstm_ext.core import checks, torch_private
from lstm_ext.core.config import Config, State, weight_shapes
from lstm_ext.engines import routing, stack, stock
from lstm_ext.reference import Gates

CELL_OPTIONS = {
    "peephole": False,
    "forget_gate": True,
    "recurrent_dropout": 0.0,
    "save_memory": False,
}


class _Fused(nn.Module):
    """What the two modules share."""

    extra_options: ClassVar[dict[str, Any]]  # those that the stock class lacks, with their defaults
    stock_class: ClassVar[type[nn.Module]]
    hidden_size: int
    recurrent_dropout: float
    __jit_unused_properties__: ClassVar[list[str]] = ["all_weights", "stock"]

    def fused_config(self) -> Config:
        raise NotImplementedError

    def current_weights(self) -> list[Tensor]:
        raise NotImplementedError

    def reset_parameters(self) -> None:
        # Peepholes draw nothing, so a seed gives the other weights that torch would.
        bound = 1 / math.sqrt(self.hidden_size) if self.hidden_size else 0
        for name, weight in self.named_parameters():
            if "weight_ph" in name:
                nn.init.zeros_(weight)
            else:
                nn.init.uniform_(weight, -bound, bound)

    def extra_repr(self) -> str:
        changed = (
            name for name, default in self.extra_options.items() if getattr(self, name) != default
        )
        return ", ".join([super().extra_repr(), *(f"{n}={getattr(self, n)}" for n in changed)])

    @property
    def stock(self) -> nn.Module:
        """A torch module that shares this one's parameters, without its forward hooks."""
        twin = self.stock_class.__new__(self.stock_class)
        vars(twin).update({k: v for k, v in vars(self).items() if k not in self.extra_options})
        torch_private.drop_forward_hooks(twin)
        return twin

    def refuse_extensions(self, fate: str, lengths: Any = None, resets: Any = None) -> None:
        """Raise if torch's class could not stand in for this layer, in training or out of it."""
        config = self.fused_config()._replace(recurrent_dropout=self.recurrent_dropout)
        routing.refuse_extensions(fate, config, lengths, resets)

    def __prepare_scriptable__(self) -> "_Fused":
        self.refuse_extensions("scripted")
        return self

    def _trace_with_fx(self, input: Proxy, hx: Any, lengths: Any = None, resets: Any = None) -> Any:
        """Record a call to the stock module, a leaf to torch.fx. The hooks are traced."""
        self.refuse_extensions("traced with torch.fx", lengths, resets)
        if any(isinstance(value, Proxy) for value in vars(self).values()):
            raise NotImplementedError("a hook sets this layer's weights: unfuse it for torch.fx")
        tracer: Any = input.tracer
        target = f"{tracer.path_of_module(self)}.stock".lstrip(".")
        return tracer.create_proxy("call_module", target, (input, hx), {})


class FusedLSTM(_Fused, torch_private.ScriptableLSTM):
    """nn.LSTM on fused kernels, with the same arguments, parameters and state dict.

    Args:
        reverse: Run the one direction from right to left.
        peephole: Let the gates see the cell state, through `weight_ph_l{k}` of shape (3H,).
        forget_gate: False fixes the forget gate at 1.
        recurrent_dropout: In training, the rate of a mask on the h that feeds the gates, drawn
            once in each call for each layer, direction and row.
        save_memory: Recompute the gates in backward instead of keeping them.
    """

    extra_options: ClassVar[dict[str, Any]] = {"reverse": False, **CELL_OPTIONS}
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
        recurrent_dropout: float = 0.0,
        save_memory: bool = False,
    ) -> None:
        checks.options(bidirectional, reverse, recurrent_dropout=recurrent_dropout)
        nn.LSTM.__init__(
            self, input_size, hidden_size, num_layers, bias, batch_first, dropout, bidirectional,
            proj_size, device, dtype,
        )  # fmt: skip
        self.reverse = bool(reverse)
        self.peephole = bool(peephole)
        self.forget_gate = bool(forget_gate)
        self.recurrent_dropout = float(recurrent_dropout)
        self.save_memory = bool(save_memory)
        if peephole:
            peepholes = {
                name: nn.Parameter(torch.zeros(shape, device=device, dtype=dtype))
                for name, shape in weight_shapes(self.fused_config()).items()
                if name.startswith("weight_ph")
            }
            torch_private.add_lstm_weights(self, peepholes)

    def fused_config(self) -> Config:
        """The sizes and options as they stand now."""
        return Config(
            self.input_size,
            self.hidden_size,
            self.proj_size,
            self.num_layers,
            bool(self.bidirectional),
            self.bias,
            self.batch_first,
            self.reverse,
            self.peephole,
            self.forget_gate,
            self.save_memory,
            False,
            self.recurrent_dropout if self.training else 0.0,
            self.dropout if self.training else 0.0,
        )

    def current_weights(self) -> list[Tensor]:
        """The flat weights, looked up anew: weight drop and parametrizations replace them."""
        return torch_private.lstm_weights(self)

    def flatten_parameters(self) -> None:
        """Do nothing: the kernels read each parameter where it lies."""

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
            if lengths is not None or resets is not None:
                raise RuntimeError("a layer that uses lengths or resets cannot be scripted")
            weights = self.scripted_weights()
            if isinstance(input, PackedSequence):
                return stock.packed(self.fused_config(), weights, input, hx, self.training)
            else:
                return stock.dense(self.fused_config(), weights, input, hx, self.training)
        elif isinstance(input, Proxy):
            return self._trace_with_fx(input, hx, lengths, resets)
        else:
            return stack.run(
                self.fused_config(), self.current_weights(), input, hx, lengths, resets
            )

    def gates(
        self,
        input: Tensor | PackedSequence,
        hx: State | None = None,
        lengths: Tensor | None = None,
        resets: Tensor | None = None,
    ) -> list[Gates]:
        """Each layer's i, f, g, o, c and h at every step, laid out like the output and detached."""
        weights = self.current_weights()
        return inspection.record_gates(self.fused_config(), weights, input, hx, lengths, resets)


class FusedLSTMCell(_Fused, nn.LSTMCell):
    """nn.LSTMCell on fused kernels. The options are FusedLSTM's; the peepholes are `weight_ph`."""

    extra_options: ClassVar[dict[str, Any]] = CELL_OPTIONS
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
        recurrent_dropout: float = 0.0,
        save_memory: bool = False,
    ) -> None:
        checks.options(False, False, recurrent_dropout=recurrent_dropout)
        nn.LSTMCell.__init__(self, input_size, hidden_size, bias, device, dtype)
        self.peephole = bool(peephole)
        self.forget_gate = bool(forget_gate)
        self.recurrent_dropout = float(recurrent_dropout)
        self.save_memory = bool(save_memory)
        if peephole:
            self.weight_ph = nn.Parameter(torch.zeros(3 * hidden_size, device=device, dtype=dtype))

    def fused_config(self) -> Config:
        """The sizes and options as they stand now."""
        rate = self.recurrent_dropout if self.training else 0.0
        return Config(
            self.input_size, self.hidden_size, 0, 1, False, bool(self.bias), False, False,
            self.peephole, self.forget_gate, self.save_memory, True, rate, 0.0,
        )  # fmt: skip

    def current_weights(self) -> list[Tensor]:
        """The flat weights, looked up anew: weight drop and parametrizations replace them."""
        names = ["weight_ih", "weight_hh", *("bias_ih", "bias_hh") * bool(self.bias)]
        return torch_private.current_weights(self, names + ["weight_ph"] * self.peephole)

    def forward(
        self, input: Tensor, hx: tuple[Tensor, Tensor] | None = None
    ) -> tuple[Tensor, Tensor]:
        """Return the next `(h, c)`, as nn.LSTMCell does."""
        if torch.jit.is_scripting():
            return stock.cell(input, hx, self.weight_ih, self.weight_hh, self.bias_ih, self.bias_hh)
        elif isinstance(input, Proxy):
            return self._trace_with_fx(input, hx)
        else:
            return stack.run(self.fused_config(), self.current_weights(), input, hx)[1]


torch_private.let_dynamo_trace(FusedLSTM)
