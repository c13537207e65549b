"""Fill the kernel cache ahead of time, for example while building a container image.

python -m lstm_ext.precompile 128 256 num_layers=2 bidirectional=True --batch 32 64 --gpu H100
"""

import argparse
import ast
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from typing import Any, get_args

import torch

from lstm_ext.backends.cuda import backend, cache, calls, planner
from lstm_ext.backends.cuda.gpus import GPUS
from lstm_ext.backends.cuda.kernel import Kernel, support_kernel
from lstm_ext.backends.cuda.plan import Dtype, Gpu
from lstm_ext.modules import FusedGRU, FusedGRUCell, FusedLSTM, FusedLSTMCell
from lstm_ext.modules.base import Fused


def parse_arguments(argv: Sequence[str]) -> tuple[argparse.Namespace, Fused]:
    parser = argparse.ArgumentParser("python -m lstm_ext.precompile", description=__doc__)
    parser.add_argument("input_size", type=int)
    parser.add_argument("hidden_size", type=int)
    parser.add_argument("options", nargs="*", metavar="NAME=VALUE", help="constructor arguments")
    parser.add_argument("--batch", type=int, nargs="+", required=True, help="batch sizes")
    parser.add_argument("--dtype", choices=get_args(Dtype), default="float32")
    parser.add_argument("--gpu", choices=GPUS, help="default: the GPU of this machine")
    parser.add_argument("--cell", action="store_true", help="for a cell, and not a layer")
    parser.add_argument("--gru", action="store_true", help="for a GRU, and not an LSTM")
    for flag in "packed", "lengths", "resets", "states":
        parser.add_argument(f"--{flag}", action="store_true", help=f"for calls that use {flag}")
    # They are set aside, or --batch would take those that follow it.
    named = [word for word in argv if "=" in word and not word.startswith("-")]
    arguments = parser.parse_args([word for word in argv if word not in named])
    arguments.options += named
    if min(arguments.batch) < 1:
        parser.error("--batch sizes must be positive")
    if not (arguments.gpu or torch.cuda.is_available()):
        parser.error("this machine has no GPU: name one with --gpu")
    try:
        pairs = (option.split("=") for option in arguments.options)
        options: dict[str, Any] = {name: ast.literal_eval(value.title()) for name, value in pairs}
        classes = (FusedGRU, FusedGRUCell) if arguments.gru else (FusedLSTM, FusedLSTMCell)
        module_class = classes[arguments.cell]
        return arguments, module_class(
            arguments.input_size, arguments.hidden_size, device="meta", **options
        )
    except (SyntaxError, TypeError, ValueError, RuntimeError) as error:
        parser.error(f"cannot build the layer from {arguments.options} (use NAME=VALUE): {error}")


def chips_like(gpu: Gpu) -> set[Gpu]:
    """Chips of one model can hold one cluster more or fewer, which may change a plan."""
    return {gpu._replace(clusters=tuple(max(1, n + d) for n in gpu.clusters)) for d in (-1, 0, 1)}


def needed_kernels(
    module: Fused, arguments: argparse.Namespace, gpus: set[Gpu]
) -> Iterator[Kernel]:
    """For training and inference, one step and many, and both settings of the TF32 switch."""
    yield support_kernel(arguments.dtype)
    dtype = getattr(torch, arguments.dtype)
    rows = arguments.packed, arguments.lengths, arguments.resets, arguments.states
    for training, backward, exact, one_step in product(
        (False, True), (False, True), {False, dtype == torch.float32}, {True, arguments.cell}
    ):
        config = module.train(training).fused_config()
        problems = calls.problems(config, dtype, backward, exact, one_step, *rows)
        for problem, batch, gpu in product(problems, arguments.batch, gpus):
            yield planner.choose(problem, batch, gpu).kernel()


def main(argv: Sequence[str] | None = None) -> None:
    arguments, module = parse_arguments(sys.argv[1:] if argv is None else argv)
    if arguments.gpu:
        gpus = chips_like(GPUS[arguments.gpu])
    else:
        gpus = {backend.properties(torch.cuda.current_device(), arguments.dtype)}
    arch = min(gpus).arch
    kernels = set(needed_kernels(module, arguments, gpus))
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        list(pool.map(lambda kernel: cache.cubin(kernel, arch), kernels))
    if any(cache.read(cache.path_of(kernel, arch)) is None for kernel in kernels):
        raise SystemExit(f"could not write to {cache.directory()}")
    print(f"{len(kernels)} kernels for sm_{arch} are in {cache.directory()}")


if __name__ == "__main__":
    main()
