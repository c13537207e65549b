"""Two trained models on real speech: the 30 s conversation, with its turns, of pyannote.audio."""

import io
import math
import wave
from functools import cache

import safetensors.torch
import torch
import torch.nn.functional as F
from torch import nn

from tests import pretrained

RATE = 16_000


@cache
def conversation():
    """The samples, and for each speaker whether they speak at each sample."""
    with wave.open(io.BytesIO(pretrained.read("conversation"))) as file:
        frames = bytearray(file.readframes(file.getnframes()))
    samples, speaking = torch.frombuffer(frames, dtype=torch.int16) / 2**15, {}
    turns = pretrained.read("conversation", "pyannote/audio/sample/sample.rttm").decode()
    for turn in map(str.split, turns.splitlines()):
        start, end = float(turn[3]), float(turn[3]) + float(turn[4])
        flags = speaking.setdefault(turn[7], torch.zeros(len(samples), dtype=torch.bool))
        flags[int(start * RATE) : int(end * RATE)] = True
    return samples, torch.stack(list(speaking.values()))


def mel_filters(count, bins):
    """On Slaney's scale, which is linear up to 1 kHz, and each of unit area."""
    step = math.log(6.4) / 27
    mels = torch.linspace(0, 15 + math.log(RATE / 2000) / step, count + 2)
    edges = torch.where(mels < 15, mels * 200 / 3, 1000 * ((mels - 15) * step).exp())[:, None]
    hertz, low, peak, high = torch.linspace(0, RATE / 2, bins), edges[:-2], edges[1:-1], edges[2:]
    triangles = torch.minimum((hertz - low) / (peak - low), (high - hertz) / (high - peak))
    return triangles.clamp_min(0) * 2 / (high - low)


class SpeakerEncoder(nn.Module):
    """Resemblyzer's."""

    def __init__(self):
        super().__init__()
        self.lstm, self.linear = nn.LSTM(40, 256, 3, batch_first=True), nn.Linear(256, 256)
        saved = torch.load(io.BytesIO(pretrained.read("resemblyzer")), map_location="cpu")
        self.load_state_dict({name: saved["model_state"][name] for name in self.state_dict()})

    def forward(self, mels):
        return F.normalize(self.linear(self.lstm(mels)[1][0][-1]).relu())


def utterances():
    """Mel spectra of 1.6 s in which one person speaks, and that person."""
    samples, speaking = conversation()
    samples = samples * (10**-1.5 / samples.square().mean().sqrt()).clamp_min(1)  # to -30 dBFS
    power = torch.stft(samples, 400, 160, window=torch.hann_window(400), return_complex=True).abs()
    mels = (mel_filters(40, 201) @ power.square()).t().unfold(0, 160, 25).transpose(1, 2)
    shares = speaking[:, ::160].float().unfold(1, 160, 25).mean(2)
    alone = (shares.amax(0) > 0.95) & (shares.amin(0) < 0.05)
    return mels[: len(alone)][alone], shares.argmax(0)[alone]


def equal_error_rate(embeddings, speakers):
    """Of telling, for each pair of utterances, whether they have the same speaker."""
    first, second = torch.triu_indices(len(speakers), len(speakers), 1)
    scores, same = (
        (embeddings[first] * embeddings[second]).sum(1),
        speakers[first] == speakers[second],
    )
    same = same[scores.argsort()]
    missed, accepted = same.cumsum(0) / same.sum(), 1 - (~same).cumsum(0) / (~same).sum()
    return float(torch.maximum(missed, accepted).min())


class VoiceDetector(nn.Module):
    """Silero's. It gives the probability of speech in each 512 samples."""

    def __init__(self):
        super().__init__()
        self.stft_conv = nn.Conv1d(1, 258, 256, 128, bias=False)
        self.conv1, self.conv2 = nn.Conv1d(129, 128, 3, 1, 1), nn.Conv1d(128, 64, 3, 2, 1)
        self.conv3, self.conv4 = nn.Conv1d(64, 64, 3, 2, 1), nn.Conv1d(64, 128, 3, 1, 1)
        self.lstm_cell, self.final_conv = nn.LSTMCell(128, 128), nn.Conv1d(128, 1, 1)
        self.load_state_dict(safetensors.torch.load(pretrained.read("silero")))

    def forward(self, samples):
        x = F.pad(F.pad(samples, (64, 0)).unfold(0, 576, 512)[:, None], (0, 64), "reflect")
        x = torch.hypot(*self.stft_conv(x).chunk(2, 1))
        for convolution in self.conv1, self.conv2, self.conv3, self.conv4:
            x = convolution(x).relu()
        state = None
        h = torch.stack([(state := self.lstm_cell(frame, state))[0] for frame in x[..., 0]])
        return self.final_conv(h.relu()[..., None]).sigmoid().flatten()
