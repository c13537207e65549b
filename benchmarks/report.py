"""Tables and a chart. `python -m benchmarks.report RESULTS.json` draws the chart again."""

import json
import sys
from collections import Counter, defaultdict
from dataclasses import asdict, dataclass, field
from math import prod
from pathlib import Path
from statistics import geometric_mean
from typing import Any

TITLES = {
    "gru": "GRU",
    "models": "Whole models",
    "first_call": "The first training call",
    **{name: f"`{name}`" for name in ("layer_norm", "states", "scan")},
}


@dataclass
class Result:
    """The times of a `rows.Row`."""

    group: str
    setting: str
    name: str
    shape: str
    seconds: dict[str, float] = field(default_factory=dict)  # by contender
    peak_bytes: dict[str, int] = field(default_factory=dict)
    loop: bool = False
    peers: dict[str, list[str]] = field(default_factory=lambda: {"ours": ["stock"]})

    @property
    def key(self) -> tuple[str, str, str]:
        return self.group, self.setting, self.name

    def speedups(self) -> dict[str, float]:
        """Of each contender that was timed with all of its peers, over the fastest of them."""
        return {
            who: min(self.seconds[peer] for peer in peers) / self.seconds[who]
            for who, peers in self.peers.items()
            if {who, *peers} <= self.seconds.keys()
        }

    def speedup(self) -> float:
        return self.speedups()["ours"]

    def cells(self) -> dict[str, str]:
        cells = {"": self.name + " (loop)" * self.loop, "steps x batch, sizes": self.shape}
        speedups = self.speedups()
        for who, seconds in self.seconds.items():
            cells[f"{who}, ms"] = f"{seconds * 1e3:.4g}"
            if who in speedups:
                cells[f"{who}, ms"] += f" ({ratio(speedups[who])})"
            elif "ours" in self.seconds and who not in ("ours", *self.peers.get("ours", ())):
                cells[f"ours over {who}"] = ratio(seconds / self.seconds["ours"])
        if self.peak_bytes:
            peaks = (f"{peak / 2**20:.0f}" for peak in self.peak_bytes.values())
            cells[f"peak MB, {' / '.join(self.peak_bytes)}"] = " / ".join(peaks)
        return cells


@dataclass
class Results:
    machine: str
    rows: list[Result]

    @classmethod
    def of(cls, machine: str, timings: list[dict[str, Any]]) -> "Results":
        """Of a row's passes, the one with the median speed-up is kept."""
        passes: dict[Any, dict[int, Result]] = defaultdict(dict)
        turns = Counter[Any]()
        for timing in timings:
            who, seconds = timing.pop("contender"), timing.pop("seconds")
            peak, result = timing.pop("peak_bytes", None), Result(**timing)
            result = passes[result.key].setdefault(turns[result.key, who], result)
            turns[result.key, who] += 1
            result.seconds[who] = seconds
            if peak is not None:
                result.peak_bytes[who] = peak

        def rank(result: Result) -> tuple[float, float]:
            return prod(result.speedups().values()), sum(result.seconds.values())

        ranked = (sorted(results.values(), key=rank) for results in passes.values())
        return cls(machine, [results[(len(results) - 1) // 2] for results in ranked])

    @classmethod
    def load(cls, path: Path) -> "Results":
        stored = json.loads(path.read_text("utf-8"))
        return cls(stored["machine"], [Result(**row) for row in stored["rows"]])

    def tables(self) -> str:
        parts = []
        for (group, setting), rows in by_table(self.rows).items():
            parts.append(f"## {TITLES.get(group, group.capitalize())}, {setting}")
            speedups = [row.speedups() for row in rows if not row.loop]
            means = [
                f"{who} {geometric_mean(found):.2f}x (least {min(found):.2f}x)"
                for who in rows[0].peers
                if (found := [row[who] for row in speedups if who in row])
            ]
            parts += [f"Geometric mean: {', '.join(means)}."] * bool(means)
            parts.append(markdown([row.cells() for row in rows]))
        return "\n\n".join(parts)

    def update(self, stem: Path) -> None:
        """Write JSON, tables and a chart. Other rows that this machine wrote there stay."""
        path = stem.with_suffix(".json")
        earlier = Results.load(path) if path.exists() else self
        rows = earlier.rows * (earlier.machine == self.machine) + self.rows
        merged = Results(self.machine, list({row.key: row for row in rows}.values()))
        lines = ",\n".join(json.dumps(asdict(row)) for row in merged.rows)
        stem.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f'{{"machine": {json.dumps(self.machine)}, "rows": [\n{lines}\n]}}\n')
        stem.with_suffix(".md").write_text(
            f"# Results on {self.machine}\n\nWritten by `pytest benchmarks`. See "
            "[the method](../benchmarks.md). Speed-ups are in brackets, and losses are bold.\n\n"
            f"{merged.tables()}\n",
            "utf-8",
        )
        draw_chart(merged, stem.with_suffix(".png"))


def markdown(rows: list[dict[str, str]]) -> str:
    columns = list(dict.fromkeys(column for row in rows for column in row))
    lines = [columns, ["---"] * len(columns), *([row.get(c, "") for c in columns] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def ratio(value: float) -> str:
    return f"{value:.2f}x" if value >= 1 else f"**{value:.2f}x**"


def by_table(rows: list[Result]) -> dict[tuple[str, str], list[Result]]:
    tables = defaultdict(list)
    for row in rows:
        tables[row.group, row.setting].append(row)
    return tables


def draw_bars(axes: Any, rows: list[Result], title: str) -> None:
    series = {setting: part for (_, setting), part in by_table(rows).items()}
    first = sorted(next(iter(series.values())), key=Result.speedup)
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
    rows_shown = [row for row in results.rows if "ours" in row.speedups() and not row.loop]
    panels = {
        title: rows
        for group, title in (("workloads", "The layer alone"), ("models", "Whole models"))
        if (rows := [row for row in rows_shown if row.group == group])
    }
    if not panels:
        return
    from matplotlib.figure import Figure  # slow to import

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
