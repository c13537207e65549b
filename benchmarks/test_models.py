"""Whole models, through `fuse` and through `enable()`."""

from collections.abc import Iterator
from functools import partial

import lstm_ext
from benchmarks import models
from benchmarks.rows import Row
from benchmarks.workloads import Call, Workload

PEERS = {"ours": ["stock"], "enable()": ["stock"]}


def rows(shapes: list[Workload]) -> Iterator[Row]:
    for name, kind in {} if shapes else models.MODELS.items():
        stock = partial(models.whole_step, kind)
        shape = f"{kind.description}, {'train' if kind.trains else 'infer'}"
        contenders = {"stock": stock, "ours": partial(stock, lstm_ext.fuse), "enable()": stock}
        yield Row("models", name, shape, contenders, kind.trains, peers=PEERS, enabled="enable()")


def test_model(measure: Call) -> None:
    measure()
