"""scan under the rest of torch: higher derivatives, torch.func, compilers and checkpoints."""

import numpy as np
import pytest
import torch
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import lstm_ext
from tests.scan.cells import CELLS, Sample, loop, results
from tests.scan.checks import assert_equals_the_loop, fused
from tests.scan.test_unfused import Model

pytestmark = pytest.mark.filterwarnings("error:lstm_ext")


@pytest.mark.parametrize("name", CELLS)
def test_double_backward(name):
    cell, x, state = CELLS[name](4, 3, 3, 4).to("cpu", torch.float64)
    rows = {"lengths": torch.tensor([4, 1, 3]), "resets": torch.rand(4, 3) < 0.2}

    def second_derivatives(run):
        torch.manual_seed(0)
        output, _ = run(cell, x, state, **rows)
        (dx,) = torch.autograd.grad(output.square().sum(), x, create_graph=True)
        return torch.autograd.grad(dx.square().sum(), [x, *cell.parameters()])

    with fused():
        torch.testing.assert_close(second_derivatives(lstm_ext.scan), second_derivatives(loop))


def test_torch_func_and_batched_gradients():
    cell, x, h = CELLS["mgu"](3, 2, 2, 3)
    expected = torch.func.jacrev(lambda x: loop(cell, x, h)[0])(x)

    def run(x):
        return lstm_ext.scan(cell, x, h)[0]

    torch.testing.assert_close(torch.func.jacrev(run)(x), expected)
    torch.testing.assert_close(torch.func.jacfwd(run)(x), expected)
    torch.testing.assert_close(torch.autograd.functional.jacobian(run, x, vectorize=True), expected)
    torch.testing.assert_close(torch.vmap(run)(x[None])[0], run(x))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoint_on_a_first_call(reentrant):
    cell, x, h = CELLS["ligru"](5, 2, 3, 11 + reentrant).to("cpu", torch.float32)
    gradients = []
    for run in lstm_ext.scan, loop:
        torch.manual_seed(0)
        x.grad = None
        checkpoint(run, cell, x, h, use_reentrant=reentrant)[0].sum().backward()
        gradients.append(x.grad)
    torch.testing.assert_close(*gradients)


def test_compile_goes_around_it():
    cell, x, h = CELLS["mgu"](30, 2, 3, 4).to("cpu", torch.float32)
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    def run(cell, x, h):
        output, last = lstm_ext.scan(cell, x.sin(), h)
        return output.cos(), last

    with fused():
        found = results(torch.compile(run, backend=backend), Sample(cell, x, h))
    torch.testing.assert_close(found, results(run, Sample(cell, x, h)))
    assert graphs and sum(len(graph.graph.nodes) for graph in graphs) < 12


def test_a_compiled_function_inside_the_cell():
    def hidden(graph, inputs):
        return lambda *tensors: [torch.from_numpy(np.tanh(sum(t.numpy() for t in tensors)))]

    inner = torch.compile(lambda x, h: torch.tanh(x + h), backend=hidden)
    arguments = lambda x, h: inner(x, h * 2), torch.randn(4, 2, 3), torch.randn(2, 3)
    expected = loop(*arguments)
    with fused():
        torch.testing.assert_close(lstm_ext.scan(*arguments), expected)
    torch.testing.assert_close(loop(*arguments), expected)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_scripted_cell():
    cell, x, h = torch.jit.script(torch.nn.GRUCell(3, 4)), torch.randn(5, 2, 3), torch.randn(2, 4)
    for _ in range(3):
        assert_equals_the_loop(Sample(cell, x, h))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("how", ["export", "strict export", "trace"])
def test_export_takes_the_loop(how):
    cell, x, h = CELLS["mgu"](3, 2, 3, 4)
    model = Model(cell)
    if how == "trace":
        exported = torch.jit.trace(model, (x, h))
    else:
        exported = torch.export.export(model, (x, h), strict=how != "export").module()
    torch.testing.assert_close(exported(x + 1, h), model(x + 1, h))


def test_a_dispatch_mode_and_the_meta_device_see_the_loop():
    sample = CELLS["elman"](5, 2, 3, 4)
    with FlopCounterMode(display=False) as counter:
        lstm_ext.scan(*sample)
    assert counter.get_total_flops() == 2 * 5 * 2 * (3 + 4) * 4
    assert lstm_ext.scan(*sample.to("meta", torch.float32))[0].shape == (5, 2, 4)
