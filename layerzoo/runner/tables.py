"""A comparison of runs as text, CSV, Markdown or LaTeX."""

import re
from typing import Any

from layerzoo.runner.comparison import Figure, Row
from layerzoo.storage import csv_text

_COSTS = {
    "parameters": ("parameters", ",.0f"),
    "step_time_ms": ("step (ms)", ".2f"),
    "peak_memory_mb": ("memory (MB)", ".0f"),
}
_MARKDOWN = re.compile(r"[\\|*`<>\[\]&~$]|(?<![^\W_])_|_(?![^\W_])")
_LATEX = {
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "±": r"$\pm$",
}


def as_text(rows: list[Row]) -> str:
    return "".join("  ".join(line).rstrip() + "\n" for line in _aligned(_cells(rows), rows))


def as_markdown(rows: list[Row]) -> str:
    escaped = [[_MARKDOWN.sub(r"\\\g<0>", cell) for cell in line] for line in _cells(rows)]
    header, *body = _aligned(escaped, rows)
    left = len(rows[0].settings)
    rule = ["-" * (len(cell) - 1) + ("-" if i < left else ":") for i, cell in enumerate(header)]
    return "".join(f"| {' | '.join(line)} |\n" for line in (header, rule, *body))


def as_latex(rows: list[Row]) -> str:
    def escape(cell: str) -> str:
        return re.sub(
            r"[\\~^±<>|\[&%$#_{}]", lambda sign: _LATEX.get(sign[0], f"\\{sign[0]}"), cell
        )

    cells = _cells(rows)
    header, *body = (" & ".join(map(escape, line)) + r" \\" for line in cells)
    columns = ("l" * len(rows[0].settings)).ljust(len(cells[0]), "r")
    lines = [rf"\begin{{tabular}}{{{columns}}}", r"\hline", header, r"\hline", *body, r"\hline"]
    return "\n".join([*lines, r"\end{tabular}", ""])


def as_csv(rows: list[Row]) -> str:
    """Unrounded, with the mean and the deviation in columns of their own."""
    names = _figure_names(rows)
    titles = (name + end for name in names for end in ("", "_std"))
    lines: list[list[Any]] = [[*rows[0].settings, "runs", *titles]]
    for row in rows:
        figures = (row.figures.get(name) for name in names)
        numbers = (x for f in figures for x in ((f.mean, f.deviation) if f else (None, None)))
        lines.append([*row.settings.values(), row.runs, *numbers])
    return csv_text(lines)


FORMATS = {"text": as_text, "csv": as_csv, "markdown": as_markdown, "latex": as_latex}


def _figure_names(rows: list[Row]) -> list[str]:
    names = dict.fromkeys(name for row in rows for name in row.figures)
    return sorted(names, key=lambda name: name in _COSTS)


def _cells(rows: list[Row]) -> list[list[str]]:
    names = _figure_names(rows)
    titles = (_COSTS[name][0] if name in _COSTS else name.replace("_", " ") for name in names)
    body = (
        [*row.settings.values(), str(row.runs), *(_cell(n, row.figures.get(n)) for n in names)]
        for row in rows
    )
    lines = [[*rows[0].settings, "runs", *titles], *body]
    return [[re.sub(r"[\x00-\x1f]+", " ", cell) for cell in line] for line in lines]


def _cell(name: str, figure: Figure | None) -> str:
    if figure is None:
        return "-"
    if name in _COSTS:
        return format(figure.mean, _COSTS[name][1])
    style = ".2e" if 0 < abs(figure.mean) < 0.001 else ".4f"
    spread = "" if figure.deviation is None else f" ± {figure.deviation:{style}}"
    return f"{figure.mean:{style}}{spread}"


def _aligned(cells: list[list[str]], rows: list[Row]) -> list[list[str]]:
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    left = len(rows[0].settings)
    return [
        [
            cell.ljust(widths[i]) if i < left else cell.rjust(widths[i])
            for i, cell in enumerate(line)
        ]
        for line in cells
    ]
