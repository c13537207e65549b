"""The emulator catches broken kernels, and counts what the host launches."""

import pytest
import torch

from lstm_ext import FusedLSTM, FusedLSTMCell
from lstm_ext.backends.cuda import planner
from lstm_ext.backends.cuda.gpus import GPUS
from tests import accuracy, emulator
from tests.cases import Case

FORWARD, BACKWARD = "cuda/kernels/resident/forward.cu", "cuda/kernels/resident/backward.cu"
TRANSPORT = "cuda/kernels/resident/transport.cuh"
BREAKAGES = {
    "forward barrier": (
        "cluster",
        FORWARD,
        "sync_block();\n    if (me.owns_cells()) cells.step",
        "if (me.owns_cells()) cells.step",
    ),
    "backward barrier": (
        "block",
        BACKWARD,
        "sync_block();\n    if (kPhases > 1)",
        "if (kPhases > 1)",
    ),
    "cluster wait": (
        "cluster",
        TRANSPORT,
        "barrier_wait(full + slot_of(turn), turn.step >> 1 & 1);",
        "",
    ),
    "byte count": (
        "cluster",
        TRANSPORT,
        "      barrier_expect(full + slot, Bytes);",
        "barrier_expect(full + slot, Bytes + 16);",
    ),
    "grid tag": ("grid", TRANSPORT, "return stale % 2 == 0;", "return true;"),
}


@pytest.mark.parametrize("name", BREAKAGES)
def test_it_catches(name, monkeypatch):
    family, *edit = BREAKAGES[name]
    monkeypatch.setattr(
        planner,
        "choose",
        lambda problem, _, gpu: next(
            p for p, _ in planner.candidates(problem, gpu) if p.family == family
        ),
    )
    emulator.install(monkeypatch, GPUS["H100"])
    accuracy.check(Case("tf32", hidden=48), "cpu")
    emulator.install(monkeypatch, GPUS["H100"], edit)
    with pytest.raises((AssertionError, RuntimeError), match=r"'d?[xy]'|could not launch"):
        accuracy.check(Case("tf32", hidden=48), "cpu")


@pytest.mark.parametrize(
    ("card", "case"),
    [
        ("T4", Case("float16", hidden=40, bidirectional=True, packed=True)),
        ("T4", Case("bfloat16", hidden=40, proj=9)),
        ("L4", Case("tf32", hidden=300, steps=3, batch=9)),
        # More teams than fit at once, so the cooperative launch goes in waves.
        (
            "A100 slice",
            Case("bfloat16", hidden=264, steps=3, batch=150, bidirectional=True, lengths=True),
        ),
    ],
    ids=str,
)
def test_other_cards(card, case, monkeypatch, poisoned_memory):
    emulator.install(monkeypatch, GPUS[card])
    accuracy.check(case, "cpu", seeds=1)


def test_a_packed_batch_too_long_for_one_table_launch(monkeypatch):
    emulator.install(monkeypatch, GPUS["H100"])
    accuracy.check(Case("tf32", steps=520, batch=3, hidden=8, packed=True), "cpu", seeds=1)


@pytest.mark.parametrize(
    ("module", "shape", "launches", "products"),
    [
        (lambda: FusedLSTMCell(64, 64), (4, 64), 1, 0),
        (lambda: FusedLSTM(64, 64, 3), (1, 4, 64), 3, 0),
        (lambda: FusedLSTM(20, 64, bidirectional=True), (30, 4, 20), 2, 0),  # packing, recurrence
        (lambda: FusedLSTM(200, 64, bidirectional=True), (30, 4, 200), 2, 2),
    ],
)
def test_forward_launch_counts(monkeypatch, module, shape, launches, products):
    emulator.install(monkeypatch, GPUS["H100"])
    library = emulator.runtime()
    before = library.count_launches(), library.count_products()
    module().requires_grad_(False)(torch.randn(shape))
    assert (library.count_launches() - before[0], library.count_products() - before[1]) == (
        launches,
        products,
    )
