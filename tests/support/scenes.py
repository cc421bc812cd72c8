"""Generated airborne scans: rolling ground with houses and trees, in map coordinates."""

import numpy as np

from layerzoo import io
from layerzoo.data.scenes import chunks, shelf, tiling

ORIGIN = np.array([652_000.0, 6_862_000.0, 40.0])
GROUND, TREE, HOUSE, NOISE = 2, 5, 6, 7
SMALL_SCENES = (
    "data=scenes",
    "data.classes={ground: [2], tree: [5, 4], house: [6]}",
    "data.features=[intensity,user_data]",
    "data.voxel_size=0.5",
    "data.crop_size=12",
    "data.num_points=192",
    "data.samples_per_epoch=16",
    "data.num_workers=0",
)
SMALL_SEGMENTER = (
    *SMALL_SCENES,
    "model=pointnext",
    "model.width=16",
    "model.strides=[1,4]",
    "model.radius=0.3",
    "model.k=8",
    "loss.weight=balanced",
)


def village(seed, side=30.0, density=2.0):
    """A square of `side` metres with `density` points a square metre, a few of them noise."""
    rng = np.random.default_rng(seed)
    count = int(side * side * density)
    xy = rng.uniform(0, side, (count, 2))

    def terrain(at):
        return 0.05 * at[..., 0] + 0.8 * np.sin(at[..., 1] / 9 + seed)

    z = terrain(xy) + rng.normal(0, 0.03, count)
    codes = np.full(count, GROUND, np.uint8)
    plots = np.arange(7.5, side, 15)
    for number, plot in enumerate(np.stack(np.meshgrid(plots, plots), -1).reshape(-1, 2)):
        centre = plot + rng.uniform(-2, 2, 2)
        offset = xy - centre
        if number % 2 if number < 2 else rng.random() < 0.5:
            angle = rng.uniform(0, np.pi)
            along, across = abs(offset @ [[np.cos(angle), -np.sin(angle)],
                                          [np.sin(angle), np.cos(angle)]]).T  # fmt: skip
            inside = (along < rng.uniform(4, 5.5)) & (across < 3.5)
            z[inside] = terrain(centre) + rng.uniform(5, 8) - 0.6 * across[inside]
            codes[inside] = HOUSE
        else:
            radius = rng.uniform(3, 5)
            depth = radius**2 - (offset**2).sum(axis=1)
            inside = (depth > 0) & (rng.random(count) < 0.8)
            crown = np.sqrt(depth[inside]) * rng.triangular(-1, 1, 1, inside.sum())
            z[inside] += rng.uniform(6, 9) + crown
            codes[inside] = TREE
    noise = rng.choice(count, 5, replace=False)
    z[noise] += 15
    codes[noise] = NOISE
    fields = {
        "classification": codes,
        "intensity": rng.normal(900 - 250.0 * (codes == TREE), 150).clip(0).astype(np.uint16),
        "user_data": np.full(count, 3, np.uint8),
    }
    return io.PointCloud(np.column_stack([xy, z]).round(2) + ORIGIN, fields)


def write_villages(root, suffix=".laz", **counts):
    """Files such as root/train/0.laz, `counts` of them in each folder."""
    seed = 0
    for split, count in counts.items():
        for number in range(count):
            io.write(root / split / f"{number}{suffix}", village(seed))
            seed += 1
    return root


def small_tiles(monkeypatch, chunk, tile, memory=0):
    """Makes a small scan go the way of a large one: many chunks and tiles, kept on disk."""
    monkeypatch.setattr(chunks, "CHUNK_POINTS", chunk)
    monkeypatch.setattr(tiling, "TILE_POINTS", tile)
    monkeypatch.setattr(tiling, "_FEWEST_POINTS", 1)
    monkeypatch.setattr(shelf, "_BYTES_IN_MEMORY", memory)
