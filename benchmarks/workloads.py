"""The layers that are timed: real models' shapes, sweeps, each option and each interface."""

import csv
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from typing import Any

import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
Call = Callable[[], Any]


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

    @classmethod
    def parse(cls, text: str) -> "Workload":
        """From "steps,batch,input,hidden[,layers]"."""
        steps, batch, width, hidden, layers = [*map(int, text.split(",")), 1][:5]
        return cls(text.replace(",", "x"), steps, batch, width, hidden, layers)

    def shape(self) -> str:
        sizes = f"{self.steps} x {self.batch}, {self.input} to {self.hidden}"
        notes = {
            self.kind: self.kind != "LSTM",
            f"{self.layers} layers": self.layers > 1,
            "bidirectional": self.bidirectional,
            f"projected to {self.proj}": self.proj,
            self.extra: self.extra,
            self.dtype: self.dtype != "float32",
        }
        return ", ".join([sizes, *(note for note, applies in notes.items() if applies), self.mode])


def real_models(device: str = DEVICE) -> list[Workload]:
    with (Path(__file__).parent / f"workloads-{device}.csv").open() as file:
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


def serving() -> list[Workload]:
    shapes = "1,1,128,128 1,1,640,640,2 1,8,1024,1024 200,1,256,256 160,10,40,256,3 1,1,64,96,2"
    shapes += " 1,1,257,384 1,4,256,256,2 1,32,300,512 16,1,80,512,2 50,3,100,200"
    return [Workload.parse(text) for text in shapes.split()]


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
