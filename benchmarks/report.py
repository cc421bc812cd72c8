"""Turns measured rows into the table of docs/performance.md and the README's chart."""

import re
from pathlib import Path
from typing import TypedDict

from benchmarks.measure import Measurement


class Row(TypedDict):
    op: str
    input: str
    ours: Measurement
    rivals: dict[str, Measurement]
    baselines: dict[str, Measurement]
    wraps: bool


class Results(TypedDict):
    device_type: str
    machine: str
    versions: dict[str, str]
    clouds: str
    rows: list[Row]


def best_rival(row: Row) -> tuple[str, float] | None:
    """The fastest rival, and how many times faster we are."""
    if not row["rivals"]:
        return None
    name, fastest = min(row["rivals"].items(), key=lambda rival: rival[1]["milliseconds"])
    return name, fastest["milliseconds"] / row["ours"]["milliseconds"]


def table(results: Results) -> str:
    """Ops beside their rivals, and then wrappers beside what they wrap."""
    versions = ", ".join(f"{name} {version}" for name, version in results["versions"].items())
    lines = [f"{results['machine']}; {versions}; {results['clouds']} clouds."]
    for wraps, ratio in ((False, "speed-up"), (True, "cost")):
        if rows := [table_line(row) for row in results["rows"] if row["wraps"] == wraps]:
            header = f"| op | input | layerzoo, ms | others, ms | {ratio} |"
            lines += ["", header, "|---|---|---|---|---|", *rows]
    return "\n".join(lines) + "\n"


def table_line(row: Row) -> str:
    others = [*row["rivals"].items(), *row["baselines"].items()]
    listed = ", ".join(f"{name} {_cell(measurement)}" for name, measurement in others)
    ratio = f"{best[1]:.1f}×" if (best := best_rival(row)) else ""
    if row["wraps"]:
        (wrapped,) = row["baselines"].values()
        ratio = f"{row['ours']['milliseconds'] / wrapped['milliseconds']:.2f}×"
    return f"| {row['op']} | {row['input']} | **{_cell(row['ours'])}** | {listed} | {ratio} |"


def _cell(measurement: Measurement) -> str:
    time, memory = measurement["milliseconds"], measurement["megabytes"]
    text = f"{time:.3g}" if time < 100 else f"{time:.0f}"
    return text if memory is None or memory < 0.5 else f"{text} ({memory:.0f} MB)"


def update_page(page: Path, results: Results) -> None:
    """Replaces what stands between the page's markers for this type of device."""
    start, end = (f"<!-- {results['device_type']} table {edge} -->" for edge in ("start", "end"))
    text, found = re.subn(
        f"{start}.*{end}", lambda _: f"{start}\n{table(results)}{end}", page.read_text(), flags=re.S
    )
    if not found:
        raise SystemExit(f"{page} has no lines {start} and {end} to put the table between")
    page.write_text(text)


def draw_chart(path: Path, results: Results) -> None:
    from matplotlib.figure import Figure

    bars = [(row, *best) for row in results["rows"] if (best := best_rival(row))]
    figure = Figure(figsize=(9, 0.9 + 0.22 * len(bars)), layout="constrained")
    axes = figure.subplots()
    axes.barh(range(len(bars)), [ratio - 1 for _, _, ratio in bars], left=1)
    for line, (_, name, ratio) in enumerate(bars):
        axes.text(max(ratio, 1), line, f" {ratio:.1f}× {name}", fontsize=8, va="center")
    axes.set_yticks(range(len(bars)), [f"{row['op']}: {row['input']}" for row, _, _ in bars])
    axes.tick_params(labelsize=8)
    axes.set_xscale("log")
    axes.xaxis.set_major_formatter("{x:g}×")
    axes.set_xlim(right=6 * max(ratio for _, _, ratio in bars))
    axes.set_ylim(len(bars) - 0.4, -0.6)
    axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle(f"Speed-up over the fastest alternative measured, {results['machine']}")
    figure.savefig(path, dpi=110)
