"""Times `layerzoo predict` on scans of several sizes, made by repeating one LAS or LAZ tile.

python benchmarks/predict_scan.py CHECKPOINT TILE --millions 2.5 10
"""

import argparse
import math
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import laspy


def repeat_tile(tile: Path, count: int, path: Path) -> None:
    """Write `count` points: copies of the tile side by side, in a square."""
    source = laspy.read(tile)
    x, y = source.X.copy(), source.Y.copy()
    width, depth = int(x.max() - x.min()), int(y.max() - y.min())
    copies = math.ceil(count / len(source))
    with laspy.open(path, "w", header=source.header) as writer:
        for copy in range(copies):
            row, column = divmod(copy, math.ceil(math.sqrt(copies)))
            source.X, source.Y = x + column * width, y + row * depth
            writer.write_points(source.points[: count - copy * len(source)])


def measure(command: list[str]) -> tuple[float, float]:
    """Seconds from start to exit, and peak resident gigabytes."""
    start = time.perf_counter()
    _, status, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)
    if status:
        raise SystemExit("layerzoo predict failed")
    unit = 1 if sys.platform == "darwin" else 1024
    return time.perf_counter() - start, usage.ru_maxrss * unit / 1e9


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint")
    parser.add_argument("tile", type=Path)
    parser.add_argument("--millions", type=float, nargs="+", default=[2.5, 10])
    options = parser.parse_args()
    for millions in options.millions:
        with tempfile.TemporaryDirectory() as folder:
            scan = Path(folder) / "scan.laz"
            repeat_tile(options.tile, round(millions * 1e6), scan)
            command = [
                "layerzoo",
                "predict",
                options.checkpoint,
                str(scan),
                "--out",
                f"{folder}/out",
            ]
            seconds, gigabytes = measure(command)
        print(f"{millions:g} million points: {seconds:.1f} s, {gigabytes:.2f} GB", flush=True)


if __name__ == "__main__":
    main()
