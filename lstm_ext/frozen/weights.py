"""The engine of a frozen layer: the kernels, on weights that are packed once."""

import weakref
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lstm_ext import _native
from lstm_ext.backends import cpu
from lstm_ext.backends.passes import Layout, Passes, backend_for
from lstm_ext.core import checks
from lstm_ext.core.call import Call, Outputs, Rows
from lstm_ext.engines import autograd, compiled, eager, routing, stack
from lstm_ext.frozen import int8

_MOST_FORMS = 16  # of one layer's weights, which only replacing them again and again exceeds
_MOST_PLAIN_CALLS = 1024
_passes_for = lru_cache(maxsize=1024)(Passes)
_by_handle: "weakref.WeakValueDictionary[int, FrozenWeights]" = weakref.WeakValueDictionary()


class PackedWeights:
    """Flat weights in one dtype, with the store in which the kernels keep what they derive."""

    def __init__(self, weights: Sequence[Tensor], dtype: torch.dtype, as_int8: bool) -> None:
        # These keep the addresses, by which this form is found, from being reused.
        self.sources = [weight.detach() for weight in weights]
        self.dtype = torch.float32 if as_int8 else dtype
        self.weights = tuple(
            int8.quantize(weight).native_form()
            if as_int8 and weight.dim() == 2
            else _in_a_fixed_place(weight.to(self.dtype))
            for weight in self.sources
        )
        self.store = _native.WeightStore(as_int8)

    def passes(self, call: Call) -> Passes:
        sizes = tuple(weight.numel() for weight in self.weights)
        return _passes_for(call._replace(dtype=self.dtype), sizes)

    def run(self, call: Call, rows: Rows, inputs: Sequence[Any]) -> Outputs:
        """`inputs` is x, h_0 and c_0."""
        given = *_cast(inputs, self.dtype), *self.weights
        return _cast(self.passes(call).forward(rows, given, None, self.store), call.dtype)


def _in_a_fixed_place(weight: Tensor) -> Tensor:
    """The store knows weights by their address, so no call may need to copy them."""
    is_usable = weight.is_contiguous() and weight.data_ptr() % 16 == 0 and not weight.is_neg()
    return weight if is_usable else weight.clone(memory_format=torch.contiguous_format)


def _cast(tensors: Sequence[Any], dtype: torch.dtype) -> Any:
    return tuple(t if t is None or t.dtype is dtype else t.to(dtype) for t in tensors)


class PlainCall(NamedTuple):
    call: Call
    backend: Any
    run: Callable[..., Any]


class FrozenWeights:
    """Stands in for the eager and the compiled engine. Any number of threads may call it."""

    def __init__(self, as_int8: bool) -> None:
        self.int8 = as_int8
        self.forms: dict[tuple[Any, ...], PackedWeights] = {}
        self.plain_calls: dict[bytes | None, PlainCall] = {}  # by the signature of input and state
        # A compiled graph takes it as an input, and so serves every layer of these sizes.
        self.handle = torch.tensor(id(self), device="cpu")
        _by_handle[id(self)] = self

    def __reduce__(self) -> Any:
        return FrozenWeights, (self.int8,)

    def forget(self) -> None:
        self.forms, self.plain_calls = {}, {}

    def packed(self, call: Call, weights: Sequence[Tensor]) -> PackedWeights:
        as_int8 = self.int8 and backend_for(call) is cpu
        key = call.dtype, as_int8, *map(Tensor.data_ptr, weights)
        if (found := self.forms.get(key)) is None:
            if len(self.forms) >= _MOST_FORMS:
                self.forget()
            found = self.forms.setdefault(key, PackedWeights(weights, call.dtype, as_int8))
        return found

    def run_plain(self, layer: Any, input: Any, hx: Any) -> Any:
        """The results of a call that needs nothing but the kernels, or else None."""
        if not routing.is_plain_eager():
            return None
        key = _native.signature(input, hx)
        plain = self.plain_calls.get(key) or (key and self._prepare(key, layer, input, hx))
        if not plain:
            return None
        call, backend, run = plain
        weights = layer.current_weights(call.config)
        results = backend.run(call, False, run, input, hx, weights, torch.is_grad_enabled())
        if results is None:
            self.plain_calls.pop(key, None)
        return results

    def _prepare(self, key: bytes, layer: Any, input: Any, hx: Any) -> PlainCall | None:
        config = layer.fused_config()
        weights = layer.current_weights(config)
        if config.dropout or config.recurrent_dropout or not are_parameters(weights):
            return None
        call = checks.describe(config, weights, input, hx)
        inputs = stack.inputs_of(call, weights, input, hx)
        if routing.choose(call, inputs) is not routing.KERNELS or autograd.needs_gradients(inputs):
            return None
        packed = self.packed(call, weights)
        passes = packed.passes(call)
        backend: Any = backend_for(call)
        if passes.is_empty or packed.dtype is not call.dtype:
            return None
        if len(self.plain_calls) >= _MOST_PLAIN_CALLS:
            self.plain_calls.clear()
        native = _native.PlainCall(passes, packed.weights, packed.store, packed.sources)
        plain = self.plain_calls[key] = PlainCall(call, backend, native.run)
        return plain

    def __call__(self, call: Call, rows: Rows, inputs: Sequence[Any]) -> Outputs:
        """`inputs` is x, h_0, c_0 and the flat weights, not yet cast."""
        if not autograd.needs_gradients(inputs):
            return self._run(call, rows, inputs)
        with torch.no_grad():
            outputs = self._run(call, rows, inputs)
        zero = sum(_Refusal.apply(t) for t in inputs if t is not None and t.requires_grad)
        return tuple(t if t is None else (t + zero).to(t.dtype) for t in outputs)  # type: ignore[return-value]

    def _run(self, call: Call, rows: Rows, inputs: Sequence[Any]) -> Outputs:
        is_compiled = torch.compiler.is_dynamo_compiling() or inputs[0].is_meta
        if not are_parameters(inputs[3:]):
            x, h0, c0, *weights = stack.cast(call, inputs)
            return (compiled if is_compiled else eager).run(call, rows, x, h0, c0, weights)
        if not is_compiled:
            return self.packed(call, inputs[3:]).run(call, rows, inputs[:3])
        given = compiled.flatten(call, rows, [*_cast(inputs[:3], call.dtype), *inputs[3:]])
        return compiled.spread_outputs(call, torch.ops.lstm_ext.frozen(self.handle, *given))


def are_parameters(weights: Sequence[Tensor]) -> bool:
    """Other weights were made for one call, as a wrapper's or a replica's are."""
    return all(isinstance(weight, nn.Parameter) for weight in weights)


class _Refusal(torch.autograd.Function):
    """A zero that depends on a tensor, and raises when backward reaches it."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        ctx.shape = tensor.shape
        return tensor.new_zeros(())

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return torch.ops.lstm_ext.refuse_gradient(gradient).expand(ctx.shape)


def _refuse_gradient(gradient: Tensor) -> Tensor:
    raise RuntimeError(
        "a frozen layer has no gradients, since it keeps nothing for backward: "
        "train the model that lstm_ext.freeze copied, and freeze it again"
    )


def _frozen(handle: Tensor, fields: Any, rows: Any, inputs: Any) -> list[Tensor]:
    call = compiled.unflatten(inputs[0].dtype, inputs[0].device, *fields)
    rows = compiled.unflatten_rows(rows)
    if rows.batch_sizes is not None:
        checks.packing(rows.batch_sizes, call.tokens, call.batch, rows.order)
    packed = _by_handle[int(handle)].packed(call, inputs[3:])
    return compiled.present(packed.run(call, rows, inputs[:3]))


def _frozen_shapes(handle: Tensor, fields: Any, rows: Any, inputs: Any) -> list[Tensor]:
    x = inputs[0]
    return compiled.present(
        Layout(compiled.unflatten(x.dtype, x.device, *fields)).allocate_results(x)
    )


compiled.library.define(f"frozen(Tensor handle, {compiled.CALL_SCHEMA}) -> Tensor[]")
compiled.library.define("refuse_gradient(Tensor gradient) -> Tensor")
for _name, _kernel, _shapes in (
    ("frozen", _frozen, _frozen_shapes),
    ("refuse_gradient", _refuse_gradient, lambda gradient: torch.empty_like(gradient)),
):
    compiled.library.impl(_name, _kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(f"lstm_ext::{_name}", _shapes, lib=compiled.library)
