"""Networks as plain modules: an encoder and a head each."""

from layerzoo.models.base import Level
from layerzoo.models.dgcnn import DGCNN
from layerzoo.models.pointnet2 import PointNet2
from layerzoo.models.pointnext import PointNeXt
from layerzoo.models.stack import Stack

__all__ = [
    "DGCNN",
    "Level",
    "PointNeXt",
    "PointNet2",
    "Stack",
]
