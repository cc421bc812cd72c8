"""Narrow scene networks, and a packed batch for them."""

from functools import partial

import torch

from layerzoo.models import LitePT, PointTransformerV3, SpUNet

_SHARED = {"in_features": 2, "voxel_size": 0.5, "widths": [6, 12, 12], "decoder_widths": [12, 6]}
_ATTENTION = {"depths": [1, 2, 1], "head_channels": 6, "patch_size": 16, **_SHARED}
NARROW = {
    "spunet": partial(SpUNet, 3, depths=[1, 2], decoder_depths=[1, 1], **_SHARED),
    "ptv3": partial(PointTransformerV3, 3, decoder_depths=[2, 1], **_ATTENTION),
    "litept": partial(LitePT, 3, conv_levels=1, **_ATTENTION),
}


def without_randomness(name, **options):
    fixed = {} if name == "spunet" else {"drop_path": 0, "shuffle_orders": False}
    return NARROW[name](**fixed, **options)


def packed_batch(lengths, device="cpu"):
    """Points, float64 features and offsets. Clouds differ in extent, and voxels share points."""
    clouds = [(torch.rand(n, 3) - 0.3) * torch.tensor([n**0.5, 4, 1]) for n in lengths]
    features = torch.randn(sum(lengths), 2, dtype=torch.float64)
    offsets = torch.tensor([0, *lengths]).cumsum(0)
    return torch.cat(clouds).to(device), features.to(device), offsets.to(device)
