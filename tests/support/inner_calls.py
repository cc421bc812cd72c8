"""Like `calls`, for the ops that only layers, adapters or other dtypes and devices reach."""

import copy
import functools
from functools import partial

import torch

from layerzoo import nn, ops
from layerzoo.compat import pointnet2_ops, torch_cluster
from layerzoo.ops import _layer_norm
from layerzoo.ops.farthest_point_sample import farthest_point_sample_packed
from layerzoo.ops.search_packed import search_packed
from support.calls import LABELS, like, offsets, rows
from support.twins import unsettle

CELLS = torch.cartesian_prod(*[torch.arange(2)] * 3)
GRAPH = torch.tensor([[[0, 2], [1, -1], [3, 0], [2, 1]], [[-1, -1], [2, 3], [1, 0], [3, 1]]])
BATCH = torch.tensor([0, 0, 0, 0, 0, 2, 2, 2])
# As torch's own, a norm under a transform can't move running statistics.
UNTRACKED = partial(torch.nn.BatchNorm1d, track_running_stats=False)


def through(layer, call):
    """The weights depend on x too, so that their gradients are compared as well."""
    layer = layer.double().requires_grad_(False)
    moved = functools.cache(lambda device: copy.deepcopy(layer).to(device))

    def run(x):
        own = moved(x.device)
        weights = {name: p + x.mean().sin() / 8 for name, p in own.named_parameters()}
        return call(lambda *inputs: torch.func.functional_call(own, weights, inputs), x)

    return run


def local(layer_class):
    layer = layer_class(3, 2, 2, norm=UNTRACKED)
    return through(layer, lambda layer, x: layer(like(x), x, GRAPH.to(x.device)))


def cells(x):
    return CELLS.to(x.device)


def chosen_by(choose):
    """The rows that an op with no gradient picks."""
    return lambda x: rows(x)[choose(rows(like(x))).long()]


def bounds(x):
    return offsets(x)["offsets"]


def batch(x):
    return BATCH.to(x.device)


def heads(x):
    """qkv, and an order."""
    qkv = rows(x).view(8, 3, 1, 1) * torch.linspace(-1, 1, 16).to(x.device, x.dtype)
    return qkv, torch.arange(8, device=x.device)


def attend(x):
    return torch.ops.layerzoo.patch_attention(*heads(x), None, None, 4, 100.0)[0]


def normalize_twice(x):
    weight, bias, wide = x[0, :, 0], x[1, :, 0], x.view(6, 4)
    total, normal = _layer_norm._add_norm(wide, wide.cos(), None, weight, bias, 0.1)
    return _layer_norm._norm_add(total, normal, weight, bias, 0.1)


def lovasz(x):
    return torch.ops.layerzoo.lovasz(rows(x).softmax(1), rows(LABELS).to(x.device), -100)[0]


# Their kernels are for a GPU and for no float64; the names are those of their libraries.
GPU_CALLS = {"layer_norm": normalize_twice, "lovasz": lovasz, "patch_attention": attend}

with torch.random.fork_rng(devices=[]):
    torch.default_generator.manual_seed(0)
    INNER_CALLS = {
        "edge_conv": local(nn.EdgeConv),
        "neighbor_conv": local(nn.NeighborConv),
        "neighbor_pool": local(nn.NeighborPool),
        "set_abstraction": through(
            nn.SetAbstraction(3, [2, 2], stride=2, radius=1.5, k=3, norm=UNTRACKED),
            lambda layer, x: layer(like(x), x)[1],
        ),
        "sparse_conv": through(
            unsettle(nn.SubmanifoldConv(3, 2, norm=nn.BatchNormAct(2))).eval(),
            lambda layer, x: layer(nn.SparseTensor(rows(x), nn.VoxelGrid(cells(x)))).features,
        ),
        "serialize": lambda x: rows(x)[ops.serialize(cells(x)).order.long()],
        "three_nn": chosen_by(lambda p: pointnet2_ops.three_nn(p[None], p[None])[1]),
        "knn_graph": chosen_by(lambda p: torch_cluster.knn_graph(p, 1, batch(p))),
        "fps": chosen_by(lambda p: torch_cluster.fps(p, batch(p), 0.5, False)),
        "search_packed": chosen_by(
            lambda p: search_packed(p, p, bounds(p), bounds(p), 2, max_length=5).index
        ),
        "sample_packed": chosen_by(
            lambda p: farthest_point_sample_packed(p, bounds(p), bounds(p), total=8, max_length=5)
        ),
    }
