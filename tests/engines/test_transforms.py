"""Higher derivatives, torch.func, torch.compile, and tensors and modes that intercept operators."""

import copy

import pytest
import torch
from functorch.compile import make_boxed_func
from torch import func, nn
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.testing import CompileCounterWithBackend
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.utils.rnn import pack_sequence

from lstm_ext import FusedLSTM, FusedLSTMCell, explain, freeze, functional
from lstm_ext.backends.cuda import backend
from lstm_ext.core import checks
from lstm_ext.core.call import Rows
from lstm_ext.engines import compiled as operators
from tests.helpers import assert_same, loss_of, pair, randn, tensors_in

EVERY_OPTION = {"reverse": True, "peephole": True, "forget_gate": False, "save_memory": True}
# Gaps in the saved tensor are never written, so its values cannot be compared.
STRUCTURE = "test_schema", "test_faketensor"


@pytest.fixture
def modules(real_device):
    """cuDNN has no higher derivatives, so the stock side goes without it."""
    with torch.backends.cudnn.flags(enabled=False):
        yield pair(3, 4, 2, bidirectional=True, device=real_device)


def test_double_backward_with_tied_weights(modules, real_device):
    x = randn(5, 2, 3, device=real_device)

    def penalty_gradients(lstm):
        lstm.weight_hh_l1 = lstm.weight_hh_l0
        first = torch.autograd.grad(loss_of(lstm(x)), [x, lstm.weight_hh_l0], create_graph=True)
        return first, torch.autograd.grad(loss_of(first), [x, *lstm.parameters()])

    torch.testing.assert_close(*map(penalty_gradients, modules))


def test_gradgradcheck_with_options():
    lstm = FusedLSTM(2, 3, dtype=torch.float64, **EVERY_OPTION)
    rows = torch.tensor([3, 2]), torch.tensor([[False, False], [True, False], [False, False]])
    assert torch.autograd.gradgradcheck(lambda x: lstm(x, None, *rows)[0], randn(3, 2, 2))


def test_every_way_to_a_jacobian_agrees(modules, real_device):
    ours, theirs = (lambda x, m=m: m(x)[0] for m in modules)
    x, tangent = randn(2, 3, 2, 3, device=real_device).detach()
    jacobian = torch.autograd.functional.jacobian(theirs, x)
    torch.testing.assert_close(func.jacrev(ours)(x), jacobian)
    torch.testing.assert_close(func.jacfwd(ours)(x), jacobian)
    torch.testing.assert_close(
        torch.autograd.functional.jacobian(ours, x, vectorize=True), jacobian
    )
    product = torch.tensordot(jacobian, tangent, 3)
    torch.testing.assert_close(func.jvp(ours, (x,), (tangent,))[1], product)
    with forward_ad.dual_level():
        torch.testing.assert_close(
            forward_ad.unpack_dual(ours(forward_ad.make_dual(x, tangent))).tangent, product
        )


def test_per_sample_gradients(modules, real_device):
    ours, theirs = modules
    x, lengths = (
        randn(3, 5, 3, device=real_device).detach(),
        torch.tensor([2, 5, 3], device=real_device),
    )

    def loss(weights, sample, length):
        return loss_of(func.functional_call(ours, weights, (sample, None, length)))

    found = func.vmap(func.grad(loss), (None, 0, 0))(dict(ours.named_parameters()), x, lengths)
    for index, length in enumerate(lengths):
        expected = torch.autograd.grad(
            loss_of(theirs(x[index, :length])), list(theirs.parameters())
        )
        torch.testing.assert_close([gradient[index] for gradient in found.values()], list(expected))


def operators_in(counter):
    return [
        str(node.target)
        for graph in counter.graphs
        for node in graph.graph.nodes
        if node.op == "call_function"
    ]


def test_compile_keeps_the_kernels_with_dynamic_shapes(modules, real_device):
    ours, theirs = modules
    counter = CompileCounterWithBackend("inductor")
    compiled = torch.compile(ours, fullgraph=True, dynamic=True, backend=counter)
    for steps, batch in (5, 2), (7, 6), (9, 5):
        x = randn(steps, batch, 3, device=real_device)
        with torch.compiler.set_stance("fail_on_recompile" if counter.graphs else "default"):
            outputs = [m(x) for m in (compiled, theirs)]
        gradients = [
            torch.autograd.grad(loss_of(y), [x, *m.parameters()])
            for y, m in zip(outputs, modules, strict=True)
        ]
        torch.testing.assert_close(*zip(outputs, gradients, strict=True))
    assert "lstm_ext.layers" in operators_in(counter)


def test_compile_with_reduce_overhead(modules, real_device):
    ours, theirs = modules
    compiled = torch.compile(ours, fullgraph=True, mode="reduce-overhead")
    for _ in range(4):
        x = randn(5, 2, 3, device=real_device)
        torch.testing.assert_close(
            *(torch.autograd.grad(loss_of(m(x)), x) for m in (compiled, theirs))
        )


@pytest.mark.parametrize("call", ["rows", "packed", "unbatched", "cell", "functional"])
def test_compile_with_every_option(real_device, call):
    make = {"device": real_device, "dtype": torch.float64, "recurrent_dropout": 0.3}
    module = function = FusedLSTM(
        3, 4, 2, batch_first=True, dropout=0.2, proj_size=2, **make, **EVERY_OPTION
    )
    x = randn(2, 5, 3, device=real_device)
    arguments = x, None, torch.tensor([3, 5]), torch.rand(2, 5) < 0.3
    if call == "packed":
        data, *description = pack_sequence([x[0, :2], x[1]], enforce_sorted=False)
        arguments = (
            torch.nn.utils.rnn.PackedSequence(data.detach().requires_grad_(), *description),
        )
    elif call == "unbatched":
        arguments = (randn(5, 3, device=real_device),)
    elif call == "cell":
        module = function = FusedLSTMCell(3, 4, peephole=True, **make)
        arguments = randn(2, 3, device=real_device), [randn(2, 4, device=real_device) for _ in "hc"]
    elif call == "functional":
        weights = [functional.Weights(*direction) for direction in module.all_weights]
        options = {"batch_first": True, "dropout": 0.2, "recurrent_dropout": 0.3, "reverse": True}

        def function(x, *rest):
            return functional.lstm(x, weights, *rest, forget_gate=False, **options)

    counter = CompileCounterWithBackend("aot_eager")
    assert_same(
        module, module, *arguments, call=torch.compile(function, fullgraph=True, backend=counter)
    )
    assert "lstm_ext.layers" in operators_in(counter)


def test_dynamo_does_not_trace_the_question_to_the_gpu(monkeypatch):
    monkeypatch.setattr(backend, "_capability", lambda index: torch._dynamo.graph_break() or (9, 0))
    compiled = torch.compile(
        lambda x: x + backend.supports(x.get_device()), fullgraph=True, backend="eager"
    )
    assert compiled(torch.zeros(())) == 1


@pytest.mark.sampled(0)
def test_compiled_lengths_are_checked():
    compiled = torch.compile(FusedLSTM(3, 4), fullgraph=True)
    with pytest.raises(RuntimeError, match="lengths must be"):
        compiled(torch.randn(5, 2, 3), lengths=torch.tensor([6, 1]))


def test_compile_under_autocast(real_device):
    lstm, x = FusedLSTM(3, 4, device=real_device), torch.randn(5, 2, 3, device=real_device)
    with torch.autocast(real_device, torch.bfloat16):
        assert_same(lstm, lstm, x, call=torch.compile(lstm, fullgraph=True, backend="aot_eager"))


def test_compile_of_torch_func():
    ours, theirs = pair(3, 4)
    x = randn(3, 2, 3)
    compiled = torch.compile(func.grad(lambda x: loss_of(ours(x))), backend="aot_eager")
    torch.testing.assert_close(compiled(x.detach()), torch.autograd.grad(loss_of(theirs(x)), x)[0])


def test_stock_lstms_still_compile_beside_fused_ones():
    ours, theirs = pair(3, 4, dtype=torch.float32)
    x = torch.randn(5, 2, 3)
    torch.compile(ours, fullgraph=True, backend="aot_eager")(x)
    assert not torch._dynamo.config.allow_rnn
    assert_same(theirs, theirs, x, call=torch.compile(theirs, backend="aot_eager"))


@pytest.mark.parametrize(
    "options", [{}, {"num_layers": 2, "proj_size": 2, **EVERY_OPTION}], ids=["plain", "options"]
)
def test_opcheck(real_device, options):
    lstm = FusedLSTM(3, 4, device=real_device, **options)
    config, x = lstm.fused_config(), randn(5, 2, 3, device=real_device, dtype=torch.float32)
    weights = lstm.current_weights(config)
    call, ops = checks.describe(config, weights, x, None), torch.ops.lstm_ext
    arguments = operators.flatten(call, Rows(), [x, None, None, *weights])
    torch.library.opcheck(ops.layers.default, (*arguments, "any release"))
    arguments[-1] = [t if t is None else t.detach() for t in arguments[-1]]
    torch.library.opcheck(ops.forward.default, (*arguments, True, False), test_utils=STRUCTURE)
    y, _, _, saved = ops.forward(*arguments, True, False)
    incoming, needed = [torch.ones_like(y), None, None, None], [True, False, False]
    torch.library.opcheck(
        ops.backward.default, (*arguments, saved, incoming, needed + [True] * len(weights))
    )


@pytest.mark.parametrize("options", [{}, EVERY_OPTION], ids=["plain", "options"])
@pytest.mark.parametrize("pre_dispatch", [False, True])
def test_make_fx_records_the_computation(options, pre_dispatch):
    lstm = FusedLSTM(3, 4, dtype=torch.float64, **options)
    graph = make_fx(lambda x: lstm(x)[0], pre_dispatch=pre_dispatch)(randn(5, 2, 3))
    x = randn(5, 2, 3)
    torch.testing.assert_close(graph(x), lstm(x)[0])


def test_tensor_subclasses_survive():
    class Tagged(torch.Tensor):
        pass

    ours, theirs = pair(3, 4)
    x = randn(5, 2, 3).as_subclass(Tagged)
    assert type(ours(x)[0]) is Tagged and "own operator" in explain(ours, x)
    assert_same(ours, theirs, x)


def test_a_default_device_does_not_turn_the_kernels_off(real_device):
    with torch.device(real_device):
        assert "runs the fused kernels" in explain(FusedLSTM(3, 4), torch.randn(5, 2, 3))


def test_fake_and_meta_tensors_give_shapes():
    shapes = [(5, 2, 4), (2, 2, 2), (2, 2, 4)]
    for context in FakeTensorMode(), torch.device("meta"):
        with context:
            lstm = FusedLSTM(3, 4, bidirectional=True, proj_size=2)
            outputs = tensors_in(lstm(torch.randn(5, 2, 3)))
            loss_of(outputs).backward()
        assert [t.shape for t in outputs] == shapes and lstm.weight_hr_l0.grad.shape == (2, 4)


def test_meta_construction_then_loading(real_device):
    stock = nn.LSTM(3, 4, device=real_device, dtype=torch.float64)
    for assign in False, True:
        lstm = FusedLSTM(3, 4, device="meta", dtype=torch.float64)
        lstm = lstm if assign else lstm.to_empty(device=real_device)
        lstm.load_state_dict(copy.deepcopy(stock.state_dict()), assign=assign)
        assert_same(lstm, stock, randn(5, 2, 3, device=real_device))


@pytest.mark.parametrize("form", ["dense", "packed", "frozen"])
def test_only_operators_that_read_a_cpu_tensor_stay_out_of_cuda_graphs(form):
    layer, x, operators = FusedLSTM(3, 4), torch.randn(5, 2, 3), []

    def record(graph, _):
        operators.extend(n.target for n in graph.graph.nodes if "lstm_ext" in str(n.target))
        return make_boxed_func(graph)

    backend = aot_autograd(fw_compiler=record, bw_compiler=record)
    compiled = torch.compile(
        freeze(layer) if form == "frozen" else layer, fullgraph=True, backend=backend
    )
    loss = loss_of(compiled(pack_sequence([x[:2, 0], x[:, 1]], False) if form == "packed" else x))
    if form != "frozen":
        loss.backward()
    unsafe = [torch.Tag.cudagraph_unsafe in operator.tags for operator in operators]
    assert unsafe == {"dense": [False, False], "packed": [True, True], "frozen": [True]}[form]
