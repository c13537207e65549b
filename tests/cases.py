"""One description of a test call, which runs on the kernels and on the reference alike."""

import random
from dataclasses import dataclass, fields

import torch
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

from lstm_ext import FusedLSTM, reference
from lstm_ext.core.config import group_weights

MODES = {
    "tf32": torch.float32,  # the default on a GPU
    "float32": torch.float32,
    "float16": torch.float16,
    "bfloat16": torch.bfloat16,
    "float64": torch.float64,
}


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
    forget_bias: float = 0.0
    input_scale: float = 1.0
    state_scale: float = 1.0
    weight_scale: float = 1.0
    gradient_scale: float = 1.0

    def __str__(self):
        changed = (f.name for f in fields(self) if getattr(self, f.name) != f.default)
        return ",".join(f"{name}={getattr(self, name)}" for name in changed) or "default"

    def module(self):
        return FusedLSTM(
            self.input,
            self.hidden,
            self.layers,
            self.bias,
            self.batch_first,
            bidirectional=self.bidirectional,
            proj_size=self.proj,
            reverse=self.reverse,
            peephole=self.peephole,
            forget_gate=self.forget_gate,
            recurrent_dropout=self.recurrent_dropout,
            save_memory=self.save_memory,
        )


def random_case(seed, largest_hidden=70, largest_batch=40):
    r = random.Random(seed)
    hidden = r.randint(1, r.choice([8, largest_hidden, largest_hidden]))
    direction, rows = (
        r.choice(["forward", "reverse", "both"]),
        r.choice(["dense", "packed", "lengths"]),
    )
    return Case(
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
                weight *= case.weight_scale
                if name.startswith("bias_ih"):
                    weight.chunk(4)[1].add_(case.forget_bias)
        if state_dict:
            self.module.load_state_dict(state_dict)
        self.module.to(dtype)

        def draw(scale, *shape):
            return (scale * torch.randn(shape)).to(dtype)

        steps, batch, sides = case.steps, case.batch, 1 + case.bidirectional
        output = case.proj or case.hidden
        states = [(case.layers * sides, batch, width) for width in (output, case.hidden)]
        self.inputs = {"x": draw(case.input_scale, steps, batch, case.input)}
        if case.state:
            self.inputs |= {
                n: draw(case.state_scale, *s) for n, s in zip(("h0", "c0"), states, strict=True)
            }
        self.incoming = [
            draw(case.gradient_scale, *s) for s in [(steps, batch, sides * output), *states]
        ]
        self.resets = torch.rand(steps, batch) < 0.25 if case.resets else None
        self.lengths = None
        if case.packed or case.lengths:
            self.lengths = torch.randint(int(case.packed), steps + 1, (batch,))
            self.lengths[batch // 2] = steps
            padding = torch.arange(steps)[:, None] >= self.lengths
            self.inputs["x"][padding] = self.incoming[0][padding] = torch.nan

    def fused(self, device):
        case, module = self.case, self.module.to(device)
        inputs = {name: t.to(device, copy=True).requires_grad_() for name, t in self.inputs.items()}
        x, resets = inputs["x"], self.resets
        if case.packed:
            x = pack_padded_sequence(x, self.lengths, enforce_sorted=False)
        elif case.batch_first:
            x, resets = x.transpose(0, 1), None if resets is None else resets.t()
        torch.manual_seed(self.seed)
        y, state = module(x, self._state(inputs), self.lengths if case.lengths else None, resets)
        if isinstance(y, PackedSequence):
            y = pad_packed_sequence(y)[0]
        elif case.batch_first:
            y = y.transpose(0, 1)
        return self._results((y, *state), inputs | dict(module.named_parameters()))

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
            keep = torch.rand(self.incoming[1].shape, device=device).cpu() >= case.recurrent_dropout
            masks = keep.to(dtype) / (1 - case.recurrent_dropout or 1)
        y, state = reference.lstm(
            leaves["x"],
            group_weights(
                self.module.fused_config(), [leaves[n] for n in self.module._flat_weights_names]
            ),
            self._state(leaves),
            self.lengths,
            self.resets,
            bidirectional=case.bidirectional,
            reverse=case.reverse,
            forget_gate=case.forget_gate,
            masks=masks,
            linear=linear,
        )
        return self._results((y, *state), leaves)

    def _state(self, tensors):
        return (tensors["h0"], tensors["c0"]) if self.case.state else None

    def _results(self, outputs, leaves):
        incoming = [dy.to(y) for y, dy in zip(outputs, self.incoming, strict=True)]
        gradients = torch.autograd.grad(outputs, list(leaves.values()), incoming)
        names = "y", "h_n", "c_n", *(f"d{name}" for name in leaves)
        return {n: t.detach().cpu() for n, t in zip(names, (*outputs, *gradients), strict=True)}
