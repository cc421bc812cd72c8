"""The functional API. Importing it registers every op under `torch.ops.layerzoo`."""

# Not public, but exported programs need their schemas.
from layerzoo.ops import (  # noqa: F401
    _batch_norm,
    _batch_norm_act,
    _cells_from_zero,
    _layer_norm,
    _linear,
    _neighbor_filter,
    _offset_max,
    batch_vector,
    channel_sum,
    edge_list,
    search_int32,
    search_packed,
)
from layerzoo.ops._search import Neighbors
from layerzoo.ops.ball_query import ball_query
from layerzoo.ops.chamfer import chamfer_distance
from layerzoo.ops.convolve import convolve_neighbors
from layerzoo.ops.cross_entropy import cross_entropy
from layerzoo.ops.earth_movers import earth_movers_distance
from layerzoo.ops.farthest_point_sample import farthest_point_sample
from layerzoo.ops.gather import gather_neighbors
from layerzoo.ops.interpolate import interpolate
from layerzoo.ops.knn import knn
from layerzoo.ops.lovasz import lovasz_softmax
from layerzoo.ops.neighbor_fill import neighbor_fill
from layerzoo.ops.neighbor_table import NeighborTable
from layerzoo.ops.patch_attention import patch_attention
from layerzoo.ops.quadratic_loss import quadratic_loss
from layerzoo.ops.reduce import reduce_neighbors
from layerzoo.ops.segments import reduce_by_index, reduce_segments, softmax_by_index
from layerzoo.ops.serialize import Serialization, serialize
from layerzoo.ops.sinkhorn import sinkhorn_divergence
from layerzoo.ops.voxel_neighbors import voxel_neighbors
from layerzoo.ops.voxelize import Voxels, voxelize

__all__ = [
    "NeighborTable",
    "Neighbors",
    "Serialization",
    "Voxels",
    "ball_query",
    "chamfer_distance",
    "convolve_neighbors",
    "cross_entropy",
    "earth_movers_distance",
    "farthest_point_sample",
    "gather_neighbors",
    "interpolate",
    "knn",
    "lovasz_softmax",
    "neighbor_fill",
    "patch_attention",
    "quadratic_loss",
    "reduce_by_index",
    "reduce_neighbors",
    "reduce_segments",
    "serialize",
    "sinkhorn_divergence",
    "softmax_by_index",
    "voxel_neighbors",
    "voxelize",
]
