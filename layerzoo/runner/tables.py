"""A comparison of runs as text, CSV, Markdown or LaTeX."""

import re
from statistics import mean, stdev
from typing import Any

from layerzoo.runner.comparison import COSTS, Row
from layerzoo.storage import csv_text

_MARKDOWN = re.compile(r"[\\|*`<>\[\]&~$]|(?<![^\W_])_|_(?![^\W_])")
_LATEX_SIGNS = {
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "±": r"$\pm$",
}
_LATEX = str.maketrans(_LATEX_SIGNS | {sign: f"\\{sign}" for sign in "&%$#_{}"})


def as_text(rows: list[Row]) -> str:
    return "".join("  ".join(line).rstrip() + "\n" for line in _aligned(_cells(rows), rows))


def as_markdown(rows: list[Row]) -> str:
    escaped = [[_MARKDOWN.sub(r"\\\g<0>", cell) for cell in line] for line in _cells(rows)]
    header, *body = _aligned(escaped, rows)
    left = len(rows[0].settings)
    rule = ["-" * (len(cell) - 1) + ("-" if i < left else ":") for i, cell in enumerate(header)]
    return "".join(f"| {' | '.join(line)} |\n" for line in (header, rule, *body))


def as_latex(rows: list[Row]) -> str:
    cells = _cells(rows)
    header, *body = (" & ".join(cell.translate(_LATEX) for cell in line) + r" \\" for line in cells)
    columns = ("l" * len(rows[0].settings)).ljust(len(cells[0]), "r")
    lines = [rf"\begin{{tabular}}{{{columns}}}", r"\hline", header, r"\hline", *body, r"\hline"]
    return "\n".join([*lines, r"\end{tabular}", ""])


def as_csv(rows: list[Row]) -> str:
    """Unrounded, with the mean and the deviation in columns of their own."""
    names = _figure_names(rows)
    titles = (name + end for name in names for end in ("", "_std"))
    lines: list[list[Any]] = [[*rows[0].settings, "runs", *titles]]
    for row in rows:
        numbers = (x for name in names for x in _spread(row.figures.get(name, [])))
        lines.append([*row.settings.values(), row.runs, *numbers])
    return csv_text(lines)


def _figure_names(rows: list[Row]) -> list[str]:
    names = dict.fromkeys(name for row in rows for name in row.figures)
    return sorted(names, key=lambda name: name in COSTS)


def _cells(rows: list[Row]) -> list[list[str]]:
    names = _figure_names(rows)
    titles = (COSTS[name][0] if name in COSTS else name.replace("_", " ") for name in names)
    body = (
        [*row.settings.values(), str(row.runs), *(_cell(n, row.figures.get(n)) for n in names)]
        for row in rows
    )
    lines = [[*rows[0].settings, "runs", *titles], *body]
    return [[re.sub(r"[\x00-\x1f]+", " ", cell) for cell in line] for line in lines]


def _spread(values: list[float]) -> tuple[float | None, float | None]:
    """The mean and the sample standard deviation, where there are values enough."""
    return mean(values) if values else None, stdev(values) if len(values) > 1 else None


def _cell(name: str, values: list[float] | None) -> str:
    centre, deviation = _spread(values or [])
    if centre is None:
        return "-"
    if name in COSTS:
        return format(centre, COSTS[name][1])
    style = ".2e" if 0 < abs(centre) < 0.001 else ".4f"
    return " ± ".join(format(x, style) for x in (centre, deviation) if x is not None)


def _aligned(cells: list[list[str]], rows: list[Row]) -> list[tuple[str, ...]]:
    columns = []
    for number, column in enumerate(zip(*cells, strict=True)):
        pad = str.ljust if number < len(rows[0].settings) else str.rjust
        columns.append([pad(cell, max(map(len, column))) for cell in column])
    return list(zip(*columns, strict=True))
