"""Trains the same tagger twice, with nn.LSTM and fused, and compares the results and the time.

The model is of the commonest kind: an embedding, two bidirectional layers on packed sequences
and a label for each position. It fills in the hidden characters of lines of Python's manual.
"""

import copy
import statistics
from pydoc_data.topics import topics
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

import lstm_ext
from lstm_ext.diagnostics import stopwatch

UPDATES, BATCH, EMBEDDING, HIDDEN, HIDDEN_SHARE = 100, 32, 64, 128, 0.2
CHARACTERS, BLANK, UNSCORED = 128, 0, -100


class Batch(NamedTuple):
    text: Tensor  # (T, B), with blanks
    answers: Tensor  # (T, B)
    lengths: Tensor


class Tagger(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(CHARACTERS, EMBEDDING)
        self.lstm = nn.LSTM(EMBEDDING, HIDDEN, num_layers=2, bidirectional=True)
        self.head = nn.Linear(2 * HIDDEN, CHARACTERS)

    def embed(self, batch: Batch) -> PackedSequence:
        return pack_padded_sequence(self.embedding(batch.text), batch.lengths, enforce_sorted=False)

    def forward(self, batch: Batch) -> Tensor:
        logits = self.head(pad_packed_sequence(self.lstm(self.embed(batch))[0])[0])
        return F.cross_entropy(logits.flatten(0, 1), batch.answers.flatten(), ignore_index=UNSCORED)


def draw_batch(lines: list[bytes], device: str) -> Batch:
    rows = [torch.tensor(list(lines[i])) for i in torch.randint(len(lines), (BATCH,)).tolist()]
    text = nn.utils.rnn.pad_sequence(rows, padding_value=BLANK)
    hidden = (torch.rand(text.shape) < HIDDEN_SHARE) & (text != BLANK)
    shown, answers = text.where(~hidden, BLANK), text.where(hidden, UNSCORED)
    return Batch(shown.to(device), answers.to(device), torch.tensor([len(row) for row in rows]))


def gradient(model: Tagger, batch: Batch) -> Tensor:
    parts = torch.autograd.grad(model(batch), list(model.lstm.parameters()))
    return torch.cat([part.flatten() for part in parts]).cpu().double()


class Trainee:
    def __init__(self, model: Tagger) -> None:
        self.model, self.optimizer = model, torch.optim.Adam(model.parameters(), 5e-3, fused=True)
        self.losses: list[Tensor] = []
        self.seconds: list[float] = []

    def update(self, batch: Batch) -> None:
        def whole_update() -> None:
            self.optimizer.zero_grad()
            loss = self.model(batch)
            loss.backward()
            self.optimizer.step()
            self.losses.append(loss.detach())

        self.seconds.append(stopwatch.seconds_of(whole_update, batch.text.device.type))


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.manual_seed(0)
    manual = "".join(topics.values()).encode("ascii", "ignore")
    lines = [line.strip() for line in manual.splitlines() if 20 <= len(line.strip()) <= 80]
    batches = [draw_batch(lines, device) for _ in range(UPDATES)]
    stock = Tagger().to(device)
    models = {"nn.LSTM": stock, "FusedLSTM": lstm_ext.fuse(copy.deepcopy(stock))}
    print(f"Device: {torch.cuda.get_device_name() if device == 'cuda' else 'CPU'}")
    print(lstm_ext.explain(models["FusedLSTM"], batches[0]))
    print(
        f"\nA tagger (2 bidirectional layers of {HIDDEN} units, {BATCH} packed lines at a time) "
        f"learns to fill\nin the blanks in Python's own manual, for {UPDATES} updates each."
    )

    truth = gradient(copy.deepcopy(stock).cpu().double(), Batch(*(t.cpu() for t in batches[0])))
    errors = {n: (gradient(m, batches[0]) - truth).norm() / truth.norm() for n, m in models.items()}
    trainees = {name: Trainee(model) for name, model in models.items()}
    for batch in batches:
        for trainee in trainees.values():
            trainee.update(batch)

    row = "{:10}{:>12}{:>12}{:>16}{:>12}".format
    print(row("", "first loss", "last loss", "gradient error", "update, ms"))
    seconds = {name: statistics.median(trainee.seconds) for name, trainee in trainees.items()}
    for name, trainee in trainees.items():
        first, last = (f"{trainee.losses[index]:.4f}" for index in (0, -1))
        print(row(name, first, last, f"{errors[name]:.1e}", f"{seconds[name] * 1e3:.2f}"))
    speedup = seconds["nn.LSTM"] / seconds["FusedLSTM"]
    print(f"A whole update, optimizer included, runs {speedup:.2f}x as fast as with nn.LSTM.")
