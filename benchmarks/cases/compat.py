"""Each adapter of layerzoo.compat beside the op beneath it."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from benchmarks.case import Call, Case, Setup, agrees_with
from benchmarks.cases.search import BALL_SLOTS, BALLS, K
from layerzoo import ops
from layerzoo.compat import chamfer, pointnet2_ops, pytorch3d, torch_cluster

CHANNELS = 128


def cases(setup: Setup) -> Iterator[Case]:
    for name in ("objects", "tiles") if setup.device.type == "cuda" else ("objects",):
        points = setup.clouds(name)
        step, radius = BALLS[name]
        centres = points[:, ::step].contiguous()
        for family in (pointnet2_rows, pytorch3d_rows, torch_cluster_rows, chamfer_rows):
            for function, adapter, op, convert in family(points, centres, radius):
                check = agrees_with(adapter, partial(converted, op, convert))
                beneath = {"op beneath": op}
                yield Case(f"compat {function}", name, adapter, check, {}, beneath, wraps=True)


# A name, the adapter, the op beneath it, and what makes the op's result the adapter's.
Rows = Iterator[tuple[str, Call, Call, Callable[[Any], Any]]]


def converted(op: Call, convert: Callable[[Any], Any]) -> Any:
    return convert(op())


def pointnet2_rows(points: Tensor, centres: Tensor, radius: float) -> Rows:
    clouds, size, _ = points.shape
    count = centres.shape[1]
    yield (
        "furthest_point_sample",
        partial(pointnet2_ops.furthest_point_sample, points, count),
        partial(ops.farthest_point_sample, points, count),
        Tensor.int,
    )
    ball_query = partial(pointnet2_ops.ball_query, radius, BALL_SLOTS, points, centres)
    yield (
        "pointnet2 ball_query",
        ball_query,
        partial(ops.ball_query, centres, points, radius, BALL_SLOTS),
        lambda found: found.index.where(found.index >= 0, found.index[..., :1]).int(),
    )
    three_nn = partial(pointnet2_ops.three_nn, points, centres)
    yield (
        "three_nn",
        three_nn,
        partial(ops.knn, points, centres, 3),
        lambda found: (found.squared_distance.sqrt(), found.index.int()),
    )

    features, balls = points.new_empty(clouds, CHANNELS, size).normal_(), ball_query()
    fill = partial(ops.neighbor_fill, features, features[:, :0], features[:, :0])
    yield (
        "gather_operation",
        partial(pointnet2_ops.gather_operation, features, balls[..., 0].contiguous()),
        partial(fill, balls[..., :1] + 1),
        lambda maps: maps[0],
    )
    yield (
        "grouping_operation",
        partial(pointnet2_ops.grouping_operation, features, balls),
        partial(fill, balls + 1),
        lambda maps: maps[0].unflatten(2, (count, BALL_SLOTS)),
    )
    coarse, (weight, idx) = features[..., :count].contiguous(), three_nn()
    yield (
        "three_interpolate",
        partial(pointnet2_ops.three_interpolate, coarse, idx, weight),
        partial(ops.reduce_neighbors, coarse.mT.contiguous(), idx, "sum", weights=weight),
        lambda summed: summed.mT,
    )


def pytorch3d_rows(points: Tensor, centres: Tensor, radius: float) -> Rows:
    knn = partial(ops.knn, points, points, K)
    yield (
        "knn_points",
        partial(pytorch3d.knn_points, points, points, K=K),
        knn,
        lambda found: (found.squared_distance, found.index, None),
    )
    features, index = points.new_empty(*points.shape[:2], CHANNELS).normal_(), knn().index
    yield (
        "knn_gather",
        partial(pytorch3d.knn_gather, features, index),
        partial(ops.gather_neighbors, features, index),
        lambda gathered: gathered,
    )

    def balls_and_their_points() -> tuple[Tensor, ...]:
        index, distance = ops.ball_query(centres, points, radius, BALL_SLOTS)
        return distance, index, ops.gather_neighbors(points, index)

    yield (
        "pytorch3d ball_query",
        partial(pytorch3d.ball_query, centres, points, K=BALL_SLOTS, radius=radius),
        balls_and_their_points,
        lambda found: (found[0].where(found[1] >= 0, 0), *found[1:]),
    )
    yield (
        "sample_farthest_points",
        partial(pytorch3d.sample_farthest_points, points, K=centres.shape[1]),
        partial(ops.farthest_point_sample, points, centres.shape[1]),
        lambda index: (ops.gather_neighbors(points, index), index),
    )
    yield (
        "pytorch3d chamfer_distance",
        partial(pytorch3d.chamfer_distance, points, centres),
        partial(ops.chamfer_distance, points, centres),
        lambda loss: (loss, None),
    )


def torch_cluster_rows(points: Tensor, centres: Tensor, radius: float) -> Rows:
    """The length of these results must reach the host, so the op is followed by a wait."""
    clouds, size, _ = points.shape
    numbers = torch.arange(clouds, device=points.device)
    x, y = points.flatten(0, 1), centres.flatten(0, 1)
    batch_x, batch_y = (numbers.repeat_interleave(len(rows) // clouds) for rows in (x, y))

    def awaited(op: Call) -> Call:
        def call() -> Any:
            result = op()
            if points.is_cuda:
                torch.cuda.current_stream().synchronize()
            return result

        return call

    def edges(found: ops.Neighbors) -> Tensor:
        cloud, query, slot = (found.index >= 0).nonzero().T
        queries = found.index.shape[1]
        return torch.stack(
            [cloud * queries + query, cloud * size + found.index[cloud, query, slot]]
        )

    yield (
        "knn_graph",
        partial(torch_cluster.knn_graph, x, K, batch_x),
        awaited(partial(ops.knn, points, points, K, exclude_self=True)),
        lambda found: edges(found).flip(0),
    )
    yield (
        "radius",
        partial(torch_cluster.radius, x, y, radius, batch_x, batch_y, BALL_SLOTS),
        awaited(partial(ops.ball_query, centres, points, radius, BALL_SLOTS)),
        edges,
    )
    yield (
        "fps",
        partial(torch_cluster.fps, x, batch_x, len(y) / len(x), random_start=False),
        awaited(partial(ops.farthest_point_sample, points, centres.shape[1])),
        lambda index: (index + numbers.unsqueeze(1) * size).flatten(),
    )


def chamfer_rows(points: Tensor, centres: Tensor, radius: float) -> Rows:
    yield (
        "chamfer_3DDist",
        partial(chamfer.chamfer_3DDist(), points, centres),
        lambda: (ops.knn(points, centres, 1), ops.knn(centres, points, 1)),
        lambda both: (
            *(found.squared_distance[..., 0] for found in both),
            *(found.index[..., 0].int() for found in both),
        ),
    )
