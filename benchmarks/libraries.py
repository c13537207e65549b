"""`lstm_ext.compare` on jobs in real libraries: python -m benchmarks.libraries [NAME ...]

The models have their libraries' default sizes where there are any, and random weights and data.
docs/diagnostics.md says how to install the libraries.
"""

import logging
import sys
import warnings
from collections import defaultdict
from collections.abc import Callable
from importlib.metadata import version
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import lstm_ext
from benchmarks.report import markdown, ratio
from benchmarks.workloads import DEVICE, Call
from lstm_ext import check
from lstm_ext.diagnostics.table import milliseconds

Jobs = dict[str, Call]
QUIET_TRAINER = {
    "accelerator": DEVICE,
    "devices": 1,
    "logger": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
    "enable_checkpointing": False,
}


def training(model: nn.Module, loss: Callable[[], Tensor]) -> Call:
    optimizer = torch.optim.Adam(model.parameters(), 1e-4)

    def step() -> Tensor:
        optimizer.zero_grad()
        (value := loss()).backward()
        optimizer.step()
        return value

    return step


def darts() -> Jobs:
    from darts import TimeSeries
    from darts.models import BlockRNNModel, RNNModel

    series = TimeSeries.from_values(np.random.randn(680).astype("float32"))
    usual: Any = {"input_chunk_length": 24, "n_epochs": 1, "pl_trainer_kwargs": QUIET_TRAINER}
    larger: Any = usual | {"input_chunk_length": 96, "hidden_dim": 64, "n_rnn_layers": 2}
    return {
        "`RNNModel.fit`, LSTM of 25": lambda: RNNModel(model="LSTM", **usual).fit(series),
        "`BlockRNNModel.fit`, GRU of 2 x 64": lambda: BlockRNNModel(
            model="GRU", output_chunk_length=12, **larger
        ).fit(series[:300]),
    }


def neuralforecast() -> Jobs:
    from neuralforecast import NeuralForecast
    from neuralforecast.models import GRU, LSTM
    from neuralforecast.utils import generate_series

    frame = generate_series(8, min_length=300, max_length=300)

    def fit(kind: Any) -> Call:
        options = {"h": 12, "input_size": 48, "max_steps": 3, **QUIET_TRAINER}
        return lambda: NeuralForecast([kind(**options)], "D").fit(frame)

    return {"`LSTM`, `fit`": fit(LSTM), "`GRU`, `fit`": fit(GRU)}


def recbole() -> Jobs:
    from recbole.model.sequential_recommender.gru4rec import GRU4Rec

    settings = {"embedding_size": 64, "hidden_size": 128, "num_layers": 1, "dropout_prob": 0.3}
    fields = {"ITEM_ID_FIELD": "item", "LIST_SUFFIX": "s", "ITEM_LIST_LENGTH_FIELD": "length"}
    config = defaultdict[str, Any](str, settings | fields | {"loss_type": "CE"})
    with torch.device(DEVICE):
        model = GRU4Rec(config, SimpleNamespace(num=lambda _: 1683))  # the items of MovieLens 100K
        items, lengths = torch.randint(1, 1683, (256, 51)), torch.randint(1, 51, (256,))
    batch = {"items": items[:, :-1], "item": items[:, -1], "length": lengths}
    return {"`GRU4Rec`, training step": training(model, lambda: model.calculate_loss(batch))}


def torch_geometric() -> Jobs:
    from torch_geometric.nn import GatedGraphConv, GraphSAGE

    with torch.device(DEVICE):
        sage, gated = GraphSAGE(64, 64, 2, aggr="lstm"), GatedGraphConv(64, 4)
        x, sources = torch.randn(2000, 64), torch.randint(2000, (20_000,))
        edges = torch.stack([sources, torch.arange(20_000) // 10])

    def step(model: nn.Module) -> Call:
        return training(model, lambda: model(x, edges).square().mean())

    return {
        '`GraphSAGE(aggr="lstm")`, training step': step(sage),
        "`GatedGraphConv`, training step": step(gated),
    }


def speechbrain() -> Jobs:
    from speechbrain.lobes.models.CRDNN import CRDNN
    from speechbrain.nnet.RNN import LSTM, LiGRU

    features = torch.randn(2, 50, 40, device=DEVICE)

    def step(kind: Any) -> Call:
        sizes = {"rnn_layers": 2, "rnn_neurons": 256, "cnn_channels": [32, 64]}
        model = CRDNN(input_shape=features.shape, rnn_class=kind, **sizes).to(DEVICE)
        return training(model, lambda: model(features).square().mean())

    return {
        "`CRDNN` with LSTMs of 2 x 256, training step": step(LSTM),
        "`CRDNN` with its hand-written LiGRU, training step": step(LiGRU),
    }


def pyannote_audio() -> Jobs:
    from pyannote.audio.core.task import Problem, Resolution, Specifications
    from pyannote.audio.models.segmentation import PyanNet

    model = PyanNet(lstm={"num_layers": 4})
    problem = Problem.MULTI_LABEL_CLASSIFICATION
    model.specifications = Specifications(problem, Resolution.FRAME, 10, classes=list("abc"))
    model.build()
    model, audio = model.to(DEVICE).eval(), torch.randn(1, 1, 160_000, device=DEVICE)
    return {"`PyanNet` on 10 s of audio, inference": torch.no_grad()(lambda: model(audio))}


def torchaudio() -> Jobs:
    from torchaudio.models import Tacotron2

    with torch.device(DEVICE):
        model, text, mel = Tacotron2(), torch.randint(148, (4, 40)), torch.randn(4, 80, 12)
        batch = text, torch.full((4,), 40), mel, torch.full((4,), 12)
    speaker = Tacotron2(decoder_max_step=40, decoder_early_stopping=False).to(DEVICE).eval()
    return {
        "`Tacotron2`, training step": training(model, lambda: F.mse_loss(model(*batch)[1], mel)),
        "`Tacotron2.infer`, 40 frames": torch.no_grad()(lambda: speaker.infer(text[:1])),
    }


LIBRARIES = darts, neuralforecast, recbole, torch_geometric, speechbrain, pyannote_audio, torchaudio


def main(names: list[str]) -> None:
    known = {library.__name__: library for library in LIBRARIES}
    if set(names) - set(known):
        sys.exit(f"{__doc__}\nNames: {', '.join(known)}")
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    rows = []
    for name in names or known:
        torch.manual_seed(0)
        for job, call in known[name]().items():
            print(f"{name}, {job}\n{(found := lstm_ext.compare(call))}\n", file=sys.stderr)
            theirs = sum(layer.torch_seconds for layer in found.layers)
            ours = sum(layer.seconds for layer in found.layers)
            rows.append(
                {
                    "library": f"{name.replace('_audio', '.audio')} {version(name)}",
                    "job": job,
                    "torch, ms": milliseconds(found.torch_seconds),
                    "recurrent share": f"{found.recurrent_share:.0%}",
                    "those layers": ratio(theirs / ours) if ours else "",
                    "whole job": ratio(found.speedup),
                }
            )
    print(f"{check.machine(DEVICE)}, {torch.get_num_threads()} threads\n\n{markdown(rows)}")


if __name__ == "__main__":
    main(sys.argv[1:])
