"""The table that `explain`, `compare` and `--report` share."""

from collections.abc import Sequence
from html import escape
from typing import Any, NamedTuple

_NUMBERS = {"calls", "ms", "torch, ms", "lstm_ext, ms", "speed-up"}  # aligned to the right


class Row(NamedTuple):
    cells: dict[str, str]  # by column
    notes: Sequence[str] = ()  # lines beneath it


class Table(str):
    """Text, which a prompt shows without quotes and a notebook shows as HTML."""

    _html: str

    def __new__(
        cls, rows: Sequence[Row], above: Sequence[str] = (), below: Sequence[str] = ()
    ) -> "Table":
        named = dict.fromkeys(column for row in rows for column in row.cells)
        columns = [column for column in named if any(row.cells.get(column) for row in rows)]
        rows = [Row({column: column for column in columns}), *rows] if rows else []
        parts = "\n".join(above), _as_text(columns, rows), "\n".join(below)
        self = super().__new__(cls, "\n\n".join(filter(None, parts)))
        self._html = _paragraph(above) + _as_html(columns, rows) + _paragraph(below)
        return self

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        return self._html

    def __reduce__(self) -> Any:
        return str.__new__, (type(self), str(self)), vars(self)


def _as_text(columns: list[str], rows: list[Row]) -> str:
    widths = {column: max(len(row.cells.get(column, "")) for row in rows) for column in columns}
    lines = []
    for cells, notes in rows:
        padded = (f"{cells.get(c, ''):{'>' if c in _NUMBERS else '<'}{widths[c]}}" for c in columns)
        lines += ["  ".join(padded).rstrip(), *(f"  {note}" for note in notes)]
    return "\n".join(lines)


def _as_html(columns: list[str], rows: list[Row]) -> str:
    lines = []
    for index, (cells, notes) in enumerate(rows):
        tag = "td" if index else "th"
        lines.append(
            "".join(
                f'<{tag} style="text-align:{"right" if column in _NUMBERS else "left"}">'
                f"{escape(cells.get(column, ''))}</{tag}>"
                for column in columns
            )
        )
        if notes:
            style = "text-align:left;padding-left:2em"
            lines.append(f'<td colspan="{len(columns)}" style="{style}">{_joined(notes)}</td>')
    return f"<table>{''.join(f'<tr>{line}</tr>' for line in lines)}</table>" if rows else ""


def _paragraph(lines: Sequence[str]) -> str:
    return f"<p>{_joined(lines)}</p>" if lines else ""


def _joined(lines: Sequence[str]) -> str:
    return "<br>".join(map(escape, lines))


def milliseconds(seconds: float) -> str:
    """With at least three digits, and no exponent."""
    ms = seconds * 1e3
    return f"{ms:,.{sum(ms < limit for limit in (100, 10, 1))}f}"
