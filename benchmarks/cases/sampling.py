"""Farthest point sampling of each kind of cloud."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from benchmarks.case import Call, Case, Setup
from layerzoo.ops import farthest_point_sample
from layerzoo.reference import farthest_point_sample as reference

COUNTS = {"objects": 512, "tiles": 6000, "sweep": 30847, "scan": 16384}
# The fastest of 3, 5, 7 and 9 on each cloud.
FPSAMPLE_HEIGHTS = {"objects": 3, "sweep": 7}


def with_fpsample(points: Tensor, count: int, height: int) -> Call:
    from fpsample import bucket_fps_kdline_sampling

    return lambda: [bucket_fps_kdline_sampling(cloud, count, height, 0) for cloud in points.numpy()]


def with_torch_fps(points: Tensor, count: int) -> Call:
    from torch_fps import farthest_point_sampling

    valid = points.new_ones(points.shape[:2], dtype=torch.bool)
    return lambda: farthest_point_sampling(points, valid, count, random_start=False, validate=False)


def with_torchbvh(points: Tensor, count: int) -> Call:
    from torchbvh import fps

    return lambda: fps(points, count)


def check(points: Tensor, count: int) -> None:
    """The plain loop is slow, so it checks the first samples, and the CPU's method all of them."""
    index = farthest_point_sample(points, count)
    torch.testing.assert_close(index[:, :256], reference.farthest_point_sample(points, 256))
    torch.testing.assert_close(index.cpu(), farthest_point_sample(points.cpu(), count))


def cases(setup: Setup) -> Iterator[Case]:
    on_cpu = setup.device.type == "cpu"
    for name in FPSAMPLE_HEIGHTS if on_cpu else COUNTS:
        points, count = setup.clouds(name), COUNTS[name]
        rivals: dict[str, Callable[[], Call]] = {}
        if on_cpu:
            rivals["fpsample"] = partial(with_fpsample, points, count, FPSAMPLE_HEIGHTS[name])
        else:
            rivals["torchbvh"] = partial(with_torchbvh, points, count)
            if name in ("objects", "tiles"):  # it measures every pair, on one multiprocessor
                rivals["torch-fps"] = partial(with_torch_fps, points, count)
        yield Case(
            "farthest_point_sample",
            f"{name}, {count} samples",
            partial(farthest_point_sample, points, count),
            partial(check, points, count),
            rivals,
        )
