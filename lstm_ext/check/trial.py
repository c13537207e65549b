"""One layer on made-up data, on the kernels and on the reference."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from lstm_ext.backends.passes import Passes
from lstm_ext.check import accuracy
from lstm_ext.check.accuracy import Results
from lstm_ext.core.call import Call, Rows, Tensors
from lstm_ext.core.config import weight_shapes
from lstm_ext.engines import layouts, reference

# An exchange has two slots, whose tags repeat after four steps.
STEPS = 5
LEAST_ROWS = 11  # with fewer, a narrow layer's errors scatter too much


class Rule(NamedTuple):
    """What the accuracy rule needs to know of a sample."""

    mode: str
    layer_norm: bool


def small_call(call: Call, group_rows: int) -> Call:
    """A few steps of a one-layer call, with rows for a whole CTA group and a part of the next."""
    config = call.config._replace(
        dropout=0.0, recurrent_dropout=0.25 * (call.config.recurrent_dropout > 0)
    )
    steps, batch = 1 if call.steps == 1 else STEPS, max(LEAST_ROWS, group_rows + 3)
    tokens = sum(_lengths(steps, batch, 1)) if call.packed else steps * batch
    return call._replace(config=config, steps=steps, batch=batch, tokens=tokens, batched=True)


def _lengths(steps: int, batch: int, shortest: int) -> list[int]:
    """Every second row is whole, and the others take each length in turn."""
    return [steps - row % 2 * (row // 2 % (steps + 1 - shortest)) for row in range(batch)]


class Trial:
    """A sample, as `accuracy.measure` takes them. It leaves torch's random generators alone."""

    def __init__(
        self, call: Call, exact: bool, run: Callable[..., Any], backward: bool = True
    ) -> None:
        """`run` is a backend's. `exact` says whether float32 may not use TF32."""
        is_tf32 = call.dtype == torch.float32 and not exact
        mode = "tf32" if is_tf32 else str(call.dtype).removeprefix("torch.")
        self.case = Rule(mode, call.config.layer_norm)
        self._call, self._run, self._backward = call, run, backward
        self._passes = passes = Passes(call)
        self._generator = torch.Generator(call.device).manual_seed(0)
        self._rows = self._draw_rows()
        x, h0, c0 = (shape and self._draw(shape, 1) for shape in passes.input_shapes[:3])
        weights = [self._draw_weight(*named) for named in weight_shapes(call.config).items()]
        states = (h0, c0) if call.has_state else (None, None)
        self._inputs: Any = (self._in_callers_layout(x), *states, *weights)
        dy, *others = (shape and self._draw(shape, 1) for shape in passes.result_shapes)
        self._incoming: Any = (self._in_callers_layout(dy), *others)

    def faults(self) -> list[str]:
        device, mode = str(self._call.device), self.case.mode
        found, truth = self.fused(device), self.reference(device)
        yardstick = truth if mode == "float64" else accuracy.yardstick(self, device)
        return accuracy.faults(found, truth, yardstick, *self.case)

    def fused(self, device: str) -> Results:
        passes, rows, inputs = self._passes, self._rows, self._inputs
        outputs, saved = passes.allocate_results(inputs[0]), passes.allocate_saved(inputs[0], False)
        needed = [self._backward and tensor is not None for tensor in inputs]
        gradients = passes.allocate_gradients(saved, needed)
        for tensor in *outputs, saved, *gradients:
            if tensor is not None:
                tensor.fill_(torch.nan)  # so that nothing unwritten can pass
        self._run(self._call, False, passes.native.forward, rows, inputs, outputs, saved)
        if self._backward:
            arguments = rows, inputs, saved, self._incoming, gradients, True
            self._run(self._call, True, passes.native.backward, *arguments)
        return self._named(outputs, gradients)

    def reference(
        self, device: str, dtype: torch.dtype = torch.float64, linear: Any = F.linear
    ) -> Results:
        inputs: Any = [
            None if t is None else t.to(dtype, copy=True).requires_grad_(self._backward)
            for t in self._inputs
        ]
        outputs = reference.run(self._call._replace(dtype=dtype), self._rows, inputs, linear=linear)
        if self._backward:
            results = [t for t in outputs if t is not None]
            torch.autograd.backward(results, [t.to(dtype) for t in self._incoming if t is not None])
        return self._named(outputs, [None if t is None else t.grad for t in inputs])

    def _named(self, outputs: Tensors, gradients: Tensors) -> Results:
        """Inputs, outputs and states get three axes, of which the second is the batch."""
        call, named = self._call, {}
        names = ["y", "h_n", "c_n", "c_steps", "dx", "dh0", "dc0"]
        names += [f"d{name}" for name in weight_shapes(call.config)]
        for name, tensor in zip(names, (*outputs, *gradients), strict=True):
            if tensor is None:
                continue
            if name in ("y", "dx"):
                tensor = layouts.to_padded(call, self._rows, tensor)
            elif name in accuracy.BY_ROW:
                tensor = tensor.reshape(-1, call.batch, tensor.shape[-1])
            named[name] = tensor.detach()
        return named

    def _in_callers_layout(self, tokens: Any) -> Tensor:
        return tokens.transpose(0, 1).contiguous() if self._call.batch_first else tokens

    def _draw(self, shape: tuple[int, ...], bound: float, centre: float = 0) -> Tensor:
        tensor = torch.empty(shape, dtype=self._call.dtype, device=self._call.device)
        return tensor.uniform_(centre - bound, centre + bound, generator=self._generator)

    def _draw_weight(self, name: str, shape: tuple[int, ...]) -> Tensor:
        """Large enough for a missing term of a GEMM to show, but not to saturate the gates."""
        if len(shape) == 2:
            return self._draw(shape, 2 / max(1, shape[1]) ** 0.5)
        return self._draw(shape, 0.5, centre=name.startswith("weight_ln"))

    def _draw_rows(self) -> Rows:
        call, (_, state_shape, _) = self._call, self._passes.input_shapes[:3]
        lengths = torch.tensor(_lengths(call.steps, call.batch, int(call.packed)), device="cpu")
        rows = Rows(lengths=lengths.to(call.device) if call.has_lengths else None)
        if call.packed:
            sizes = (lengths > torch.arange(call.steps, device="cpu")[:, None]).sum(1)
            order = lengths.argsort(descending=True, stable=True).to(call.device)
            rows = rows._replace(batch_sizes=sizes, order=order)
        if call.has_resets:
            rows = rows._replace(resets=self._draw((call.steps, call.batch), 1) > 0.7)
        if call.config.recurrent_dropout and state_shape:
            mask = self._draw(state_shape, 1).reshape(-1, call.batch, state_shape[-1]) > -0.5
            rows = rows._replace(recurrent_mask=mask)
        return rows
