"""Rows as CSV and as Markdown. A name stays text in both."""

import csv
import math
import re
from collections.abc import Sequence
from pathlib import Path

from .interface import Json


def write_csv(path: Path, rows: Sequence[Json]) -> None:
    def cell(value: object) -> object:
        if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")):
            return f"'{value}"  # or a spreadsheet would take it for a formula
        return "" if isinstance(value, float) and math.isnan(value) else value

    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([list(rows[0]), *([*map(cell, row.values())] for row in rows)])


def escaped(text: object) -> str:
    """Without any meaning in Markdown or HTML. An underscore within a word has none."""
    return re.sub(r"[\\`*\[\]<>|&~$#]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(str(text).split()))


def markdown(rows: Sequence[Json]) -> str:
    def cell(value: object) -> str:
        if isinstance(value, float):
            return "" if math.isnan(value) else f"{value:z,.0f}" if abs(value) >= 1000 else f"{value:z.4g}"
        return escaped(value)

    lines = [list(rows[0]), ["---"] * len(rows[0]), *([*map(cell, row.values())] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)
