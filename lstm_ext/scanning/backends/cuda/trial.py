"""The check at first use of generated kernels, on made-up data."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from lstm_ext.check import accuracy, trial
from lstm_ext.check.trial import LEAST_ROWS, STEPS
from lstm_ext.core import cells
from lstm_ext.core.call import Call
from lstm_ext.core.config import weight_shapes
from lstm_ext.scanning.backends.cpu import launch as launch_on_cpu
from lstm_ext.scanning.backends.operands import Operands
from lstm_ext.scanning.loop import Walk
from lstm_ext.scanning.program.ir import Program

Run = Callable[[Operands], object]
_CPU = torch.device("cpu")
# The data are near 1. A result far below that, such as a gradient that cancels, is judged by this.
_LEAST_SIZE = 0.05


class LayerTrial(trial.Trial):
    """For FusedRNN. One rounding across ReLU's kink would spoil a gradient, so none comes near."""

    def __init__(
        self, call: Call, exact: bool, run: Callable[..., Any], backward: bool = True
    ) -> None:
        super().__init__(call, exact, run, backward)
        if not backward or call.config.kind != cells.RNN_RELU:
            return
        x, _, _, *weights = self._inputs
        x[..., 0] = torch.where(x[..., 0] < 0, -1, 1)
        for name, weight in zip(weight_shapes(call.config), weights, strict=True):
            weight /= 10
            if name.startswith("weight_ih"):  # so each pre-activation is near 1 or -1
                weight[:, 0] = torch.where(weight[:, 0] < 0, -1, 1)


class Trial:
    """One pass of a scan, beside the CPU's.

    Backward gets the same saved values on both sides. So it takes the same side of every kink,
    however forward rounded.
    """

    def __init__(
        self, program: Program, backward: bool, like: Walk, scalars: Sequence[float], rows: int
    ) -> None:
        """It has the options of `like`, and a few more rows than the `rows` of a CTA group."""
        self._program, self._backward, self._scalars = program, backward, scalars
        self._generator = generator = torch.Generator().manual_seed(0)
        batch = max(LEAST_ROWS, rows + 3)
        lengths = torch.arange(batch, 0, -1, device=_CPU) % (STEPS + 1)
        resets = torch.rand(STEPS, batch, generator=generator, device=_CPU) < 0.2
        self._walk = Walk(
            STEPS,
            batch,
            like.reverse,
            None if like.lengths is None else lengths,
            None if like.resets is None else resets,
        )

    def faults(self, run: Run, device: torch.device, exact: bool) -> list[str]:
        program = self._program
        for positive in False, True:  # a cell may be defined only for positive numbers
            given = self._draw(positive)
            truth = self._on_cpu(given, self._backward, torch.float64)
            if all(result.isfinite().all() for result in truth.values()):
                break
        is_tf32 = program.weight_dtype == torch.float32 and not exact
        mode = "tf32" if is_tf32 else str(program.weight_dtype).removeprefix("torch.")
        # How much the cell magnifies a rounding shows in how much it magnifies noise of that size.
        noise = 2**-10 if is_tf32 else torch.finfo(program.weight_dtype).eps
        noisy = given._replace(
            states=self._with_noise(given.states, noise),
            weights=self._with_noise(given.weights, noise),
        )
        yardstick = self._on_cpu(noisy, self._backward, torch.float32)
        found = self._results(program, given, self._backward, run, device)
        judged = {name: truth[name].isfinite() & yardstick[name].isfinite() for name in truth}

        def comparable(results: accuracy.Results) -> accuracy.Results:
            values = {name: t.cpu().double()[judged[name]] for name, t in results.items()}
            return {
                name: torch.cat([t, t.new_full((1,), _LEAST_SIZE * len(t) ** 0.5)])
                for name, t in values.items()
            }

        return accuracy.faults(comparable(found), comparable(truth), comparable(yardstick), mode)

    def _random(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator, device=_CPU, dtype=torch.float32)

    def _with_noise(self, tensors: Sequence[Tensor | None], size: float) -> list[Tensor | None]:
        return [t if t is None else t * (1 + size * self._random(*t.shape)) for t in tensors]

    def _draw(self, positive: bool) -> Operands:
        """Numbers that every dtype holds exactly."""
        sizes, (steps, batch, *_) = self._program.step.sizes, self._walk

        def draw(*shape: int, scale: float = 0.5) -> Tensor:
            values = self._random(*shape) * scale
            return (values.abs() if positive else values).bfloat16().half().float()

        given = Operands(
            self._walk,
            self._scalars,
            [draw(batch, width) for width in sizes.states],
            [draw(steps, batch, width) for width in sizes.inputs],
            [draw(batch, width) for width in sizes.rows],
            [draw(width) for width in sizes.vectors],
            [draw(n, k, scale=1 / k if positive else k**-0.5) for n, k in sizes.weights],
            (),
            (),
        )
        if not self._backward:
            return given
        return given._replace(
            states=[draw(batch, width) for width in sizes.states],
            inputs=[*given.inputs, draw(steps, batch, sizes.states[0])],
            saved=self._on_cpu(given, False, torch.float32).get("the saved values"),
        )

    def _on_cpu(self, given: Operands, backward: bool, dtype: torch.dtype) -> accuracy.Results:
        program = replace(self._program, dtype=dtype, weight_dtype=dtype)
        return self._results(
            program, given, backward, lambda o: launch_on_cpu(program, backward, _CPU, o), _CPU
        )

    def _results(
        self, program: Program, given: Operands, backward: bool, run: Run, device: torch.device
    ) -> accuracy.Results:
        sizes, (steps, batch, reverse, *tables) = program.step.sizes, self._walk
        wide, results = torch.promote_types(program.dtype, torch.float32), {}

        def moved(
            tensors: Sequence[Tensor | None], dtype: torch.dtype | None
        ) -> list[Tensor | None]:
            return [t if t is None else t.to(device, dtype) for t in tensors]

        def result(name: str, dtype: torch.dtype, *shape: int) -> Tensor:
            results[name] = torch.full(shape, torch.nan, dtype=dtype, device=device)
            return results[name]

        def gradients(kind: int, shapes: Sequence[Sequence[int]]) -> list[Tensor | None]:
            name, needed = sizes._fields[kind], sizes.group(program.needed)[kind]
            dtype = program.weight_dtype if name == "weights" else program.dtype
            return [
                result(f"the gradient of {name}[{k}]", dtype, *shape) if needed[k] else None
                for k, shape in enumerate(shapes if backward else ())
            ]

        outputs = [
            *gradients(1, [(steps, batch, width) for width in sizes.inputs]),
            *gradients(2, [(steps, batch, width) for width in sizes.rows]),
        ]
        if not backward:
            outputs = [result("the output", program.dtype, steps, batch, sizes.states[0]), None]
            if program.saved_width:
                outputs[1] = result("the saved values", wide, steps, batch, program.saved_width)
        lengths, resets = moved(tables, None)  # type: ignore[arg-type]
        run(
            Operands(
                Walk(steps, batch, reverse, lengths, resets),
                given.scalars,
                moved(given.states, program.dtype),
                moved(given.inputs, program.dtype),
                moved(given.rows, program.dtype),
                moved(given.vectors, program.dtype),
                moved(given.weights, program.weight_dtype),
                [result(f"state {k}", program.dtype, batch, w) for k, w in enumerate(sizes.states)],
                outputs,
                moved([given.saved], wide)[0],
                gradients(3, [(width,) for width in sizes.vectors]),
                gradients(4, sizes.weights),
            )
        )
        return results
