"""Runs a pass on the CUDA kernels."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from functools import cache, partial
from typing import Any

import torch

from lstm_ext import _native
from lstm_ext.backends.cuda import autotuning, planner
from lstm_ext.backends.cuda import cache as disk_cache
from lstm_ext.backends.cuda.calls import is_exact, problems_of
from lstm_ext.backends.cuda.device import Choice, Device, Settings
from lstm_ext.backends.cuda.plan import Dtype, Gpu, Plan, Problem
from lstm_ext.backends.cuda.verdicts import NoKernelError
from lstm_ext.core import system, torch_private
from lstm_ext.core.call import Call, one_layer

# With save_memory, the gates and their operands are recomputed about this much at a time.
CHUNK_BYTES = 32 << 20
# The memory traffic that takes as long as one more call to cuBLAS.
CALL_BYTES = 16 << 20
# A GEMM that a kernel of ours does in this many cycles is not worth a call to cuBLAS.
OWN_GEMM_CYCLES = 12_000
_MOST_TARGETS = 4096

Kernels = dict[Problem, "_native.Recurrence"]  # the first layer's, then any for later layers


@torch_private.constant_under_dynamo
def supports(index: int) -> bool:
    return torch.version.hip is None and _capability(index) >= (7, 5)


_capability = cache(torch.cuda.get_device_capability)


@cache
def open_device(index: int) -> Device:
    stream = partial(torch_private.raw_stream, index)
    return Device(index, *system.cuda_libraries(), disk_cache.cubin, stream, runs_trials=True)


def run(call: Call, backward: bool, native: Callable[..., Any], *arguments: Any) -> Any:
    """Call `native` with a target. In forward, the last argument is where it saves for backward."""
    exact = is_exact(call.dtype, not call.config.is_cell)
    saves = not backward and arguments[-1] is not None

    def choose(device: Device) -> Choice:
        # The two passes share what forward saves, so either both run on kernels or neither does.
        if (saves or backward) and device.verdicts.runs_trials and not device.is_forced():
            _admitted_plans(device, call, not backward)
        return _choose(device, call, backward, lambda target: native(target, *arguments))

    key = call, backward, saves, exact, autotuning.is_wanted()
    return serve(call.device, key, choose, native, arguments)


def serve(
    place: torch.device,
    key: Hashable,
    choose: Callable[[Device], Choice],
    native: Callable[..., Any],
    arguments: Sequence[Any],
) -> Any:
    """Call `native` with the target that `choose` gives for this key on the current stream."""
    device = open_device(place.index)
    stream = device.current_stream()
    sm_count = device.native.enter(stream)
    if not sm_count:  # another GPU is current
        with torch.cuda.device(place):
            return serve(place, key, choose, native, arguments)
    choice = device.targets.get((key, stream, sm_count))
    if choice is None:
        choice = choose(device)
        if len(device.targets) >= _MOST_TARGETS:
            device.targets.clear()
        if not device.is_capturing():  # which puts off trials and autotuning
            device.targets[key, stream, sm_count] = choice
    try:
        return native(choice.target, *arguments)
    except _native.LaunchRefused as refusal:
        for plan in choice.plans:
            device.verdicts.set_aside(plan, name_of(plan), str(refusal))
    return serve(place, key, choose, native, arguments)


def admit_support(device: Device, dtype: Dtype) -> None:
    if not device.verdicts.admit(dtype, f"{dtype} support kernels", lambda: device.support(dtype)):
        raise NoKernelError(f"lstm_ext has set aside its {dtype} support kernels")


def _choose(
    device: Device, call: Call, backward: bool, run_on: Callable[[_native.CudaTarget], Any]
) -> Choice:
    plans = _admitted_plans(device, call, backward)
    if autotuning.is_wanted():
        for layer in range(len(plans)):
            plans[layer] = _autotuned(device, call, layer, plans, run_on)
    return Choice(target_of(device, plans), plans)


def _admitted_plans(device: Device, call: Call, backward: bool) -> list[Plan]:
    """For each of the call's problems, the best plan that is not set aside."""
    layers = list(dict.fromkeys(problems_of(call, backward)))
    dtype, plans = layers[0].dtype, []
    admit_support(device, dtype)
    for layer, problem in enumerate(layers):
        offered = device.plans(problem, call.batch, device.gpu(dtype))
        if (plan := next((p for p in offered if _admit(device, call, layer, p)), None)) is None:
            raise NoKernelError(f"lstm_ext has set aside every kernel for {problem}")
        plans.append(plan)
    return plans


def _admit(device: Device, call: Call, layer: int, plan: Plan) -> bool:
    from lstm_ext.check import trial  # it runs passes, which import this module

    gpu, backward = device.gpu(plan.problem.dtype), plan.problem.backward
    small = trial.small_call(one_layer(call, layer), plan.geometry(gpu).group_rows)
    variant = small._replace(device=torch.device("meta"))  # cards of one kind share a verdict
    by_pass = {backward: plan}
    if backward and device.verdicts.is_due(plan, variant):
        by_pass[False] = _admitted_plans(device, call, False)[0]

    def run_pass(_: Call, backward: bool, native: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return native(target_of(device, [by_pass[backward]]), *arguments)
        except _native.LaunchRefused as refusal:
            if by_pass[backward] is plan:
                raise
            raise NoKernelError(refusal) from None

    def faults(_: object) -> list[str]:
        return trial.Trial(small, plan.problem.exact, run_pass, backward).faults()

    load = partial(device.load, plan, gpu)
    try:
        return device.verdicts.admit(plan, name_of(plan), load, faults, variant) is not None
    except NoKernelError as refusal:  # of the forward kernel, in a backward kernel's trial
        device.verdicts.set_aside(by_pass[False], name_of(by_pass[False]), str(refusal))
    return _admit(device, call, layer, plan)


def name_of(plan: Plan) -> str:
    facts = (
        name if v is True else f"{name}={v}" for name, v in plan.problem._asdict().items() if v
    )
    return f"kernel {plan.kernel().name} ({', '.join(facts)}; {plan.describe()})"


def _autotuned(
    device: Device,
    call: Call,
    layer: int,
    plans: list[Plan],
    run_on: Callable[[_native.CudaTarget], Any],
) -> Plan:
    """The fastest plan for plans[layer]'s problem, or that plan itself if none can be timed."""
    planned = plans[layer]
    shape = _shape_of(call, planned.problem, gpu := device.gpu(planned.problem.dtype))
    best = device.measured.get(shape) or autotuning.remembered(shape)
    if best is None:
        if device.is_capturing():
            return planned
        rivals = list(dict.fromkeys([planned, *autotuning.leading_plans(shape)]))
        with suppress(RuntimeError):  # admitting that plan will report it
            device.load_all(rivals, gpu)
        attempts: dict[Plan, Callable[[], object]] = {
            plan: partial(
                run_on, target_of(device, [*plans[:layer], plan, *plans[layer + 1 :]], True)
            )
            for plan in rivals
            if _admit(device, call, layer, plan)
        }
        best = autotuning.measure(shape, attempts)
    device.measured[shape] = best
    return best if _admit(device, call, layer, best) else planned


def _shape_of(call: Call, problem: Problem, gpu: Gpu) -> autotuning.Shape:
    return autotuning.Shape(problem, call.batch, call.steps.bit_length(), gpu)


def target_of(device: Device, plans: list[Plan], trial: bool = False) -> _native.CudaTarget:
    gpu = device.gpu(plans[0].problem.dtype)
    return make_target(device, {plan.problem: device.load(plan, gpu) for plan in plans}, trial)


def make_target(device: Device, kernels: Kernels, trial: bool = False) -> _native.CudaTarget:
    """A target for the current stream."""
    first, later = (list(kernels)[index] for index in (0, -1))
    old = device.arch < 80  # which has neither TF32 nor GEMMs of bfloat16
    sm_count = device.gpu(first.dtype).sm_count
    return _native.CudaTarget(
        device.support(first.dtype),
        None if old and first.dtype == "bfloat16" else device.blas,
        kernels[first],
        kernels[later],
        device.current_stream(),
        Settings(first.exact or old, sm_count, CHUNK_BYTES, CALL_BYTES, OWN_GEMM_CYCLES, trial),
    )


def properties(index: int, dtype: Dtype) -> Gpu:
    return open_device(index).gpu(dtype)


def describe(call: Call) -> list[str]:
    device, lines = open_device(call.device.index), []
    for backward in False, True:
        for layer, problem in enumerate(problems_of(call, backward)):
            title = (
                f"{'backward' if backward else 'forward'}, {'later layers' if layer else 'layer 0'}"
            )
            lines.append(f"{title}: {_describe_choice(device, call, problem)}")
    return lines


def _describe_choice(device: Device, call: Call, problem: Problem) -> str:
    if reason := device.verdicts.reason(problem.dtype):
        return f"no kernel. Set aside: the support kernels, because {reason.splitlines()[0]}"
    gpu, notes = device.gpu(problem.dtype), ""
    timed = autotuning.remembered(_shape_of(call, problem, gpu)) if autotuning.is_wanted() else None
    for plan in dict.fromkeys([*filter(None, [timed]), *device.plans(problem, call.batch, gpu)]):
        if reason := device.verdicts.reason(plan):
            notes += f" Set aside: the {plan.family} kernel, because {reason.splitlines()[0]}"
            notes = notes.rstrip(".") + "."
        elif notes:
            return f"{plan.family} kernel for sm_{gpu.arch}, {plan.describe()}.{notes}"
        else:
            return planner.describe_choice(problem, call.batch, gpu, timed)
    return f"no kernel is left, so torch's operator or the reference serves.{notes}"
