"""A small call of each op, as a function of one (2, 4, 3) tensor."""

import torch

from layerzoo import ops
from layerzoo.ops._layer_norm import add_layer_norm, layer_norm_add
from layerzoo.ops.channel_sum import sum_channels

INDEX = torch.tensor([[[0, 2], [1, -1]], [[-1, -1], [2, 2]]])
CLOUD = torch.arange(24.0).view(2, 4, 3).square().sin()
LABELS = torch.tensor([[0, 2, 1, 1], [1, -100, 0, 2]])
LENGTHS = torch.tensor([4, 3])
GROUPS = torch.tensor([2, 0, -1, 2, 2, 0, 3, 0])


def like(x):
    return CLOUD.to(x.device, x.dtype)


def index(x):
    return INDEX.to(x.device)


def lengths(x):
    return LENGTHS.to(x.device)


def rows(x):
    return x.flatten(0, 1)


def offsets(x, *names):
    return dict.fromkeys(names or ["offsets"], torch.tensor([0, 5, 5, 8], device=x.device))


def packed_loss(loss):
    return lambda x: loss(rows(x), rows(like(x)), **offsets(x, "x_offsets", "y_offsets"))


def grouped(x):
    return x.flatten(0, 1), GROUPS.to(x.device), 4


CALLS = {
    "neighbor_fill": lambda x: ops.neighbor_fill(x, like(x), x, index(x) + 1)[0],
    "knn": lambda x: ops.knn(like(x), x, 2, lengths=lengths(x)).squared_distance,
    "knn_of_features": lambda x: ops.knn(x.repeat(1, 1, 3), x.repeat(1, 1, 3).cos(), 2)[1],
    "ball_query": lambda x: ops.ball_query(x, like(x), 100, 2).squared_distance,
    "farthest_point_sample": lambda x: ops.gather_neighbors(x, ops.farthest_point_sample(x, 2)),
    "gather_neighbors": lambda x: ops.gather_neighbors(x, index(x)),
    "max_neighbors": lambda x: ops.reduce_neighbors(x, index(x)),
    "mean_neighbors": lambda x: ops.reduce_neighbors(x, index(x), "mean"),
    "sum_neighbors": lambda x: ops.reduce_neighbors(x, index(x), "sum", weights=x[:, :2, :2]),
    "sum_channels": lambda x: sum_channels(x, index(x), x[:, :2, :2]),
    "reduce_segments": lambda x: ops.reduce_segments(
        x.flatten(0, 1), GROUPS[[1, 0, 6]].to(x.device)
    ),
    "reduce_by_index": lambda x: ops.reduce_by_index(*grouped(x), "mean"),
    "softmax_by_index": lambda x: ops.softmax_by_index(*grouped(x)),
    "convolve_neighbors": lambda x: ops.convolve_neighbors(x, index(x), x[:, :3].cos()),
    "voxelize": lambda x: ops.voxelize(like(x)[0], 1.0, capacity=4).pool(x[0]),
    "interpolate": lambda x: ops.interpolate(like(x), x, x),
    "quadratic_loss": lambda x: ops.quadratic_loss(x),
    "cross_entropy": lambda x: ops.cross_entropy(x, LABELS.to(x.device), focal_gamma=2),
    "lovasz_softmax": lambda x: ops.lovasz_softmax(x, LABELS.to(x.device)),
    "chamfer_distance": lambda x: ops.chamfer_distance(x, like(x), x_lengths=lengths(x)),
    "earth_movers_distance": lambda x: ops.earth_movers_distance(like(x), x),
    "sinkhorn_divergence": lambda x: ops.sinkhorn_divergence(like(x), x),
    "packed_knn": lambda x: ops.knn(rows(like(x)), rows(x), 2, **offsets(x))[1],
    "packed_knn_of_features": lambda x: ops.knn(
        rows(x).repeat(1, 3), rows(x).repeat(1, 3).cos(), 2, **offsets(x)
    )[1],
    "packed_sample": lambda x: ops.gather_neighbors(
        rows(x), ops.farthest_point_sample(rows(x), 2, **offsets(x))
    ),
    "packed_chamfer": packed_loss(ops.chamfer_distance),
    "packed_sinkhorn": packed_loss(ops.sinkhorn_divergence),
}


def positions(x):
    return torch.arange(len(x), device=x.device)


# Ops with no float64 kernel, each as a function of one float32 (8, 48) tensor on a GPU.
GPU_CALLS = {
    "lovasz": lambda x: ops.lovasz_softmax(x, positions(x) % 3),
    "layer_norm_add": lambda x: layer_norm_add(x, x, x[0], x[1], 1e-5),
    "add_layer_norm": lambda x: add_layer_norm(x, x.cos(), None, x[0], x[1], 1e-5)[1],
    "patch_attention": lambda x: ops.patch_attention(x.half().view(8, 3, 1, 16), positions(x), 4),
}
