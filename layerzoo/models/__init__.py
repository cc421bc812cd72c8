"""Networks as plain modules: an encoder and a head each."""

from layerzoo.models.authors_weights import load_authors_weights
from layerzoo.models.base import Level, PackedLevel
from layerzoo.models.dgcnn import DGCNN
from layerzoo.models.litept import LitePT
from layerzoo.models.point_transformer import PointTransformerV3
from layerzoo.models.pointnet2 import PointNet2
from layerzoo.models.pointnext import PointNeXt
from layerzoo.models.spunet import SpUNet
from layerzoo.models.stack import Stack

__all__ = [
    "DGCNN",
    "Level",
    "LitePT",
    "PackedLevel",
    "PointNeXt",
    "PointNet2",
    "PointTransformerV3",
    "SpUNet",
    "Stack",
    "load_authors_weights",
]
