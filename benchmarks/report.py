"""python -m benchmarks.report RESULTS.json: draws the chart of a run's results again."""

import json
import sys
from dataclasses import asdict, dataclass, field
from itertools import groupby
from pathlib import Path
from statistics import geometric_mean
from typing import Any

from matplotlib.figure import Figure

TITLES = {
    "gru": "GRU",
    "models": "Whole models",
    "layer_norm": "`layer_norm`",
    "states": "`states`",
}


@dataclass
class Row:
    group: str
    setting: str
    name: str
    shape: str
    seconds: dict[str, float]  # by contender
    peak_bytes: dict[str, int] = field(default_factory=dict)
    loop: bool = False  # left out of means and charts

    def speedup(self, over: str = "stock", of: str = "ours") -> float:
        return self.seconds[over] / self.seconds[of]


@dataclass
class Results:
    machine: str
    rows: list[Row] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def save(self, path: Path) -> None:
        """As JSON, with a line for each row."""
        rows = ",\n".join(json.dumps(asdict(row)) for row in self.rows)
        head = json.dumps({"machine": self.machine, "notes": self.notes})
        path.write_text(f'{head[:-1]}, "rows": [\n{rows}\n]}}\n')

    @classmethod
    def load(cls, path: Path) -> "Results":
        stored = json.loads(path.read_text())
        return cls(stored["machine"], [Row(**row) for row in stored["rows"]], stored["notes"])


def markdown(rows: list[dict[str, str]]) -> str:
    columns = list(dict.fromkeys(column for row in rows for column in row))
    lines = [columns, ["---"] * len(columns), *([row.get(c, "") for c in columns] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def ratio(value: float) -> str:
    return f"{value:.2f}x" if value >= 1 else f"**{value:.2f}x**"


def cells_of(row: Row) -> dict[str, str]:
    cells = {"": row.name + " (loop)" * (row.loop and "stock" in row.seconds)}
    cells["steps x batch, sizes"] = row.shape
    shown = "stock" if "stock" in row.seconds else "plain call", "ours"
    cells |= {f"{who}, ms": f"{row.seconds[who] * 1e3:.4g}" for who in shown}
    if "stock" in row.seconds:
        cells["speed-up"] = ratio(row.speedup())
    if "enable()" in row.seconds:
        cells["with `enable()`"] = ratio(row.speedup(of="enable()"))
    for peer in "ONNX Runtime", "our LSTM":
        if peer in row.seconds:
            cells[f"over {peer}"] = ratio(row.speedup(over=peer))
    if "plain call" in row.seconds:
        cells["time over the plain call"] = f"{1 / row.speedup(over='plain call') - 1:+.0%}"
    if row.peak_bytes:
        peaks = (f"{row.peak_bytes[who] / 2**20:.0f}" for who in ("stock", "ours"))
        cells["peak MB, stock / ours"] = " / ".join(peaks)
    return cells


def tables(rows: list[Row]) -> dict[tuple[str, str], list[Row]]:
    return {key: list(part) for key, part in groupby(rows, lambda row: (row.group, row.setting))}


def write_tables(results: Results, path: Path) -> None:
    parts = [
        f"# Results on {results.machine}",
        "Written by `python -m benchmarks`. See [the method](../benchmarks.md). Losses are bold.",
    ]
    for (group, setting), rows in tables(results.rows).items():
        parts.append(f"## {TITLES.get(group, group.capitalize())}, {setting}")
        if ratios := [row.speedup() for row in rows if not row.loop]:
            parts.append(f"Geometric mean {geometric_mean(ratios):.2f}x, least {min(ratios):.2f}x.")
        parts.append(markdown([cells_of(row) for row in rows]))
    path.write_text("\n\n".join([*parts, *results.notes]) + "\n")


def draw_bars(axes: Any, rows: list[Row], title: str) -> None:
    series = {setting: part for (_, setting), part in tables(rows).items()}
    first = sorted(next(iter(series.values())), key=Row.speedup)
    places, height = {row.name: place for place, row in enumerate(first)}, 0.8 / len(series)
    for index, (setting, part) in enumerate(series.items()):
        part = [row for row in part if row.name in places]
        middles = [places[row.name] + 0.4 - (index + 0.5) * height for row in part]
        bars = axes.barh(middles, [row.speedup() for row in part], height, label=setting)
        labels = [f"{row.speedup():.{1 if row.speedup() >= 1.1 else 2}f}x" for row in part]
        backing = {"color": "white", "pad": 0}
        texts = axes.bar_label(bars, labels, padding=3, fontsize=7.5, bbox=backing)
        for text, row in zip(texts, part, strict=True):
            text.set_color("black" if row.speedup() >= 1 else "red")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_yticks(range(len(first)), [f"{r.name} ({r.shape.split()[-1]})" for r in first])
    axes.set_ylim(-0.6, len(first) - 0.4)
    axes.set_title(title, fontsize=10, loc="left")
    axes.tick_params(labelsize=9)
    axes.spines[["top", "right"]].set_visible(False)
    if len(series) > 1:
        axes.legend(loc="lower right", frameon=False)


def draw_chart(results: Results, path: Path) -> None:
    panels = {
        title: rows
        for group, title in (("workloads", "The layer alone"), ("models", "Whole models"))
        if (rows := [row for row in results.rows if row.group == group and not row.loop])
    }
    if not panels:
        return
    heights = [len({row.name for row in rows}) for rows in panels.values()]
    figure = Figure(figsize=(8, 1.4 + 0.28 * sum(heights)), layout="constrained")
    grid = figure.subplots(len(panels), sharex=True, squeeze=False, height_ratios=heights)
    for axes, (title, rows) in zip(grid[:, 0], panels.items(), strict=True):
        draw_bars(axes, rows, title)
    axes.set_xlabel("speed over torch's own layers (losses in red)")
    figure.suptitle(results.machine, fontsize=10)
    figure.savefig(path, dpi=110)


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    draw_chart(Results.load(Path(sys.argv[1])), Path(sys.argv[1]).with_suffix(".png"))
