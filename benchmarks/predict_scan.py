"""Times `layerzoo predict` from start to exit, on LAZ scans that it generates.

python benchmarks/predict_scan.py [CHECKPOINT [TILE]] --millions 10 100
"""

import argparse
import math
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import laspy
import numpy as np

_SIDE, _DENSITY = 100, 26  # metres, and points a square metre
_WRITTEN_AT_ONCE = 3_200_000


def generated_tile() -> laspy.LasData:
    """Rolling ground with houses and trees, in scan lines, with an airborne scanner's fields."""
    rng, count = np.random.default_rng(0), _SIDE * _SIDE * _DENSITY
    y = np.linspace(0, _SIDE, count)
    x = abs((np.arange(count) / 500 + rng.normal(0, 5e-4, count)) % 2 - 1) * _SIDE
    z = np.sin(x * 2 * np.pi / _SIDE) + np.cos(y * 2 * np.pi / _SIDE) + rng.normal(0, 0.03, count)
    house = (abs(x % 50 - 12) < 8) & (abs(y % 25 - 12) < 5)
    tree = (np.hypot(x % 50 - 36, y % 25 - 12) < 9) & (rng.random(count) < 0.7)
    z += house * (8 - 0.5 * abs(y % 25 - 12)) + tree * rng.uniform(2, 14, count)
    header = laspy.LasHeader(version="1.4", point_format=8)
    header.scales, header.offsets = np.full(3, 0.01), np.array([652_000.0, 6_862_000.0, 0.0])
    tile = laspy.LasData(header, laspy.ScaleAwarePointRecord.zeros(count, header=header))
    tile.X, tile.Y, tile.Z = (np.round(axis * 100).astype(np.int32) for axis in (x, y, z))
    tile.classification = np.select([house, tree], [6, 5], 2)
    tile.number_of_returns = returns = 1 + tree * rng.integers(3, size=count)
    tile.return_number = rng.integers(returns) + 1
    tile.intensity = rng.normal(1000 - 400 * tree, 200).clip(0).astype(np.uint16)
    tile.gps_time = 3e8 + np.cumsum(rng.exponential(2e-6, count))
    for name in ("red", "green", "blue", "nir"):
        tile[name] = rng.normal(110 + 40 * house, 12).clip(0, 255).astype(np.uint16) * 256
    return tile


def repeat_tile(tile: laspy.LasData, count: int, path: Path) -> None:
    """Write `count` points: copies of the tile side by side, in a square."""
    source, header = tile.points.array, tile.header
    width, depth = int(np.ptp(source["X"])), int(np.ptp(source["Y"]))
    copies = math.ceil(count / len(source))
    at_once = max(1, _WRITTEN_AT_ONCE // len(source))
    with laspy.open(path, "w", header=header) as writer:
        for first in range(0, copies, at_once):
            numbers = np.arange(first, min(first + at_once, copies))[:, None]
            row, column = np.divmod(numbers, math.ceil(math.sqrt(copies)))
            points = np.tile(source.view(np.uint8), (len(numbers), 1)).view(source.dtype)
            points["X"] += column * width
            points["Y"] += row * depth
            points = points.ravel()[: count - first * len(source)]
            writer.write_points(laspy.PackedPointRecord(points, header.point_format))


def untrained_checkpoint(path: Path) -> None:
    """The model and the preprocessing of the LiDAR recipe. Weights don't change the time."""
    from layerzoo import save_model
    from layerzoo.data.scenes.preprocessing import Preprocessing
    from layerzoo.data.scenes.scene import Layout
    from layerzoo.models import PointNeXt

    classes = {str(code): [code] for code in range(1, 7)}
    layout = Layout(["intensity", "return_number", "number_of_returns"], True, 0.05, 16.0, "z")
    mean, gain = [900, 1.2, 1.4, *[2.0] * 6], [1 / 300, 2, 1.4, *[0.5] * 6]
    stored = Preprocessing("classification", classes, layout, 6144, mean, gain).to_dict()
    shape = {"strides": (1, 4, 4, 4, 4), "radius": 0.09, "radius_scaling": 2.0}
    model = PointNeXt(6, in_features=9, task="segmentation", num_points=6144, **shape)  # type: ignore[arg-type]
    save_model(model, path, class_names=list(classes), preprocessing=stored)


def measure(command: list[str]) -> tuple[float, float, float]:
    """Seconds, and the most gigabytes on the host, in all its processes, and on the first GPU."""

    def total(*query: str) -> int:
        if not shutil.which(query[0]):
            return 0
        return sum(map(int, subprocess.run(query, capture_output=True).stdout.split()))

    def peak(*query: str) -> int:
        most = 0
        while process.returncode is None:
            most = max(most, total(*query))
            time.sleep(0.25)
        return most

    on_gpu = "nvidia-smi", "--id=0", "--query-gpu=memory.used", "--format=csv,noheader,nounits"
    before, start = total(*on_gpu), time.perf_counter()
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, start_new_session=True)
    with ThreadPoolExecutor() as pool:
        host = pool.submit(peak, "ps", "-o", "rss=", "-g", str(process.pid))
        gpu = pool.submit(peak, *on_gpu)
        try:
            process.wait()
        finally:
            seconds = time.perf_counter() - start
            process.terminate()
            status = process.wait()
    if status:
        raise SystemExit("layerzoo predict failed")
    return seconds, host.result() * 2**10 / 1e9, (gpu.result() - before) * 2**20 / 1e9


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", nargs="?", help="default: the LiDAR recipe's, untrained")
    parser.add_argument("tile", nargs="?", type=Path, help="a LAS or LAZ file to repeat")
    parser.add_argument("--millions", type=float, nargs="+", default=[10, 100])
    options = parser.parse_args()
    tile = laspy.read(options.tile) if options.tile else generated_tile()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        checkpoint, scan = options.checkpoint or folder / "model.ckpt", folder / "scan.laz"
        if not options.checkpoint:
            untrained_checkpoint(checkpoint)
        for millions in options.millions:
            repeat_tile(tile, round(millions * 1e6), scan)
            arguments = map(str, ["predict", checkpoint, scan, "--out", folder / "out"])
            seconds, host, gpu = measure([sys.executable, "-m", "layerzoo", *arguments])
            print(
                f"{millions:g} million points: {seconds:.1f} s, {host:.2f} GB on the host, "
                f"{gpu:.2f} GB on the GPU",
                flush=True,
            )


if __name__ == "__main__":
    main()
