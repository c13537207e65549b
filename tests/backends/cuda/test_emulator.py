"""Cards other than the one at hand. That a broken kernel is caught is tested with each family."""

import pytest

from lstm_ext.backends.cuda.gpus import GPUS
from tests import accuracy, emulator
from tests.cases import Case


@pytest.mark.parametrize(
    ("card", "case"),
    [
        ("T4", Case("float16", hidden=40, bidirectional=True, packed=True)),
        ("T4", Case("bfloat16", hidden=40, proj=9)),
        ("L4", Case("tf32", hidden=300, steps=3, batch=9)),
        # More CTA groups than fit at once, so the cooperative launch goes in waves.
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
