"""knn and ball_query in three dimensions: on each kind of cloud, at scale, on awkward clouds."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.case import Call, Case, Setup
from layerzoo.ops import Neighbors, ball_query, knn
from layerzoo.reference import knn as reference

K = 16
BALL_SLOTS = 32
# The step from one centre to the next, and the radius.
BALLS = {"objects": (2, 0.2), "tiles": (4, 1.5), "sweep": (4, 0.4), "scan": (4, 0.15)}

Rivals = Mapping[str, Callable[[], Call]]


def with_pykdtree(points: Tensor) -> Call:
    from pykdtree.kdtree import KDTree

    return lambda: [KDTree(cloud).query(cloud, K, sqr_dists=True) for cloud in points.numpy()]


def with_flashlib(points: Tensor) -> Call:
    from flashlib import flash_knn

    return lambda: flash_knn(points, points, K)


def with_torchbvh(points: Tensor) -> Call:
    from torchbvh import BVH

    def search() -> tuple[Tensor, Tensor]:
        with BVH(points) as tree:
            return tree.knn(points, K)

    return search


def check(
    ours: Callable[[], Neighbors], expected: Callable[[Tensor], reference.Pair], query: Tensor
) -> None:
    """The reference measures every pair, so it gets a sample of the queries."""
    rows = slice(None, None, 1 + query.shape[1] // 32)
    found = tuple(part[:, rows] for part in ours())
    torch.testing.assert_close(found, expected(query[:, rows]), rtol=0, atol=0)


def knn_case(name: str, query: Tensor, points: Tensor, rivals: Rivals | None = None) -> Case:
    ours = partial(knn, query, points, K)
    expected = partial(reference.knn, points=points, k=K)
    return Case("knn", f"{name}, k={K}", ours, partial(check, ours, expected, query), rivals or {})


def ball_case(name: str, query: Tensor, points: Tensor, radius: float) -> Case:
    ours = partial(ball_query, query.contiguous(), points, radius, BALL_SLOTS)
    expected = partial(
        reference.ball_query, points=points, radius=radius, k=BALL_SLOTS, by_index=True
    )
    label = f"{name}, r={radius:.2g}, first {BALL_SLOTS}"
    return Case("ball_query", label, ours, partial(check, ours, expected, query))


def awkward_clouds(cube: Tensor) -> Iterator[tuple[str, Tensor, Tensor]]:
    """Names, queries and points."""
    half = cube[:, ::2]
    for name, points in {
        "all equal": torch.ones_like(cube),
        "half duplicates": torch.cat([half, half], dim=1),
        "a plane": F.pad(cube[..., :2], (0, 1)),
        "a line": F.pad(cube[..., :1], (0, 2)),
        "one far outlier": torch.cat([cube[:, 1:], cube[:, :1] + 1e6], dim=1),
        "sorted": cube[:, cube[0, :, 0].argsort()],
    }.items():
        yield name, points, points
    yield "far queries", 100 * F.normalize(cube - 0.5, dim=2), cube


def cube_cases(count: int, device: torch.device, *, awkward: bool) -> Iterator[Case]:
    cube = torch.rand(1, count, 3, device=device)
    radius = (10 / count) ** (1 / 3)  # holds about 40 points
    clouds = [("in a cube", cube, cube), *(awkward_clouds(cube) if awkward else ())]
    for name, query, points in clouds:
        yield knn_case(f"{count:,} points, {name}", query, points)
        yield ball_case(f"{count:,} points, {name}", query[:, ::4], points, radius)
    if awkward:
        yield ball_case(f"{count:,} points, all inside", cube[:, ::4], cube, 10.0)


def cases(setup: Setup) -> Iterator[Case]:
    on_cpu = setup.device.type == "cpu"
    for name in ("objects", "sweep") if on_cpu else BALLS:
        points = setup.clouds(name)
        peers = {"pykdtree": with_pykdtree} if on_cpu else {"torchbvh": with_torchbvh}
        if name == "objects" and not on_cpu:  # it measures every pair
            peers["flashlib"] = with_flashlib
        rivals = {peer: partial(build, points) for peer, build in peers.items()}
        yield knn_case(name, points, points, rivals)
        step, radius = BALLS[name]
        yield ball_case(f"{name}, 1 centre in {step}", points[:, ::step], points, radius)
    if not on_cpu:
        for count in (100_000, 1_000_000, 10_000_000):
            yield from cube_cases(count, setup.device, awkward=count == 1_000_000)
