"""A picture of a labelled scan, from above and at a slant."""

import io

import numpy as np
from matplotlib import colormaps
from matplotlib.colors import to_rgba_array
from matplotlib.figure import Figure
from matplotlib.patches import Patch

_MOST_PIXELS = 900
# By code. Those of LAS look as usual: ground brown, vegetation green, buildings red, water blue.
_COLORS = (
    *("lightsteelblue", "darkgray", "tan", "greenyellow", "limegreen", "forestgreen", "crimson"),
    *("magenta", "gold", "dodgerblue", "saddlebrown", "dimgray", "pink", "darkorange", "yellow"),
    *("blueviolet", "cyan", "navy", "teal", "olive"),
)
_TURN, _TILT = np.radians(30), np.radians(55)


def preview_picture(
    points: np.ndarray, labels: np.ndarray, counts: np.ndarray, classes: dict[str, int], title: str
) -> bytes:
    """A PNG of a sample of points, up last, coloured by `labels`.

    Those index `classes`, which maps names to codes; the label after the last marks a point as
    kept. `counts` says how many points of the whole scan have each label.
    """
    class_names = [*classes, "kept as it was"]
    shares, shown = counts / counts.sum(), points.copy()
    # Without the far strays, which would shrink the scene to a dot.
    low, high = np.quantile(
        shown[:: 1 + len(shown) // 20_000], [0.01, 0.99], axis=0, method="nearest"
    )
    shown -= (low + high) / 2
    near = (abs(shown) <= (high - low).max()).all(axis=1)
    x, y, z = shown[near].T

    palette = np.vstack([_palette(list(classes.values())), [0, 0, 0]])
    shade = np.interp(z, np.array([low[2] - high[2], high[2] - low[2]]) / 2, [0.75, 1.0])
    colors = palette[labels[near]] * shade[:, None]
    across, away = _rotated(x, y, _TURN)
    upward, nearness = _rotated(away, z, -_TILT)

    figure = Figure(figsize=(12, 5.2), layout="constrained")
    views = (_paint(x, y, z, colors), _paint(across, upward, nearness, colors))
    for axes, view in zip(figure.subplots(1, 2, width_ratios=[1, 1.3]), views, strict=True):
        axes.imshow(view, origin="lower", interpolation="nearest")
        axes.set_axis_off()
    found = np.flatnonzero(shares)
    legend = figure.legend(
        [Patch(color=palette[label]) for label in found],
        [f"{class_names[label]} ({shares[label]:.1%})" for label in found],
        loc="outside right center",
        ncols=1 + len(found) // 22,
        frameon=False,
    )
    heading = figure.suptitle(title)
    for text in (heading, *legend.get_texts()):
        text.set_parse_math(False)
    stream = io.BytesIO()
    figure.savefig(stream, format="png", dpi=120, pil_kwargs={"compress_level": 2})
    return stream.getvalue()


def _palette(codes: list[int]) -> np.ndarray:
    if len(codes) > len(_COLORS):
        return colormaps["turbo"](np.linspace(0.05, 1, len(codes)))[:, :3]
    colors = to_rgba_array(_COLORS)[:, :3]
    return colors[codes] if all(0 <= code < len(colors) for code in codes) else colors[: len(codes)]


def _rotated(a: np.ndarray, b: np.ndarray, angle: float) -> tuple[np.ndarray, np.ndarray]:
    return a * np.cos(angle) - b * np.sin(angle), a * np.sin(angle) + b * np.cos(angle)


def _paint(x: np.ndarray, y: np.ndarray, nearness: np.ndarray, colors: np.ndarray) -> np.ndarray:
    """An image whose pixels show their nearest point, and are large enough to leave few gaps."""
    longest = max(np.ptp(x), np.ptp(y)) or 1.0
    pixel = max(np.sqrt(3.5 * np.ptp(x) * np.ptp(y) / len(x)), longest / _MOST_PIXELS)
    column, row = ((x - x.min()) / pixel).astype(int), ((y - y.min()) / pixel).astype(int)
    image = np.ones((row.max() + 1, column.max() + 1, 3))
    order = np.argsort(nearness)
    image[row[order], column[order]] = colors[order]
    return image
