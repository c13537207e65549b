"""The code in the README and the docs runs, and so does `python -m lstm_ext`."""

import re
from pathlib import Path

import pytest

from lstm_ext.diagnostics import demo

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize(
    "page",
    [
        "README.md",
        "docs/api.md",
        "docs/recipes.md",
        "docs/integrations.md",
        "docs/serving.md",
        "docs/diagnostics.md",
    ],
)
def test_python_blocks(page):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)
    assert blocks
    names = {}
    for block in blocks:
        exec(block, names)


def test_the_demo_trains_both_models_alike(monkeypatch, capsys):
    monkeypatch.setattr(demo, "UPDATES", 12)
    demo.main()
    output = capsys.readouterr().out
    rows = re.findall(r"^(?:nn\.LSTM|FusedLSTM) +([\d.]+) +([\d.]+) +(\S+)", output, re.MULTILINE)
    (first, last, _), (our_first, our_last, our_error) = (map(float, row) for row in rows)
    assert "fused kernels" in output and last < first - 1 and our_error < 2e-3
    assert (our_first, our_last) == pytest.approx((first, last), abs=0.02)
