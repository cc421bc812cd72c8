"""Modules over the ops."""

from layerzoo.nn.batch_norm_act import BatchNormAct
from layerzoo.nn.chamfer_loss import ChamferLoss
from layerzoo.nn.cross_entropy import CrossEntropyLoss
from layerzoo.nn.cupy_pool import CupyPool
from layerzoo.nn.earth_movers_loss import EarthMoversLoss
from layerzoo.nn.edge_conv import EdgeConv
from layerzoo.nn.feature_propagation import FeaturePropagation
from layerzoo.nn.lovasz_loss import CrossEntropyLovaszLoss, LovaszLoss
from layerzoo.nn.neighbor_conv import NeighborConv
from layerzoo.nn.neighbor_fill import NeighborFill
from layerzoo.nn.neighbor_pool import NeighborPool
from layerzoo.nn.patch_attention import PatchAttention
from layerzoo.nn.quadratic_loss import QuadraticLoss
from layerzoo.nn.set_abstraction import SetAbstraction
from layerzoo.nn.sinkhorn_loss import SinkhornLoss
from layerzoo.nn.sparse_conv import (
    InverseConv,
    SparseConv,
    SparsePool,
    SubmanifoldConv,
    TransposedConv,
)
from layerzoo.nn.sparse_tensor import SparseTensor, VoxelGrid

__all__ = [
    "BatchNormAct",
    "ChamferLoss",
    "CrossEntropyLoss",
    "CrossEntropyLovaszLoss",
    "CupyPool",
    "EarthMoversLoss",
    "EdgeConv",
    "FeaturePropagation",
    "InverseConv",
    "LovaszLoss",
    "NeighborConv",
    "NeighborFill",
    "NeighborPool",
    "PatchAttention",
    "QuadraticLoss",
    "SetAbstraction",
    "SinkhornLoss",
    "SparseConv",
    "SparsePool",
    "SparseTensor",
    "SubmanifoldConv",
    "TransposedConv",
    "VoxelGrid",
]
