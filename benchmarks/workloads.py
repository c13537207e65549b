"""The layers that are timed: real models' shapes, sweeps, each option and each interface."""

import csv
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path

import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@dataclass(frozen=True)
class Workload:
    name: str
    steps: int
    batch: int
    input: int
    hidden: int
    layers: int = 1
    bidirectional: bool = False
    proj: int = 0
    batch_first: bool = False
    extra: str = ""  # an option or an interface; calls.py has them
    dtype: str = "float32"
    mode: str = "train"
    kind: str = "LSTM"  # or GRU

    def shape(self) -> str:
        sizes = f"{self.steps} x {self.batch}, {self.input} to {self.hidden}"
        notes = {
            self.kind: self.kind != "LSTM",
            f"{self.layers} layers": self.layers > 1,
            "both ways": self.bidirectional,
            f"projected to {self.proj}": self.proj,
            self.extra: self.extra,
            self.dtype: self.dtype != "float32",
        }
        return ", ".join([sizes, *(note for note, applies in notes.items() if applies), self.mode])


def real_models() -> list[Workload]:
    with (Path(__file__).parent / f"workloads-{DEVICE}.csv").open() as file:
        return [
            Workload(
                row["name"],
                steps=int(row["steps"]),
                batch=int(row["batch"]),
                input=int(row["input"]),
                hidden=int(row["hidden"]),
                layers=int(row["layers"]),
                bidirectional=row["bidirectional"] == "1",
                proj=int(row["proj"]),
                batch_first=row["batch_first"] == "1",
                extra=row["extra"],
                dtype=row["dtype"],
                mode=row["mode"],
            )
            for row in csv.DictReader(file)
        ]


def gru() -> list[Workload]:
    return [replace(w, kind="GRU") for w in real_models() if not w.proj]


def real_models_with(extra: str) -> list[Workload]:
    return [replace(w, extra=extra) for w in real_models() if not w.extra]


def cells() -> list[Workload]:
    sizes = {
        "cuda": [(128, 1), (256, 64), (640, 16), (1024, 256), (256, 4096)],
        "cpu": [(128, 1), (256, 8), (256, 64), (640, 16)],
    }[DEVICE]
    return [
        Workload(f"{kind} H={h} B={b}, {mode}", 20, b, h, h, extra="cell", mode=mode, kind=kind)
        for kind, mode, (h, b) in product(("LSTM", "GRU"), ("train", "infer"), sizes)
    ]


def sweep() -> list[Workload]:
    steps, hidden, batch, dtypes = {
        "cuda": (
            256,
            [64, 128, 256, 512, 1024, 2048],
            [16, 64, 256],
            ["float32", "float16", "bfloat16"],
        ),
        "cpu": (64, [32, 128, 512, 1024], [1, 8, 64], ["float32"]),
    }[DEVICE]
    return [
        Workload(f"{d} H={h} B={b}", steps, b, h, h, dtype=d)
        for d, h, b in product(dtypes, hidden, batch)
    ]


_SMALL = Workload("small", 37, 5, 23, 50)
_LARGE = {
    "cuda": Workload("large", 300, 90, 170, 330),
    "cpu": Workload("large", 120, 27, 170, 210),
}[DEVICE]


def options() -> list[Workload]:
    names = ["lengths", "resets", "reverse", "peephole", "recurrent_dropout", "save_memory"]
    names += ["layer_norm", "states"]
    return [
        replace(w, name=f"{name}, {w.name}", extra=name)
        for name, w in product(names, (_SMALL, _LARGE))
    ]


def interfaces() -> list[Workload]:
    extras = "", "enable", "functional", "packed", "compiled", "autocast", "strided"
    variants = [
        *((extra, "float32") for extra in extras),
        *(("", d) for d in ("bfloat16", "float16", "float64")),
    ]
    return [
        replace(w, name=f"{extra or dtype}, {w.name}, {mode}", extra=extra, dtype=dtype, mode=mode)
        for (extra, dtype), w, mode in product(variants, (_SMALL, _LARGE), ("train", "infer"))
    ]


def scaling() -> list[Workload]:
    usual = Workload("usual", 200, 32, 64, 128)
    return [
        usual,
        replace(usual, name="ten times the length", steps=2000),
        replace(usual, name="ten times the batch", batch=320),
    ]
