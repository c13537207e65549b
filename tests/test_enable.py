"""enable() and disable(): torch's own layers on the kernels."""

import copy
import warnings
from concurrent.futures import ThreadPoolExecutor
from itertools import product

import pytest
import torch
from torch import nn
from torch.ao.quantization import quantize_dynamic
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import lstm_ext
from lstm_ext.backends import cpu
from tests.helpers import loss_of, randn, tensors_in, values_and_gradients
from tests.tools import Holding, counting_passes, to_onnx, torchscript

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")

LAYERS = {
    "lstm": lambda: nn.LSTM(3, 4),
    "stack": lambda: nn.LSTM(3, 4, 2, batch_first=True, bidirectional=True),
    "projected": lambda: nn.LSTM(3, 4, 2, bias=False, proj_size=2),
    "gru": lambda: nn.GRU(3, 4),
    "gru stack": lambda: nn.GRU(3, 4, 2, bias=False, batch_first=True, bidirectional=True),
    "rnn": lambda: nn.RNN(3, 4),
    "relu stack": lambda: nn.RNN(3, 4, 2, "relu", batch_first=True, bidirectional=True),
}
CELLS = {
    "lstm cell": lambda: nn.LSTMCell(3, 4),
    "no bias": lambda: nn.LSTMCell(3, 4, bias=False),
    "gru cell": lambda: nn.GRUCell(3, 4),
    "relu cell": lambda: nn.RNNCell(3, 4, nonlinearity="relu"),
}
EVERY_FORM = [
    *((name, form) for name in LAYERS for form in ("dense", "unbatched", "packed")),
    *((name, form) for name in CELLS for form in ("dense", "unbatched")),
]


@pytest.fixture(autouse=True)
def left_disabled():
    yield
    lstm_ext.disable()


def example(name, form, **make):
    layer = (LAYERS | CELLS)[name]().to(**make)
    x = randn(*[5] * (name in LAYERS), *[5] * (form != "unbatched"), 3, **make)
    if form == "packed":
        x = pack_padded_sequence(x, [2, 5, 1, 5, 3], enforce_sorted=False)
    return layer, x


def assert_as_stock(run, on_kernels=True, **tolerance):
    """Returns our results and stock's."""
    with counting_passes() as passes:
        theirs = run()
        assert not passes
        with lstm_ext.enable():
            ours = run()
    assert bool(passes) == on_kernels
    torch.testing.assert_close(ours, theirs, **tolerance)
    return ours, theirs


@pytest.mark.parametrize(("name", "form"), EVERY_FORM)
def test_values_gradients_and_strides_are_stocks(name, form, real_device):
    layer, x = example(name, form, device=real_device, dtype=torch.float64)
    state = layer(x) if name in CELLS else layer(x)[1]
    for hx in None, state:
        ours, theirs = assert_as_stock(lambda hx=hx: values_and_gradients(layer, x, hx))
        assert [t.stride() for t in ours[0]] == [t.stride() for t in theirs[0]]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("name", ["stack", "gru", "lstm cell", "gru cell"])
def test_without_gradients(name, mode):
    layer, x = example(name, "dense", dtype=torch.float32)
    with mode():
        assert_as_stock(lambda: layer(x))


@pytest.mark.parametrize("training", [False, True])
def test_dropout_follows_the_mode(training):
    layer, x = nn.LSTM(3, 4, 3, dropout=0.5).double().train(training), randn(5, 2, 3)
    assert_as_stock(lambda: values_and_gradients(layer, x))


@pytest.mark.parametrize("narrow", [False, True])
@pytest.mark.parametrize(("name", "form"), [f for f in EVERY_FORM if f[1] != "unbatched"])
def test_autocast_gives_stocks_dtypes(name, form, narrow):
    layer, x = example(name, form, dtype=torch.float32)
    x = x.to(torch.bfloat16) if narrow else x
    if name in ("lstm", "stack") and form == "dense":
        # Here stock is oneDNN's, all in bfloat16, which raises on a processor without AVX-512.
        expected = [tensor.bfloat16() for tensor in tensors_in(layer(x.float()))]
        with torch.autocast("cpu", torch.bfloat16), lstm_ext.enable(), counting_passes() as passes:
            torch.testing.assert_close(tensors_in(layer(x)), expected, atol=0.03, rtol=0)
        assert passes
    else:
        with torch.autocast("cpu", torch.bfloat16):
            assert_as_stock(lambda: tensors_in(layer(x)), atol=0.03, rtol=0)


def test_it_nests_and_disable_undoes_it():
    layer, x = example("lstm", "dense", dtype=torch.float32)

    def on_kernels():
        with counting_passes() as passes:
            layer(x)
        return bool(passes)

    with warnings.catch_warnings():
        warnings.simplefilter("error")
        with lstm_ext.enable():
            with lstm_ext.enable():
                assert on_kernels()
            with lstm_ext.disable():
                assert not on_kernels()
            assert on_kernels()
        assert not on_kernels()
        with pytest.raises(KeyError), lstm_ext.enable():
            raise KeyError
        assert not on_kernels()
        lstm_ext.enable()
        lstm_ext.enable()
        assert ThreadPoolExecutor(1).submit(on_kernels).result()
        lstm_ext.disable()
        assert not on_kernels()
    assert type(layer) is nn.LSTM


def test_switching_while_other_threads_call():
    layer, x = example("gru cell", "dense", dtype=torch.float64)
    expected = layer(x)
    with lstm_ext.enable(), ThreadPoolExecutor(3) as pool:
        calls = [pool.submit(layer, x) for _ in range(3000)]
        while not calls[-1].done():
            with lstm_ext.disable():
                layer(x)
    results = torch.stack([call.result() for call in calls])
    torch.testing.assert_close(results, expected.expand_as(results))


def test_direct_calls():
    lstm, x = example("lstm", "dense", dtype=torch.float64)
    state, weights = [randn(1, 5, 4), randn(1, 5, 4)], lstm.all_weights[0]
    assert_as_stock(lambda: torch.lstm(x, state, weights, True, 1, 0.0, False, False, False))
    assert_as_stock(lambda: torch.lstm_cell(x[0], [s[0] for s in state], *weights[:2]))
    one_bias = (x[0], [s[0] for s in state], *weights[:2], None, weights[3])
    assert_as_stock(lambda: torch.lstm_cell(*one_bias), on_kernels=False)


# A trace takes a cell apart.
@pytest.mark.parametrize(
    ("name", "how"),
    [
        *product(["stack", "gru"], ["script", "trace"]),
        ("lstm cell", "script"),
        ("gru cell", "script"),
    ],
)
def test_torchscript_made_before_and_after(name, how):
    layer, x = example(name, "dense", dtype=torch.float64)
    jit, layer = torchscript(), Holding(layer)
    convert = jit.script if how == "script" else lambda module: jit.trace(module, x)
    before = convert(layer)
    with lstm_ext.enable():
        after = convert(layer)
    for model in before, after:
        assert_as_stock(lambda model=model: [values_and_gradients(model, x) for _ in range(3)])


@pytest.mark.filterwarnings("error::torch.jit.TracerWarning")
@pytest.mark.parametrize("name", CELLS)
def test_tracing_a_cell_does_not_warn(name):
    cell, x = example(name, "dense", dtype=torch.float64)
    with lstm_ext.enable():
        torch.testing.assert_close(torchscript().trace(cell, x)(x), cell(x))


def bad_calls():
    lstm, gru, x = nn.LSTM(3, 4), nn.GRU(3, 4), torch.randn(5, 2, 3)
    cell, h, weights = nn.LSTMCell(3, 4), torch.zeros(1, 2, 4), lstm.all_weights[0]
    flags = True, 1, 0.0, False, False, False
    return {
        "width": lambda: cell(torch.randn(2, 9)),
        "batch": lambda: cell(x[0], (torch.zeros(3, 4),) * 2),
        "cell dtype": lambda: cell(x[0].double()),
        "state dtype": lambda: gru(x, h.double()),
        "no steps": lambda: gru(x[:0]),
        "one state": lambda: torch.lstm(x, [h], weights, *flags),
        "three states": lambda: torch.lstm_cell(x[0], [h[0]] * 3, *weights),
        "few weights": lambda: torch.gru(x, h, gru.all_weights[0][:3], *flags),
        "no weights": lambda: torch.gru(x, h, [], *flags),
        "unbatched": lambda: torch.gru_cell(x[0, 0], h[0, 0], *gru.all_weights[0]),
        "flat weight": lambda: torch.gru_cell(x[0], h[0], *gru.all_weights[0][::-1]),
        "integers": lambda: torch.lstm_cell(x[0].long(), [h[0]] * 2, *weights),
        "rate": lambda: torch.gru(
            x, h.repeat(2, 1, 1), nn.GRU(3, 4, 2)._flat_weights, True, 2, 1.5, True, False, False
        ),
    }


@pytest.mark.parametrize("name", bad_calls())
def test_errors_are_stocks(name):
    with pytest.raises((RuntimeError, IndexError, ValueError)) as theirs:
        bad_calls()[name]()
    with lstm_ext.enable(), pytest.raises(theirs.type) as ours:
        bad_calls()[name]()
    assert str(ours.value) == str(theirs.value)


def test_a_failure_of_the_kernels_is_not_hidden(monkeypatch):
    def fail(*_):
        raise RuntimeError("the kernels failed")

    monkeypatch.setattr(lstm_ext.backends.passes.Passes, "forward", fail)
    with lstm_ext.enable(), pytest.raises(RuntimeError, match="the kernels failed"):
        nn.LSTM(3, 4)(torch.randn(5, 2, 3))


@pytest.mark.parametrize("name", ["stack", "gru", "lstm cell"])
def test_what_the_kernels_do_not_serve_runs_stock(name):
    layer, x = example(name, "dense", dtype=torch.float64)

    def counted_flops():
        with FlopCounterMode(display=False) as counter:
            layer(x)
        return counter.get_total_flops()

    on_meta, in_complex = copy.deepcopy(layer).to("meta"), copy.deepcopy(layer).to(torch.cdouble)
    for run in (
        counted_flops,
        lambda: torch.func.grad(lambda x: loss_of(layer(x)))(x),
        lambda: torch.func.jvp(layer, (x,), (x.detach(),)),
        lambda: [tuple(t.shape) for t in tensors_in(on_meta(x.to("meta")))],
        lambda: in_complex(x.to(torch.cdouble)),
        lambda: len(make_fx(layer)(x, None).graph.nodes),
    ):
        assert_as_stock(run, on_kernels=False)


def test_second_derivatives_and_checkpoints():
    layer, x = example("stack", "dense", dtype=torch.float64)

    def penalty():
        (dx,) = torch.autograd.grad(loss_of(layer(x)), x, create_graph=True)
        return torch.autograd.grad(dx.square().sum(), list(layer.parameters()))

    def recomputed(x):
        return checkpoint(lambda x: layer(x)[0].relu_(), x, use_reentrant=False)

    assert_as_stock(penalty)
    assert_as_stock(lambda: values_and_gradients(layer, x, call=recomputed))


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, lstm_ext.FusedLSTM])
@pytest.mark.sampled(1)
def test_exports_are_unchanged(kind):
    layer, x = kind(3, 4).eval(), torch.randn(5, 2, 3)

    def graphs():
        program = torch.export.export(layer, (x,))
        return [str(program.graph), str(program.run_decompositions().graph)]

    expected = graphs()
    with lstm_ext.enable():
        assert graphs() == expected


@pytest.mark.parametrize("dynamo", [False, True])
def test_onnx_export(dynamo):
    with lstm_ext.enable():
        proto = to_onnx(nn.LSTM(3, 4).eval(), torch.randn(5, 2, 3), dynamo=dynamo, axes=({},))
    assert [node.op_type for node in proto.graph.node].count("LSTM") == 1


def test_a_compiled_model_runs_its_layer_on_the_kernels_and_compiles_none_of_our_code():
    layer, x = example("stack", "dense", dtype=torch.float64)
    graphs = []
    model = torch.compile(Holding(layer), backend=lambda graph, _: graphs.append(graph) or graph)
    assert_as_stock(lambda: values_and_gradients(layer, x, call=model))
    assert not graphs


def test_tools_that_match_the_exact_class():
    model, x = nn.Sequential(nn.LSTM(3, 4)).eval(), torch.randn(5, 2, 3)
    assert_as_stock(lambda: quantize_dynamic(model, {nn.LSTM})(x), on_kernels=False)


@pytest.mark.parametrize("order", [(0, 1, 2), (1, 0, 2), (2, 0, 1), (2, 1, 0)])
def test_blocks_may_end_in_any_order(order):
    layer, x = example("gru cell", "dense", dtype=torch.float32)
    blocks = [lstm_ext.enable() for _ in order]  # as three threads would open them
    for index in order:
        with counting_passes() as passes:
            layer(x)
        assert passes
        blocks[index].__exit__(None, None, None)
    with counting_passes() as passes:
        layer(x)
    assert not passes


@pytest.mark.parametrize("way", ["fused", "enabled", "frozen", "lengths"])
def test_with_amx_torch_keeps_the_large_calls_that_it_may_round(way, monkeypatch):
    monkeypatch.setattr(cpu, "has_amx", True)
    layer, x = nn.LSTM(1024, 1024), torch.randn(1, 64, 1024)
    layer = {"enabled": lambda m: m, "frozen": lstm_ext.freeze}.get(way, lstm_ext.fuse)(layer)
    rows = {"lengths": [1] * 64} if way == "lengths" else {}
    for precision in "ieee", "bf16", "ieee":
        monkeypatch.setattr(cpu, "settings", lambda precision=precision: (True, precision, "ieee"))
        with lstm_ext.enable(), counting_passes() as passes, torch.no_grad():
            layer(x, **rows)
        assert bool(passes) == (precision == "ieee" or way in ("frozen", "lengths"))
