"""One description of a test call, which runs on the kernels and on the reference alike."""

import random
from dataclasses import dataclass, fields, replace

import torch
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

from lstm_ext import FusedGRU, FusedLSTM, reference
from lstm_ext.check.accuracy import MODES
from lstm_ext.core.config import group_weights
from tests.helpers import tensors_in

VARIANTS = ["lstm", "lstm", "lstm", "gru", "gru", "layer_norm", "every_step"]


@dataclass(frozen=True)
class Case:
    mode: str = "float32"
    steps: int = 6
    batch: int = 5
    input: int = 7
    hidden: int = 20
    layers: int = 1
    proj: int = 0
    bidirectional: bool = False
    bias: bool = True
    batch_first: bool = False
    state: bool = True
    packed: bool = False
    lengths: bool = False
    resets: bool = False
    reverse: bool = False
    peephole: bool = False
    forget_gate: bool = True
    recurrent_dropout: float = 0.0
    save_memory: bool = False
    gru: bool = False
    layer_norm: bool = False
    every_step: bool = False  # through `states`: y is every h, and c_n every c
    forget_bias: float = 0.0
    input_scale: float = 1.0
    state_scale: float = 1.0
    weight_scale: float = 1.0
    gradient_scale: float = 1.0

    def __str__(self):
        changed = (f.name for f in fields(self) if getattr(self, f.name) != f.default)
        return ",".join(f"{name}={getattr(self, name)}" for name in changed) or "default"

    def module(self):
        sizes = self.input, self.hidden, self.layers, self.bias, self.batch_first
        names = ["bidirectional", "reverse", "recurrent_dropout", "save_memory"]
        names += [] if self.gru else ["peephole", "forget_gate", "layer_norm"]
        options = {name: getattr(self, name) for name in names}
        if self.gru:
            return FusedGRU(*sizes, **options)
        return FusedLSTM(*sizes, proj_size=self.proj, **options)


def random_case(seed, largest_hidden=70, largest_batch=40):
    r = random.Random(seed)
    hidden = r.randint(1, r.choice([8, largest_hidden, largest_hidden]))
    direction, rows = (
        r.choice(["forward", "reverse", "both"]),
        r.choice(["dense", "packed", "lengths"]),
    )
    case = Case(
        mode=r.choice(list(MODES)),
        steps=r.choice([1, 2, 3, r.randint(4, 11), r.randint(4, 11)]),
        batch=r.randint(1, r.choice([3, 12, largest_batch])),
        input=r.randint(1, 70),
        hidden=hidden,
        layers=r.choice([1, 1, 2, 3]),
        proj=r.randrange(hidden) if r.random() < 0.3 else 0,
        bidirectional=direction == "both",
        reverse=direction == "reverse",
        packed=rows == "packed",
        lengths=rows == "lengths",
        bias=r.random() < 0.8,
        batch_first=r.random() < 0.4,
        state=r.random() < 0.6,
        resets=r.random() < 0.3,
        peephole=r.random() < 0.3,
        forget_gate=r.random() < 0.8,
        recurrent_dropout=r.choice([0.0, 0.0, 0.3]),
        save_memory=r.random() < 0.3,
    )
    variant = r.choice(VARIANTS)
    if variant == "gru":
        return replace(case, gru=True, proj=0, peephole=False, forget_gate=True)
    if variant == "layer_norm":  # a norm of one or two values is a step function
        return replace(case, layer_norm=True, hidden=case.hidden + 3, every_step=r.random() < 0.2)
    return replace(case, every_step=variant == "every_step")


class Sample:
    """Random tensors for a case. They are time-major, and exact in the case's dtype."""

    def __init__(self, case, seed, state_dict=None):
        torch.manual_seed(seed)
        self.case, self.seed, dtype = case, seed, MODES[case.mode]
        self.module = case.module()
        with torch.no_grad():
            for name, weight in self.module.named_parameters():
                if name.startswith("weight_ph"):
                    weight.uniform_(-0.5, 0.5)
                if "_ln_" in name:
                    weight += torch.empty_like(weight).uniform_(-0.5, 0.5)
                else:
                    weight *= case.weight_scale
                if name.startswith("bias_ih"):
                    weight.split(case.hidden)[1].add_(case.forget_bias)
        if state_dict:
            self.module.load_state_dict(state_dict)
        self.module.to(dtype)

        def draw(scale, *shape):
            return (scale * torch.randn(shape)).to(dtype)

        steps, batch, directions = case.steps, case.batch, 1 + case.bidirectional
        output = case.proj or case.hidden
        states = [(case.layers * directions, batch, width) for width in (output, case.hidden)]
        states = states[: 1 if case.gru else 2]
        self.inputs = {"x": draw(case.input_scale, steps, batch, case.input)}
        if case.state:
            self.inputs |= {
                n: draw(case.state_scale, *s) for n, s in zip(("h0", "c0"), states, strict=False)
            }
        results = [(steps, batch, directions * output), *states]
        if case.every_step:  # layers and directions side by side
            results = [(steps, batch, count * width) for count, _, width in states]
        self.incoming = [draw(case.gradient_scale, *shape) for shape in results]
        self.mask_shape = states[0]
        self.resets = torch.rand(steps, batch) < 0.25 if case.resets else None
        self.lengths = None
        if case.packed or case.lengths:
            self.lengths = torch.randint(int(case.packed), steps + 1, (batch,))
            self.lengths[batch // 2] = steps
            padding = torch.arange(steps)[:, None] >= self.lengths
            for tensor in self.inputs["x"], *self.incoming[: 2 if case.every_step else 1]:
                tensor[padding] = torch.nan

    def fused(self, device):
        case, module = self.case, self.module.to(device)
        inputs = {name: t.to(device, copy=True).requires_grad_() for name, t in self.inputs.items()}
        x, resets = inputs["x"], self.resets
        if case.packed:
            x = pack_padded_sequence(x, self.lengths, enforce_sorted=False)
        elif case.batch_first:
            x, resets = x.transpose(0, 1).contiguous(), None if resets is None else resets.t()
        torch.manual_seed(self.seed)
        arguments = x, self._state(inputs), self.lengths if case.lengths else None, resets
        leaves = inputs | dict(module.named_parameters())
        if case.every_step:
            states = tensors_in(module.states(*arguments))
            return self._results([t.permute(1, 2, 0, 3).flatten(2) for t in states], leaves)
        y, state = module(*arguments)
        if isinstance(y, PackedSequence):
            y = pad_packed_sequence(y)[0]
        elif case.batch_first:  # its gradient then comes with the batch first, too
            y = y.flatten(1).view(y.shape).transpose(0, 1)
        return self._results((y, *tensors_in(state)), leaves)

    def reference(self, device, dtype=torch.float64, linear=torch.nn.functional.linear):
        """On the CPU. `device` is where the recurrent dropout mask was drawn."""
        case = self.case
        parameters = dict(self.module.named_parameters())
        leaves = {
            n: t.detach().to("cpu", dtype, copy=True).requires_grad_()
            for n, t in (self.inputs | parameters).items()
        }
        masks = None
        if case.recurrent_dropout:
            torch.manual_seed(self.seed)
            keep = torch.rand(self.mask_shape, device=device).cpu() >= case.recurrent_dropout
            masks = keep.to(dtype) / (1 - case.recurrent_dropout or 1)
        names, directions = self.module._flat_weights_names, []
        lstm_options = {"forget_gate": case.forget_gate, "observe": directions.append}
        y, state = (reference.gru if case.gru else reference.lstm)(
            leaves["x"],
            group_weights(self.module.fused_config(), [leaves[name] for name in names]),
            self._state(leaves),
            self.lengths,
            self.resets,
            bidirectional=case.bidirectional,
            reverse=case.reverse,
            masks=masks,
            linear=linear,
            **({} if case.gru else lstm_options),
        )
        if case.every_step:
            h = torch.cat([torch.stack([step.h for step in steps]) for steps in directions], -1)
            c = torch.cat([torch.stack([step.c for step in steps]) for steps in directions], -1)
            return self._results((h, c), leaves)
        return self._results((y, *tensors_in(state)), leaves)

    def _state(self, tensors):
        if not self.case.state:
            return None
        return tensors["h0"] if self.case.gru else (tensors["h0"], tensors["c0"])

    def _results(self, outputs, leaves):
        incoming = [dy.to(y) for y, dy in zip(outputs, self.incoming, strict=True)]
        gradients = torch.autograd.grad(outputs, list(leaves.values()), incoming)
        results = ("y", "c_n") if self.case.every_step else ("y", "h_n", "c_n")[: len(outputs)]
        names = *results, *(f"d{name}" for name in leaves)
        return {n: t.detach().cpu() for n, t in zip(names, (*outputs, *gradients), strict=True)}
