"""The recipes of docs/scan.md are fused, and right."""

import re
from pathlib import Path

import pytest
import torch

from tests.scan.cells import Sample
from tests.scan.checks import assert_equals_the_loop, fused


@pytest.mark.parametrize("training", [True, False])
def test_the_recipes(training):
    page = (Path(__file__).parents[2] / "docs" / "scan.md").read_text("utf-8")
    names = {}
    with fused():
        exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), names)
    x, zeros = torch.randn(6, 3, 5), torch.zeros(3, 8)
    zoneout = names["Zoneout"](torch.nn.LSTMCell(5, 8), 0.2).train(training)
    assert_equals_the_loop(Sample(zoneout, x, (zeros,) * 2))
    assert_equals_the_loop(Sample(names["SLSTM"](5, 8, 4), x, (zeros,) * 4), resets=x[..., 0] > 1)
