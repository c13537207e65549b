"""Real cells against the loop, in every dtype and layout and on every instruction set."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch

import lstm_ext
from tests.scan.cells import CELLS, loop, results
from tests.scan.checks import assert_as_accurate_as_the_loop, assert_equals_the_loop, fused

DETERMINISTIC = [name for name in CELLS if name not in ("zoneout", "ligru")]


def row_options(steps, batch):
    lengths = torch.randint(0, steps + 1, (batch,))
    lengths[-1] = steps
    return {"lengths": lengths, "resets": torch.rand(steps, batch) < 0.2}


@pytest.mark.parametrize("name", CELLS)
def test_values_and_gradients(name):
    assert_equals_the_loop(CELLS[name](7, 5, 3, 6))
    assert_equals_the_loop(CELLS[name](3, 1, 16, 32))


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("name", CELLS)
def test_lengths_and_resets(name, reverse):
    assert_equals_the_loop(CELLS[name](6, 5, 4, 18), reverse=reverse, **row_options(6, 5))


@pytest.mark.parametrize("name", ["lstm", "ligru", "input_statistics"])
def test_batch_first(name):
    sample, options = CELLS[name](6, 5, 4, 8), row_options(6, 5)
    sample = sample._replace(input=sample.input.transpose(0, 1).contiguous())
    options["resets"] = options["resets"].t()
    assert_equals_the_loop(sample, batch_first=True, **options)


@pytest.mark.parametrize("name", ["lstm", "input_statistics"])
def test_padding_may_hold_anything(name):
    sample, lengths = CELLS[name](6, 3, 4, 8), torch.tensor([6, 2, 0])
    sample.input[torch.arange(6)[:, None] >= lengths] = torch.nan
    with fused():
        found = results(lstm_ext.scan, sample.to("cpu", torch.float32), lengths=lengths)
    assert all(tensor.isfinite().all() for tensor in found.values())


@pytest.mark.parametrize("name", DETERMINISTIC)
def test_float32(name, instruction_set):
    assert_as_accurate_as_the_loop(CELLS[name](8, 9, 7, 42), torch.float32)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("name", ["lstm", "torch_gru", "mgu", "normalized_lstm", "slstm"])
def test_16_bits(name, dtype):
    assert_as_accurate_as_the_loop(CELLS[name](8, 9, 7, 42), dtype)


@pytest.mark.parametrize("name", ["elman", "lstm", "torch_lstm", "mgu", "normalized_gru"])
def test_autocast(name):
    autocast = partial(torch.autocast, "cpu", torch.bfloat16)
    assert_as_accurate_as_the_loop(CELLS[name](8, 9, 7, 42), torch.float32, autocast)


@pytest.mark.parametrize("threads", [2, 3])
@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("lstm", (9, 40, 8, 32)),  # by rows
        ("normalized_lstm", (3, 7, 8, 200)),  # within a step
        ("mgu", (2, 600, 3, 20)),  # several blocks of rows
        ("indrnn", (70, 9, 3, 300)),  # several chunks
    ],
)
def test_threads(name, sizes, threads):
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        assert_equals_the_loop(CELLS[name](*sizes), **row_options(*sizes[:2]))
    finally:
        torch.set_num_threads(before)


def test_calls_from_several_python_threads():
    samples = [CELLS[name](5, 3, 4, 8) for name in ("lstm", "mgu", "slstm", "cfc")] * 4
    with fused(), ThreadPoolExecutor(4) as pool:
        outputs = list(pool.map(lambda sample: lstm_ext.scan(*sample)[0], samples))
    for sample, output in zip(samples, outputs, strict=True):
        torch.testing.assert_close(output, loop(*sample)[0])


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("name", CELLS)
def test_without_gradients(name, mode):
    sample = CELLS[name](5, 3, 4, 8)
    with mode():
        torch.manual_seed(1)
        expected = loop(*sample)
        torch.manual_seed(1)
        with fused():
            torch.testing.assert_close(lstm_ext.scan(*sample), expected)


@pytest.mark.parametrize("wanted", ["input", "state", "ih.bias", "hh.weight", "ih.weight"])
def test_one_gradient_alone(wanted):
    cell, x, state = CELLS["lstm"](5, 3, 4, 8)
    cell.requires_grad_(False)
    leaf = {"input": x, "state": state[1], **dict(cell.named_parameters())}[wanted]
    leaf.requires_grad_()
    with fused():
        found = torch.autograd.grad(lstm_ext.scan(cell, x, state)[0].sum(), leaf)
    torch.testing.assert_close(found, torch.autograd.grad(loop(cell, x, state)[0].sum(), leaf))


def test_an_lstm_keeps_less_for_backward_than_the_loop():
    def kept_bytes(run):
        storages = {}

        def pack(tensor):
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
            return tensor.detach()

        with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
            run(*CELLS["lstm"](50, 8, 32, 32))
        return sum(storage.nbytes() for storage in storages.values())

    assert kept_bytes(lstm_ext.scan) < 0.85 * kept_bytes(loop)
