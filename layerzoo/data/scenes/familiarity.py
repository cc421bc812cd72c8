"""How a scan differs from the training files: put right where that is certain, and said."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from layerzoo.data.scenes.preprocessing import FEATURE_LIMIT, Preprocessing
from layerzoo.data.scenes.scan import Scan
from layerzoo.data.scenes.scene import Scene
from layerzoo.data.scenes.terrain import HEIGHT_UNIT

_COLORS = ("red", "green", "blue", "r", "g", "b")
_WHITES = {1: "from 0 to 1", 255: "of 8 bits", 65535: "of 16 bits"}
# Less than this says nothing about a scan.
_FEW_POINTS, _FEW_BLOCKS, _FEW_CROPS = 100, 16, 100
# Feet for metres make a scan 10.8 times as sparse.
_DENSITY_FACTOR = 6
_SPARSE_SHARE = 0.02
# Scans have a tenth of their points within this height, in crops, of the ground that we find.
_NEAR_GROUND, _GROUND_SHARE = 1 / 8, 0.1


@dataclass(frozen=True)
class FieldRanges:
    """Of each field that is a feature, from a sample. NaN where a field has no values."""

    points: int
    median: list[float]
    highest: list[float]

    @classmethod
    def of(cls, sample: np.ndarray) -> "FieldRanges":
        columns = [column[np.isfinite(column)] for column in sample.T]
        median = [float(np.median(values)) if len(values) else math.nan for values in columns]
        highest = [float(values.max()) if len(values) else math.nan for values in columns]
        return cls(len(sample), median, highest)


def with_color_depth(trained: Preprocessing, ranges: FieldRanges) -> tuple[Preprocessing, str]:
    """The preprocessing for a scan whose colours have another depth, and a note; else as it is."""
    mean, gain = list(trained.feature_mean), list(trained.feature_gain)
    names = trained.layout.features
    colors = [i for i, name in enumerate(names) if name.lower() in _COLORS and gain[i]]
    if len(colors) < 3 or not all(ranges.highest[i] > 0 for i in colors):
        return trained, ""
    theirs = _white(max(mean[i] for i in colors))
    ours = _white(max(ranges.highest[i] for i in colors))
    if ours == theirs:
        return trained, ""
    for channel in colors:
        mean[channel] *= ours / theirs
        gain[channel] *= theirs / ours
    note = f"its colours {_WHITES[ours]} are read as colours {_WHITES[theirs]}, as in training"
    return replace(trained, feature_mean=mean, feature_gain=gain), note


def field_notes(trained: Preprocessing, ranges: FieldRanges) -> Iterator[str]:
    settings = trained.layout.features, trained.feature_mean, trained.feature_gain
    for name, mean, gain, median, highest in zip(
        *settings, ranges.median, ranges.highest, strict=False
    ):
        # In a coarser unit, or left empty, a field huddles near 0, only a few deviations away.
        huddles = ranges.points >= _FEW_POINTS and highest < mean / 2 and mean * gain > 0.5
        if gain and math.isnan(median):
            yield f"{name} has no values, so labels may be poor"
        elif huddles or abs(median - mean) * gain >= FEATURE_LIMIT:
            yield (
                f"{name} is far outside its range in training (about {median:.4g}, not "
                f"{mean:.4g}), so labels may be poor; check its unit"
            )


def density_notes(trained: Preprocessing, scan: Scan) -> Iterator[str]:
    side, usual = trained.layout.crop_size, trained.crop_points
    advice = "check that the scan has the units and the up axis of the training files"
    # Crops overlap by half, so four hold each point. Each costs the same, however empty it is.
    crops = scan.crops()
    held = 4 * sum(chunk.record_count for chunk in scan.chunks) / crops
    if not trained.packed and crops > _FEW_CROPS and held < trained.num_points * _SPARSE_SHARE:
        yield (
            f"a crop of side {side:g} holds about {held:.0f} of this scan's points where the model "
            f"takes {trained.num_points}, so labelling is slow and may be poor; {advice}"
        )
    elif usual:
        typical = scan.points_in_a_crop()
        sparse = typical < usual / _DENSITY_FACTOR and scan.occupied_blocks() >= _FEW_BLOCKS
        if sparse or typical > usual * _DENSITY_FACTOR:
            yield (
                f"a crop of side {side:g} holds about {typical:.0f} of this scan's points and held "
                f"{usual:.0f} in training, so labels may be poor; {advice}"
            )


def ground_notes(trained: Preprocessing, scene: Scene) -> Iterator[str]:
    if not trained.layout.heights or len(scene.points) < _FEW_POINTS:
        return
    heights = scene.features[:: 1 + len(scene.points) // 10_000, -1].cpu().numpy()
    low, median = np.quantile(heights, [_GROUND_SHARE, 0.5])
    unusual = (median - trained.feature_mean[-1]) * trained.feature_gain[-1] > 1
    if unusual and low > math.asinh(_NEAR_GROUND / HEIGHT_UNIT):
        yield (
            "nearly all points lie far above the lowest ones, unlike in training, so labels may be "
            "poor; remove noise below the ground or flag it as withheld, and check that "
            f"{trained.layout.up_axis} points up"
        )


def _white(value: float) -> int:
    return next((white for white in _WHITES if value <= white), max(_WHITES))
