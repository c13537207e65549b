"""A frozen layer's weights: packed once, and packed again when they change."""

import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lstm_ext import _native
from lstm_ext.backends import cpu
from lstm_ext.backends.cuda.verdicts import NoKernelError
from lstm_ext.backends.passes import Passes, device_backend
from lstm_ext.core import autocast
from lstm_ext.core.bounded import remember
from lstm_ext.core.call import BoundEngine, Call, Outputs, Rows, Tensors
from lstm_ext.engines import autograd, compiled, prepared
from lstm_ext.frozen import int8, refusal

_by_handle: "weakref.WeakValueDictionary[int, FrozenWeights]" = weakref.WeakValueDictionary()


class FrozenPasses(Passes):
    def run(self, rows: Rows, inputs: Tensors) -> Outputs:
        if autograd.needs_gradients(inputs):
            return refusal.run(self.forward, rows, inputs)
        return self.forward(rows, inputs)


class Packed:
    """Flat weights in one dtype, with the store in which the kernels keep what they derive."""

    def __init__(self, call: Call, weights: Sequence[Tensor], as_int8: bool) -> None:
        in_int8 = [False] * len(weights)
        if as_int8 and device_backend(call.device) is cpu:
            in_int8 = int8.chosen(call.config, weights)
        self.dtype = torch.float32 if any(in_int8) else call.dtype
        self.weights = [
            int8.quantize(weight).native_form() if is_int8 else _in_place(weight.to(self.dtype))
            for weight, is_int8 in zip(weights, in_int8, strict=True)
        ]
        codes = (weight for weight, is_int8 in zip(self.weights, in_int8, strict=True) if is_int8)
        self.store = _native.WeightStore([weight.data_ptr() for weight in codes])
        self.by_call: dict[Call, FrozenPasses] = {}
        if weights[0].is_cuda:  # from now on, any stream may read the copies
            torch.cuda.current_stream(call.device).synchronize()

    def passes(self, call: Call) -> FrozenPasses:
        return self.by_call.get(call) or remember(
            self.by_call,
            call,
            FrozenPasses(call._replace(dtype=self.dtype), self.weights, self.store),
        )

    def run(self, call: Call, rows: Rows, inputs: Tensors) -> Outputs:
        outputs = self.passes(call).forward(rows, autocast.cast(inputs[:3], self.dtype))
        return autocast.cast(outputs, call.dtype)


def _in_place(weight: Tensor) -> Tensor:
    """As the kernels can read it where it lies, since the store knows it by its address."""
    is_usable = weight.is_contiguous() and weight.data_ptr() % 16 == 0 and not weight.is_neg()
    return weight if is_usable else weight.clone(memory_format=torch.contiguous_format)


class Snapshot:
    """All that is derived from one state of the weights. It is replaced whole when they change."""

    def __init__(self, weights: Sequence[Tensor], fingerprint: int) -> None:
        self.fingerprint = fingerprint
        # Holding both keeps the addresses in the fingerprint from being reused.
        self.parameters, self.weights = tuple(weights), [weight.detach() for weight in weights]
        self.packed: dict[torch.dtype, Packed] = {}
        self.calls: prepared.Cache = {}


class FrozenWeights:
    """Stands in for the eager and the compiled engine. Any number of threads may call it."""

    def __init__(self, as_int8: bool) -> None:
        self.int8, self.latest = as_int8, Snapshot((), 0)
        self.unpacked_calls: prepared.Cache = {}
        self.describe = partial(_describe, as_int8)
        # A compiled graph takes it as an input, and so serves every layer of these sizes.
        self.handle = torch.tensor(id(self), device="cpu")
        _by_handle[id(self)] = self

    def __reduce__(self) -> Any:
        return FrozenWeights, (self.int8,)

    def snapshot(self, weights: Sequence[Tensor]) -> Snapshot | None:
        """None for weights that were made for one call, as a wrapper's or a replica's are."""
        fingerprint, latest = _native.fingerprint(weights), self.latest
        if fingerprint == latest.fingerprint:
            return latest
        if fingerprint is None:
            return None
        self.latest = latest = Snapshot(weights, fingerprint)
        return latest

    def cache(self, weights: Sequence[Tensor]) -> tuple[prepared.Cache, Sequence[Tensor] | None]:
        snapshot = self.snapshot(weights)
        return (self.unpacked_calls, weights) if snapshot is None else (snapshot.calls, None)

    def packed(self, call: Call, weights: Sequence[Tensor]) -> Packed | None:
        if (snapshot := self.snapshot(weights)) is None:
            return None
        if call.dtype not in snapshot.packed and not _is_capturing(weights[0]):
            snapshot.packed.setdefault(call.dtype, Packed(call, snapshot.weights, self.int8))
        return snapshot.packed.get(call.dtype)

    def engine(self, call: Call, inputs: Any, bind: Callable[[], BoundEngine]) -> BoundEngine:
        engine: BoundEngine
        if torch.compiler.is_dynamo_compiling():
            can_pack = all(isinstance(weight, nn.Parameter) for weight in inputs[3:])
            engine = partial(self._run_operator, call) if can_pack else bind()
        elif (packed := self.packed(call, inputs[3:])) is None:
            engine = partial(self._pack_and_run, call, bind())
        elif packed.dtype is call.dtype and not autocast.is_on(inputs[0]):
            return packed.passes(call).run
        else:
            engine = partial(packed.run, call)
        return partial(refusal.run, engine)

    def _pack_and_run(self, call: Call, unpacked: BoundEngine, rows: Rows, inputs: Any) -> Outputs:
        packed = self.packed(call, inputs[3:])
        return packed.run(call, rows, inputs) if packed else unpacked(rows, inputs)

    def _run_operator(self, call: Call, rows: Rows, inputs: Any) -> Outputs:
        given = compiled.flatten(call, rows, [*autocast.cast(inputs[:3], call.dtype), *inputs[3:]])
        return compiled.spread_outputs(call, torch.ops.lstm_ext.frozen(self.handle, *given))


def _is_capturing(weight: Tensor) -> bool:
    """A captured copy is made only when the graph is replayed, so no other call may keep it."""
    return weight.is_cuda and torch.cuda.is_current_stream_capturing()


def _describe(as_int8: bool, call: Call, weights: Sequence[Tensor]) -> str:
    if not all(isinstance(weight, nn.Parameter) for weight in weights):
        return "frozen, but not packed, since its weights are made anew for each call"
    if as_int8 and device_backend(call.device) is cpu:
        return f"frozen, in {int8.describe(call.config, weights)}"
    return "frozen"


def _frozen(handle: Tensor, fields: Any, rows: Any, inputs: Any) -> list[Tensor]:
    call = compiled.unflatten(inputs[0].dtype, inputs[0].device, *fields)
    if packed := _by_handle[int(handle)].packed(call, inputs[3:]):
        with suppress(NoKernelError):
            checked = compiled.checked(call, rows)
            return compiled.present(
                compiled.observed(call, partial(packed.run, call), checked, inputs)
            )
    return compiled.forward(fields, rows, autocast.cast(inputs, call.dtype), False, False)


compiled.define(
    f"frozen(Tensor handle, {compiled.CALL_SCHEMA}) -> Tensor[]",
    _frozen,
    lambda _, call, rows, inputs: compiled.forward_shapes(call, rows, inputs, False, False),
    reads_the_cpu=True,
)
