"""Modules over the ops."""

from layerzoo.nn.cross_entropy import CrossEntropyLoss
from layerzoo.nn.cupy_pool import CupyPool
from layerzoo.nn.neighbor_conv import NeighborConv
from layerzoo.nn.neighbor_fill import NeighborFill
from layerzoo.nn.quadratic_loss import QuadraticLoss

__all__ = [
    "CrossEntropyLoss",
    "CupyPool",
    "NeighborConv",
    "NeighborFill",
    "QuadraticLoss",
]
