"""Rows as CSV, Markdown and LaTeX. A name stays text in each."""

import csv
import math
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

LATEX = {character: f"\\{character}" for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': r'\texttt{"}',
    "[": "{[}",  # after a line break, these two would be read as its options
    "*": "{*}",
    "-": "{-}",  # two in a row would be a dash
}


def write_csv(path: Path, rows: Sequence[dict]) -> None:
    def cell(value: object) -> object:
        if isinstance(value, str) and re.match(r"\s*([=+@]|-(?![\d.]+(e-?\d+)?$))", value):
            return f"'{value}"  # or a spreadsheet would take it for a formula
        return "" if isinstance(value, float) and math.isnan(value) else value

    with path.open("w", newline="", encoding="utf-8") as file:
        lines = [list(rows[0]), *(list(row.values()) for row in rows)]
        csv.writer(file).writerows(map(cell, line) for line in lines)


def number(value: float) -> str:
    if math.isnan(value):
        return ""
    return f"{value:z,.0f}" if abs(value) >= 1000 else f"{value:z.4g}"


def one_line(text: object) -> str:
    return " ".join(str(text).split())


def escaped(text: object) -> str:
    """Without any meaning in Markdown or HTML. An underscore within a word has none."""
    return re.sub(r"[\\`*\[\]<>|&~$#]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", one_line(text))


def layout(header: Sequence[object], rows: Iterable[Sequence[object]]) -> str:
    """A Markdown table of cells that are Markdown already."""
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def markdown(rows: Sequence[dict]) -> str:
    cells = [
        [number(x) if isinstance(x, float) else escaped(x) for x in row.values()] for row in rows
    ]
    return layout(list(map(escaped, rows[0])), cells)


def latex_cell(value: object) -> str:
    if isinstance(value, float):
        return number(value).replace("-", "$-$")
    text = one_line(value).translate(str.maketrans(LATEX))
    # Plain LaTeX stops at a character that its fonts lack, so those are given by their number.
    return re.sub(r"[^ -~À-ÏÑ-ÖØ-Ýß-ïñ-öø-ý]", lambda found: f"U+{ord(found[0]):04X}", text)


def latex(rows: Sequence[dict], caption: str) -> str:
    """A tabular for \\input, which needs no package."""
    columns = "".join("l" if isinstance(x, str) else "r" for x in rows[0].values())
    header, *body = [
        " & ".join(map(latex_cell, line)) + r" \\"
        for line in [list(rows[0]), *(list(row.values()) for row in rows)]
    ]
    lines = [rf"\begin{{tabular}}{{{columns}}}", r"\hline", header, r"\hline", *body, r"\hline"]
    return "\n".join([f"% {one_line(caption)}", *lines, r"\end{tabular}", ""])
