"""Whole models of the kinds that people fuse, written for stock torch, with random weights."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from benchmarks import loops
from benchmarks.workloads import DEVICE, Call


def sized(cpu: int, gpu: int) -> int:
    return gpu if DEVICE == "cuda" else cpu


class Model(nn.Module):
    """It holds its own batch. `forward` returns the loss, or in inference the output."""

    description: str
    trains = True


class WordModel(Model):
    words = sized(10_000, 33_278)
    description = f"35 x 20, 2 layers of 650, {words:,} words"

    def __init__(self) -> None:
        super().__init__()
        words = self.words
        self.text = torch.randint(words, (36, 20))
        self.embedding, self.head = nn.Embedding(words, 650), nn.Linear(650, words)
        self.lstm = nn.LSTM(650, 650, 2, dropout=0.5)

    def forward(self) -> Tensor:
        logits = self.head(self.lstm(self.embedding(self.text[:-1]))[0])
        return F.cross_entropy(logits.flatten(0, 1), self.text[1:].flatten())


class Tagger(Model):
    description = "40 x 32 packed, 2 layers of 200, bidirectional"

    def __init__(self) -> None:
        super().__init__()
        self.words, self.tags = torch.randint(5000, (40, 32)), torch.randint(20, (40, 32))
        self.lengths = torch.linspace(10, 40, 32, device="cpu").long()
        self.embedding, self.head = nn.Embedding(5000, 100), nn.Linear(400, 20)
        self.lstm = nn.LSTM(100, 200, 2, bidirectional=True, dropout=0.3)

    def forward(self) -> Tensor:
        x = pack_padded_sequence(self.embedding(self.words), self.lengths, enforce_sorted=False)
        logits = self.head(pad_packed_sequence(self.lstm(x)[0])[0])
        return F.cross_entropy(logits.flatten(0, 1), self.tags.flatten())


class Forecaster(Model):
    description = "96 x 64, 2 layers of 64"

    def __init__(self) -> None:
        super().__init__()
        self.series = torch.randn(64, 97, 10)
        self.lstm, self.head = nn.LSTM(10, 64, 2, batch_first=True), nn.Linear(64, 2)

    def forward(self) -> Tensor:
        mean, spread = self.head(self.lstm(self.series[:, :-1])[0]).unbind(-1)
        return ((self.series[:, 1:, 0] - mean).square() * (-spread).exp() + spread).mean()


class Policy(Model):
    description = "128 x 8, 128 units, a Python loop with resets"

    def __init__(self) -> None:
        super().__init__()
        self.observations, self.resets = torch.randn(128, 8, 48), torch.rand(128, 8) < 0.02
        self.actions, self.state = torch.randint(6, (128 * 8,)), (torch.zeros(1, 8, 128),) * 2
        self.encoder = nn.Sequential(nn.Linear(48, 256), nn.Tanh(), nn.Linear(256, 128), nn.Tanh())
        self.lstm, self.head = nn.LSTM(128, 128), nn.Linear(128, 6)

    def forward(self) -> Tensor:
        y = loops.with_resets(self.lstm, self.encoder(self.observations), self.state, self.resets)
        return F.cross_entropy(self.head(y).flatten(0, 1), self.actions)


class AttentionDecoder(Model):
    hidden, batch = sized(256, 1024), sized(8, 32)
    description = f"40 x {batch}, a Python loop over 2 cells of {hidden}"

    def __init__(self) -> None:
        super().__init__()
        hidden, batch = self.hidden, self.batch
        self.memory, self.frames = torch.randn(batch, 60, 256), torch.randn(41, batch, 80)
        self.first, self.second = nn.LSTMCell(80 + 256, hidden), nn.LSTMCell(hidden + 256, hidden)
        self.query, self.head = nn.Linear(hidden, 256), nn.Linear(hidden, 80)

    def forward(self) -> Tensor:
        first, second, context, outputs = None, None, self.memory[:, 0], []
        for frame in self.frames[:-1]:
            first = self.first(torch.cat([frame, context], 1), first)
            attention = (self.memory @ self.query(first[0])[..., None]).softmax(1)
            context = (attention.mT @ self.memory)[:, 0]
            second = self.second(torch.cat([first[0], context], 1), second)
            outputs.append(second[0])
        return F.mse_loss(self.head(torch.stack(outputs)), self.frames[1:])


class SpeechEnhancer(Model):
    description = "500 x 1, 2 GRU layers of 256"
    trains = False

    def __init__(self) -> None:
        super().__init__()
        self.spectrum = torch.rand(500, 1, 161)
        self.encoder, self.gru = nn.Linear(161, 256), nn.GRU(256, 256, 2)
        self.head = nn.Sequential(nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 161), nn.Sigmoid())

    def forward(self) -> Tensor:
        return self.spectrum * self.head(self.gru(self.encoder(self.spectrum))[0])


class TextReader(Model):
    description = "one line of 256 x 32 pixels, 3 convolutions, 2 layers of 256, bidirectional"
    trains = False

    def __init__(self) -> None:
        super().__init__()
        self.image, self.convolutions = torch.rand(1, 1, 32, 256), nn.Sequential()
        for before, after, pool in (1, 32, (2, 2)), (32, 64, (2, 2)), (64, 64, (2, 1)):
            block = nn.Conv2d(before, after, 3, padding=1), nn.ReLU(), nn.MaxPool2d(pool)
            self.convolutions.extend(block)
        self.lstm, self.head = nn.LSTM(256, 256, 2, bidirectional=True), nn.Linear(512, 97)

    def forward(self) -> Tensor:
        columns = self.convolutions(self.image).flatten(1, 2).permute(2, 0, 1)
        return self.head(self.lstm(columns)[0])


MODELS: dict[str, type[Model]] = {
    "word language model": WordModel,
    "tagger": Tagger,
    "forecaster": Forecaster,
    "policy": Policy,
    "attention decoder": AttentionDecoder,
    "speech enhancer": SpeechEnhancer,
    "text reader": TextReader,
}


def whole_step(kind: type[Model], convert: Callable[[Model], Model] = lambda model: model) -> Call:
    """An update with Adam, or a call in inference."""
    torch.manual_seed(0)
    with torch.device(DEVICE):
        model = kind().train(kind.trains)
    model = convert(model)
    if not kind.trains:
        return model
    optimizer = torch.optim.Adam(model.parameters(), 1e-4, fused=True)

    def update() -> None:
        optimizer.zero_grad()
        model().backward()
        optimizer.step()

    return update
