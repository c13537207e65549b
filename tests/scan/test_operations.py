"""Each thing that a fused cell may do, against the loop. The state has 4 rows of 12 columns."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import lstm_ext
from tests.scan.cells import Cell, Sample, loop
from tests.scan.checks import assert_equals_the_loop, fused

# Expressions of the state h, the input x and the members of the cell s.
ELEMENTWISE = """
2 - h * x / 3 + torch.add(h, x, alpha=0.5) + torch.rsub(h, x, alpha=2)
1 / (h * h + 1) + h.square() + h**3 + h**4 + (h.abs() + 1) ** -0.5 + (h * h + 1) ** -2
(h.abs() + 0.1) ** 1.7 + 2**h + (h.abs() + 1) ** x
h.neg().exp() + h.expm1() + h.exp2() + h.sin() + h.cos() + h.atan() + h.erf()
(h * h + 1).log() + h.abs().log1p() + (h * h + 1).log2() + (h * h + 1).log10()
(h * h + 1).sqrt() + (h * h + 1).rsqrt() + (h * h + 1).reciprocal()
h.sinh() + h.cosh() + (h.tanh() / 2).atanh() + h.tanh().tan() + torch.logaddexp(h, x)
h.sign() + (3 * h).floor() + (3 * h).ceil() + (3 * h).round() + (3 * h).trunc() + h
h.asinh() + (h.tanh() / 2).asin() - (h.tanh() / 3).acos() + h.sigmoid().logit(0.3) + h.hypot(x)
h.frac() + h.round().detach().heaviside(x.detach()) + (h / (h > 0)).nan_to_num().detach().tanh()
h % 0.3 + h.fmod(0.3) + h.div(0.3, rounding_mode='floor')
torch.maximum(h, x) + torch.minimum(h, -x) + torch.max(h, h.round())
h.clamp(-0.3, 0.4) + h.clamp(min=0.1) + h.clamp(max=x) + h.clamp_min(-0.2) + h.clamp_max(0.2)
torch.lerp(h, x, 0.3) + torch.lerp(x, h, h.sigmoid()) + h.addcmul(h, x, value=2)
torch.where(h > x, h, 0.5) + torch.where(x <= 0, 1.0, h) + h.masked_fill(h < 0, 2)
h * ((h > 0) & (x < 0) | ~(h >= x) ^ (h != x)) + (h == h).double() + h.isnan() + h.bool()
(h / (h > 0)).nan_to_num(0.0, 1.0, -1.0).detach() + h
F.relu(h) + F.leaky_relu(h, 0.2) + F.relu6(8 * h) + F.hardtanh(3 * h) + F.threshold(h, 0.1, 3)
F.elu(h) + F.softsign(h) + F.tanhshrink(h)
F.gelu(h) + F.gelu(h, approximate='tanh') + F.silu(h) + F.mish(h) + F.hardswish(4 * h)
F.softplus(h) + F.softplus(900 * h) / 900 + F.softplus(h, 2, 1) + F.logsigmoid(h)
F.softshrink(h, 0.2) + F.hardshrink(h, 0.2) + F.prelu(h, s.v) + F.glu(torch.cat([h, x], 1))
h + (h.round() - h).detach() + h.data * h
h * s.v + s.scalar * h + s.mask * h + s.v.sigmoid().sum() + x[:, :1] * h + x[:1] + x.sum()
torch.ones_like(h) - h + h.new_zeros(4, 12) + torch.full_like(h, 2) + torch.tensor(0.5)
h.to(torch.float64).clone().contiguous().type_as(x)
"""
ALONG_A_ROW = """
h - h.mean(1, keepdim=True) + h.sum(-1)[:, None] * h.amax(1, True) - h.amin(1, True)
h * h.max(1, True)[0] + h.min(-1, keepdim=True).values + h.round().max(1, True)[0]
h / h.std(1, keepdim=True) + h.var(1, correction=0, keepdim=True)
h * torch.var_mean(h, 1, keepdim=True)[0] + torch.std_mean(h, 1, keepdim=True)[1]
F.normalize(h) + F.normalize(h, 1.0) + F.normalize(h, math.inf) + h.norm(dim=1, keepdim=True)
h.softmax(1) + h.log_softmax(-1) + h.logsumexp(1, True) + h.softmax(1).cumsum(1)
F.layer_norm(h, (12,)) + F.layer_norm(h, (12,), s.v, s.v, 0.1) + F.rms_norm(h, (12,), s.v)
F.layer_norm(h.view(4, 3, 4), (4,)).flatten(1) + F.group_norm(h, 3, s.v, s.v)
F.batch_norm(h, s.mask[0], s.mask[1] + 1, s.v, s.v)
h.view(4, 3, 4).sum(1).repeat(1, 3) + h.view(4, 6, 2).max(2)[0].repeat_interleave(2, 1)
(h.unsqueeze(-1) - s.w).sigmoid().mean(1) + h.view(4, 3, 4).softmax(1).view(4, 12)
h * (h > 0.5).any(1, keepdim=True) + (h > -1).all(1, keepdim=True)
h * F.cosine_similarity(h, x)[:, None] + h.t().sum(0)[:, None]
"""
MOVES = """
torch.cat([h[:, 5:], x[:, :2], h[:, :3]], 1) + h.roll(1, 1) + h.flip(1)
torch.stack([h[:, ::2], h[:, 1::2].neg()], 2).flatten(1)
torch.cat(h.split([2, 7, 3], 1)[::-1], 1) + torch.stack(h.unbind(1)[::-1], 1)
(h.t() * x.t()).t() + (h.view(2, 2, 12) + x.view(2, 2, 12)).view(4, 12)
h.view(4, 3, 4).transpose(1, 2).reshape(4, 12) + h.reshape(12, 4).tanh().view(4, 12)
h[:, s.order] + h.index_select(1, s.order // 2) + h.gather(1, s.order.expand(4, 12))
F.pad(h[:, 3:], (1, 2)) + F.pad(h[:, :10], (2, 0), value=0.5) + h[:, 3:4].expand(4, 12)
(torch.cat([x, h], 1) * torch.cat([s.v, s.v])).view(4, 2, 12).sum(1)
torch.stack([h, x]).tanh().mean(0) + (h.flip(0) * x).flip(0)
x + s.mask
"""
GEMMS = """
h @ s.w + (s.w @ h.t()).t() + F.linear(h, s.w, s.v) + torch.addmm(x, h, s.w, beta=0.5, alpha=2)
h * (h @ s.v)[:, None] + torch.einsum('bi,ij->bj', h, s.w)
((h @ s.w).tanh() @ s.w).tanh() @ s.w + (x @ s.w).tanh() @ s.w + (x * s.mask) @ s.w
torch.cat([x[:, 2:7], h[:, :4], s.mask[:, :3]], 1) @ s.w
torch.cat([x[:, :3], h[:, :6], x[:, 9:].exp()], 1) @ s.w
torch.bmm(h.view(4, 3, 4).transpose(0, 1), s.blocks).transpose(0, 1).reshape(4, 12)
(h.view(4, 3, 1, 4) @ s.blocks[None]).view(4, 12) + h @ torch.block_diag(*s.blocks)
(h.view(4, 3, 4) @ s.blocks[0]).flatten(1)
(h @ s.w).softmax(1) @ s.w.t() + h.detach() @ s.w + h @ s.w.detach()
"""
ON_THE_INPUT = """
h + x.flip(0) + x.t().cumsum(1).t() + (x @ x.t() @ x) / 12 + x.sort(1).values
h + F.conv1d(x[:, None], s.blocks[:1, :1, :3], padding=1)[:, 0] + torch.fft.fft(x).real
h + F.embedding(x.argmax(1), s.w) + s.w[x.argmin(1)] + F.one_hot(x.argmax(1), 12)
h + F.batch_norm(x, None, None, s.v, training=True) + torch.linalg.solve(s.w + 3, x.t()).t()
h + F.scaled_dot_product_attention(x[None], x[None], x[None])[0]
h * torch.linalg.matrix_exp(s.w).diagonal() * float(s.mask.max()) / 3
"""
RANDOM = """
F.dropout(h, 0.3) + F.dropout(x, 0.2) @ s.w + h * F.dropout(s.v, 0.5)
h + torch.randn_like(h) * s.v + torch.rand(4, 1) + torch.empty(12).uniform_(-1, 1)
h * torch.bernoulli(torch.full_like(h, 0.6)) + h.new_empty(4, 12).normal_()
h + torch.randint(3, (12,))
F.alpha_dropout(h, 0.3, True) + F.dropout1d(h[:, :, None], 0.3)[..., 0] + F.gumbel_softmax(h)
torch.native_dropout(h, 0.25, True)[0] + F.dropout(h.t(), 0.5).t() + torch.rand_like(x.t()).t()
"""
EXPRESSIONS = (ELEMENTWISE + ALONG_A_ROW + MOVES + GEMMS + ON_THE_INPUT + RANDOM).split("\n")


def sample_of(step):
    torch.manual_seed(0)
    members = {"v": (12,), "w": (12, 12), "blocks": (3, 4, 4), "mask": torch.rand(4, 12)}
    members |= {"scalar": nn.Parameter(torch.tensor(0.3)), "order": torch.randperm(12)}
    return Sample(Cell(step, **members), torch.randn(4, 4, 12), torch.randn(4, 12))


@pytest.mark.parametrize("expression", list(filter(None, EXPRESSIONS)))
def test_expression(expression):
    step = eval(f"lambda s, x, h: torch.tanh(({expression}) / 3)")
    assert_equals_the_loop(sample_of(step), 1e-10)


@pytest.mark.parametrize("function", [F.selu, F.hardsigmoid, lambda h: F.celu(h, 0.7)])
def test_activations_whose_gradient_has_a_float32_constant_in_torch(function):
    assert_equals_the_loop(sample_of(lambda s, x, h: function(3 * h + x)), 1e-6)


def views_written_in_place(s, x, h):
    gates = x @ s.w
    gates += h @ s.w
    first, second = gates[:, :5], gates[:, 5:]
    first.neg_()
    gates[:, 3:8] *= 2
    return torch.cat([second, first], 1) + gates.relu_()


def a_buffer_filled_in_parts(s, x, h):
    new = torch.empty_like(h)
    new[:, :4] = h[:, 8:].tanh()
    new[:, 4:] = x[:, 4:] + h[:, :8]
    new[:, 0] = 1
    total = torch.zeros(4, 12, dtype=h.dtype)
    total += new
    total[:, 5].zero_()
    return total


def the_input_written_in_place(s, x, h):
    drive = x.cumsum(0)
    drive[1:3].exp_()
    return h * drive.cumsum(0).tanh_()


def part_without_gradients(s, x, h):
    with torch.no_grad():
        scale = (h * x).abs().amax(1, keepdim=True) * s.scalar + x.exp()
        scale.clamp_(min=0.1)
    new = h / scale + x
    with torch.no_grad():
        new.clamp_(-1, 1)
    return new


class StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.sign()

    @staticmethod
    def backward(ctx, gradient):
        return gradient


def a_function_on_parameters(s, x, h):
    return torch.tanh(h @ StraightThrough.apply(s.w) / 4 + x)


@pytest.mark.parametrize(
    "step",
    [
        views_written_in_place,
        a_buffer_filled_in_parts,
        the_input_written_in_place,
        part_without_gradients,
        a_function_on_parameters,
    ],
)
def test_function(step):
    assert_equals_the_loop(sample_of(step))


@pytest.mark.parametrize("name", ["relu", "abs", "hardtanh", "clamp", "maximum", "amax", "norm"])
def test_the_gradient_at_a_kink(name):
    functions = {
        "hardtanh": F.hardtanh,
        "clamp": lambda h: h.clamp(0, 1),
        "maximum": lambda h: torch.maximum(h, -h),
        "amax": lambda h: h.amax(1, keepdim=True).expand(4, 12),
        "norm": lambda h: (h * 0).norm(dim=1, keepdim=True) + h,
    }
    function = functions.get(name) or getattr(torch, name)
    sample = sample_of(lambda s, x, h: function(h))
    assert_equals_the_loop(sample._replace(state=sample.state.round()))


def test_states_that_swap_and_have_other_shapes():
    def step(s, x, state):
        matrix, (count, a, b) = state
        matrix = 0.5 * matrix + x[:, :3, None] * a[:, None, :4] * count[:, None, None].cos()
        return matrix, (count + 1, b, a + matrix.flatten(1))

    cell, x, h = sample_of(step)
    assert_equals_the_loop(Sample(cell, x, (torch.randn(4, 3, 4), (torch.zeros(4), h, h * 2))))


def test_inputs_of_several_kinds():
    def step(s, inputs, h):
        tokens, is_kept, elapsed, time = inputs
        new = torch.tanh(F.embedding(tokens, s.w) + h @ s.w * elapsed[:, None] + time)
        return torch.where(is_kept, h, new)

    inputs = torch.randint(12, (5, 4)), torch.rand(5, 4, 1) < 0.3, torch.rand(5, 4), torch.rand(5)
    assert_equals_the_loop(sample_of(step)._replace(input=inputs))


@pytest.mark.parametrize(
    "name", ["exp", "expm1", "log", "log1p", "erf", "sin", "cos", "sqrt", "round", "floor"]
)
def test_float32_functions_over_their_whole_range(name, instruction_set):
    sizes = torch.cat([torch.logspace(-37, 38, 3000), torch.linspace(0, 100, 5000)])
    values = torch.cat([sizes, -sizes, torch.tensor([math.inf, -math.inf, math.nan, -1, 1e-40])])
    values = values[:-1] if name != "log" else values  # subnormal results are flushed
    with fused():
        output, _ = lstm_ext.scan(lambda x, h: getattr(h, name)(), torch.zeros(2), values)
    expected = getattr(values.double(), name)().float()
    atol = 2e-7 if name in ("sin", "cos") else 2e-38
    torch.testing.assert_close(output[0], expected, rtol=4e-7, atol=atol, equal_nan=True)


@pytest.mark.parametrize("kind", ["lstm", "gru"])
def test_the_operators_that_torchs_cells_call_on_a_gpu(kind):
    """They have no CPU kernel, so the step that is recorded gets one that only has their shapes."""
    cell = (nn.LSTMCell if kind == "lstm" else nn.GRUCell)(5, 6)
    operator, count = f"_thnn_fused_{kind}_cell", 1 + (kind == "lstm")

    def as_on_a_gpu(x, state):
        gates = x @ cell.weight_ih.t(), state[0] @ cell.weight_hh.t()
        fused_cell = getattr(torch.ops.aten, operator)
        return fused_cell(*gates, state[-1], cell.bias_ih, cell.bias_hh)[:count]

    x, state = torch.randn(4, 3, 5), tuple(torch.randn(3, 6) for _ in range(count))
    with torch.library._scoped_library("aten", "IMPL") as library, torch.no_grad(), fused():
        library.impl(operator, lambda *args: tuple(args[2] + k for k in range(count + 1)), "CPU")
        output, _ = lstm_ext.scan(as_on_a_gpu, x, state)
    torch.testing.assert_close(output, loop(cell, x, state if count == 2 else state[0])[0])
