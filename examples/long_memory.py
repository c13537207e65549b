"""The adding problem: remember two marked numbers across a long lag, then give their sum."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from torch import Tensor, nn
from training import DEVICE, Parser, integer_in, plot_losses, save_plot, train

from lstm_ext import FusedLSTM, FusedRNN, scan

HIDDEN = 32
MARKED_SPAN = 20  # both marks fall in these first steps, and the lag follows
TOLERANCE = 0.04  # an answer this close counts as right


def adding_batch(size: int, lag: int) -> tuple[Tensor, Tensor]:
    """Sequences of (number, mark) pairs, of shape (T, B, 2), and the marked numbers' sums."""
    numbers = torch.rand(MARKED_SPAN + lag, size)
    marked_steps = torch.rand(MARKED_SPAN, size).topk(2, dim=0).indices
    marks = torch.zeros_like(numbers).scatter(0, marked_steps, 1)
    return torch.stack([numbers, marks], -1).to(DEVICE), (numbers * marks).sum(0).to(DEVICE)


class Adder(nn.Module):
    """Reads the answer off a recurrent layer's last output."""

    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.layer = layer
        self.answer = nn.Linear(HIDDEN, 1)

    def forward(self, sequences: Tensor) -> Tensor:
        outputs, _ = self.layer(sequences)
        return self.answer(outputs[-1]).squeeze(-1)


class Jordan(nn.Module):
    """The hidden layer sees the past only through a decaying sum of the network's outputs."""

    def __init__(self) -> None:
        super().__init__()
        self.from_input = nn.Linear(2, HIDDEN)
        self.from_context = nn.Linear(1, HIDDEN, bias=False)
        self.answer = nn.Linear(HIDDEN, 1)

    def step(self, x: Tensor, state: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        _, context = state
        output = self.answer(torch.tanh(self.from_input(x) + self.from_context(context)))
        return output, 0.5 * context + output

    def forward(self, sequences: Tensor) -> Tensor:
        zeros = sequences.new_zeros(sequences.shape[1], 1)
        _, (output, _) = scan(self.step, sequences, (zeros, zeros))
        return output.squeeze(-1)


def lstm_adder(lstm_class: type[nn.LSTM], gate_bias: int, **variant: bool) -> Adder:
    lstm = lstm_class(2, HIDDEN, **variant)
    # A cell that starts by keeping its contents and admitting little carries gradients far.
    input_bias, forget_bias, _, _ = lstm.get_parameter("bias_ih_l0").detach().chunk(4)
    input_bias -= gate_bias
    forget_bias += gate_bias
    return Adder(lstm)


def losses(model: nn.Module, lag: int) -> Iterator[Tensor]:
    while True:
        sequences, sums = adding_batch(32, lag)
        yield F.mse_loss(model(sequences), sums)


def gradient_by_distance(model: nn.Module, sequences: Tensor) -> Tensor:
    """The mean norm of d answer / d input, from the last step back to the first."""
    sequences = sequences.clone().requires_grad_()
    # cuDNN refuses to run backward in evaluation mode.
    (gradient,) = torch.autograd.grad(model.train()(sequences).sum(), sequences)
    return gradient.double().norm(dim=-1).mean(1).flip(0).cpu()


def main() -> None:
    parser = Parser(__doc__, steps=4000)
    parser.add_argument(
        "--lag", type=integer_in(0, 1000), default=100, help="least steps from a mark to the answer"
    )
    parser.add_argument(
        "--gate-bias", type=integer_in(0, 20), default=4, help="0 keeps torch's initialisation"
    )
    options = parser.parse()
    fused = partial(lstm_adder, FusedLSTM, options.gate_bias)
    builders: dict[str, Callable[[], nn.Module]] = {
        "Elman RNN": lambda: Adder(FusedRNN(2, HIDDEN)),
        "Jordan RNN": Jordan,
        "1997 LSTM": partial(fused, forget_gate=False),
        "forget-gate LSTM": fused,
        "peephole LSTM": partial(fused, peephole=True),
    }
    if options.stock:  # nn.LSTM can express only this one
        builders = {"forget-gate LSTM": partial(lstm_adder, nn.LSTM, options.gate_bias)}

    torch.manual_seed(options.seed + 1)
    sequences, sums = adding_batch(1000, options.lag)
    print(f"always answering 1: held-out MSE {(sums - 1).square().mean():.5f}")
    figure = Figure((13, 4), layout="constrained")
    loss_axes, before, after = figure.subplots(1, 3)
    curves = {}
    for name, build in builders.items():
        torch.manual_seed(options.seed)
        model = build().to(DEVICE)
        before.plot(gradient_by_distance(model, sequences))
        curves[name] = train(name, model, losses(model, options.lag), options.steps, 0.01)
        with torch.no_grad():
            errors = (model(sequences) - sums).abs()
        right = (errors < TOLERANCE).float().mean()
        print(f"{name}: held-out MSE {errors.square().mean():.5f}, {right:.1%} within {TOLERANCE}")
        after.plot(gradient_by_distance(model, sequences))

    plot_losses(loss_axes, curves, "mean squared error")
    loss_axes.set_title(f"Adding problem, lag {options.lag}")
    for axes, title in ((before, "Before training"), (after, "After training")):
        axes.set(title=title, yscale="log", ylim=(1e-12, 10))
        axes.set(xlabel="steps before the answer", ylabel="norm of d answer / d input")
    save_plot(figure, options, "long_memory")


if __name__ == "__main__":
    main()
