"""Runs step programs on CUDA kernels that are generated from them."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

import torch

from lstm_ext import _native
from lstm_ext.backends.cuda import backend
from lstm_ext.backends.cuda.device import Choice, Device
from lstm_ext.backends.cuda.verdicts import NoKernelError
from lstm_ext.core.call import Call, one_layer
from lstm_ext.scanning.backends.cuda import planner
from lstm_ext.scanning.backends.cuda.planner import Candidate, Task
from lstm_ext.scanning.backends.operands import Operands
from lstm_ext.scanning.loop import Walk
from lstm_ext.scanning.program.ir import Program

REBUILDS_STATES = False  # carrying a gradient for every gate would cost the consumers registers
# From a candidate to what its trial depends on besides the kernel, and to that trial.
Trials = Callable[[Candidate], tuple[Hashable, Callable[[Any], list[str]]]]
_LAYERS = ", layer 0", ", later layers"


def obstacle(
    program: Program, device: torch.device, walk: Walk, scalars: Sequence[float]
) -> str | None:
    """Both passes are made ready now, so that backward cannot find itself without a kernel."""
    try:
        for backward in (False, True) if program.backward else (False,):
            _serve_scan(program, backward, device, walk, scalars, lambda executor: None)
    except NoKernelError as error:
        return str(error)
    return None


def launch(program: Program, backward: bool, device: torch.device, operands: Operands) -> None:
    _serve_scan(program, backward, device, *operands[:2], lambda executor: executor.run(operands))


def describe(program: Program, device: torch.device, walk: Walk) -> list[str]:
    passes = (False, True) if program.backward else (False,)
    tasks = [_scan_task(program, backward, walk) for backward in passes]
    return [_describe(task, device, walk.batch, "") for task in tasks]


def run_layers(
    programs: tuple[Program, Program],
    backward: bool,
    call: Call,
    native: Callable[..., Any],
    *arguments: Any,
) -> Any:
    saves = not backward and arguments[-1] is not None

    def choose(device: Device) -> Choice:
        def admitted(backward: bool) -> list[Candidate]:
            layers = range(min(2, call.config.num_layers))
            return [_admitted_layer(device, programs[k], backward, call, k) for k in layers]

        # The two passes share what forward saves, so either both run on kernels or neither does.
        if (saves or backward) and device.verdicts.runs_trials:
            admitted(not backward)
        return _layer_choice(device, admitted(backward))

    key = programs, call, backward, saves, backend.is_exact(call.dtype, not call.config.is_cell)
    return backend.serve(call.device, key, choose, native, arguments)


def describe_layers(programs: tuple[Program, Program], call: Call) -> list[str]:
    return [
        _describe(_layer_task(program, backward, call), call.device, call.batch, title)
        for backward in (False, True)
        for program, title in zip(programs[: call.config.num_layers], _LAYERS, strict=False)
    ]


def _scan_task(program: Program, backward: bool, walk: Walk) -> Task:
    exact = backend.is_exact(program.weight_dtype, on_cudnn=False)
    ragged, resets = walk.lengths is not None, walk.resets is not None
    return planner.task_of(program, backward, True, exact=exact, ragged=ragged, resets=resets)


def _layer_task(program: Program, backward: bool, call: Call) -> Task:
    problem = backend.problems_of(call, backward)[0]
    options = "directions", "exact", "one_step", "packed", "ragged", "resets"
    return planner.task_of(program, backward, False, **{o: getattr(problem, o) for o in options})


def _serve_scan(
    program: Program,
    backward: bool,
    place: torch.device,
    walk: Walk,
    scalars: Sequence[float],
    use: Callable[[_native.ScanExecutor], None],
) -> None:
    task = _scan_task(program, backward, walk)

    def choose(device: Device) -> Choice:
        from lstm_ext.scanning.backends.cuda.trial import Trial  # which imports the layers

        def executor(candidate: Candidate) -> _native.ScanExecutor:
            target = backend.target_of(device, [candidate.plan])
            return _native.CudaScanExecutor(target, _native.CudaSchedule(candidate.layout))

        def trial(candidate: Candidate) -> tuple[Hashable, Callable[[Any], list[str]]]:
            rows = candidate.plan.geometry(device.gpu(task.problem.dtype)).group_rows

            def faults(_: object) -> list[str]:
                sample = Trial(program, backward, walk, scalars, rows)
                return sample.faults(executor(candidate).run, place, task.problem.exact)

            return (program.step.sizes, walk.reverse), faults

        chosen = _admitted(device, task, walk.batch, trial)
        return Choice(executor(chosen), [chosen.plan])

    backend.serve(place, (task, walk.batch, walk.reverse), choose, use, ())


def _admitted_layer(
    device: Device, program: Program, backward: bool, call: Call, layer: int
) -> Candidate:
    # These run passes, which import this module.
    from lstm_ext.check.trial import small_call
    from lstm_ext.scanning.backends.cuda.trial import LayerTrial

    task = _layer_task(program, backward, call)

    def trial(candidate: Candidate) -> tuple[Hashable, Callable[[Any], list[str]]]:
        rows = candidate.plan.geometry(device.gpu(task.problem.dtype)).group_rows
        small = small_call(one_layer(call, layer), rows)
        variant = small._replace(device=torch.device("meta"))  # cards of one kind share a verdict
        by_pass = {backward: candidate}
        if backward and device.verdicts.is_due(candidate.plan, variant):
            by_pass[False] = _admitted_layer(device, program, False, call, layer)

        def run_pass(_: Call, backward: bool, native: Callable[..., Any], *arguments: Any) -> Any:
            return native(_layer_choice(device, [by_pass[backward]]).target, *arguments)

        return variant, lambda _: LayerTrial(small, task.problem.exact, run_pass, backward).faults()

    return _admitted(device, task, call.batch, trial)


def _layer_choice(device: Device, layers: list[Candidate]) -> Choice:
    plans = [candidate.plan for candidate in layers]
    first, later = (_native.CudaSchedule(layers[k].layout) for k in (0, -1))
    return Choice(_native.CudaScanTarget(backend.target_of(device, plans), first, later), plans)


def _admitted(device: Device, task: Task, batch: int, trials: Trials) -> Candidate:
    """The best candidate that is not set aside."""
    backend.admit_support(device, task.problem.dtype)
    gpu = device.gpu(task.problem.dtype)
    candidates, reason = planner.ranked(task, batch, gpu)
    for candidate in candidates:
        plan, (variant, faults) = candidate.plan, trials(candidate)
        load = partial(device.load, plan, gpu)
        if device.verdicts.admit(plan, backend.name_of(plan), load, faults, variant):
            return candidate
    raise NoKernelError("every CUDA kernel for the cell was set aside" if candidates else reason)


def _describe(task: Task, place: torch.device, batch: int, layer: str) -> str:
    device = backend.open_device(place.index)
    text = planner.describe(task, batch, device.gpu(task.problem.dtype), device.verdicts.reason)
    return f"{'backward' if task.problem.backward else 'forward'}{layer}: {text}"
