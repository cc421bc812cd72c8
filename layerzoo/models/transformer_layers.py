"""The layers that Point Transformer V3 and LitePT share."""

from collections.abc import Sequence
from itertools import islice

import torch
from torch import Tensor, nn

from layerzoo.models.voxel_model import batch_norm
from layerzoo.nn import PatchAttention, SparseTensor, SubmanifoldConv
from layerzoo.nn._attention_block import attention_block
from layerzoo.nn._conv_block import conv_block
from layerzoo.nn._lean_layers import LinearNorm, Stem
from layerzoo.nn._row_layers import FeedForward, RowLinear, RowNorm
from layerzoo.ops._checks import as_count, as_number
from layerzoo.reference.serialize import CURVES


def ways_down(in_channels: int, widths: Sequence[int]) -> nn.ModuleList:
    """What leads to each level: the stem, then a pooling for each of the others."""
    stem = Stem(in_channels, widths[0], 5, bias=False, norm=batch_norm(widths[0], "gelu"))
    return nn.ModuleList([stem, *map(GridPool, widths, widths[1:])])


class ConvBlock(nn.Module):
    """Adds a convolution, a linear map and LayerNorm of `x` to it, or to `residual`."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.conv = SubmanifoldConv(channels, channels, 3)
        self.linear = RowLinear(channels, channels)
        self.norm = RowNorm(channels)

    def forward(self, x: SparseTensor, residual: Tensor | None = None) -> SparseTensor:
        residual = x.features if residual is None else residual
        return x.with_features(conv_block(self.conv, self.linear, self.norm, x, residual))


class AttentionBlock(nn.Module):
    """Attention and an MLP, each normed, and dropped for a share `drop` of the voxels."""

    def __init__(self, channels: int, head_channels: int, patch_size: int, drop: float) -> None:
        super().__init__()
        if channels % as_count("head_channels", head_channels, 1):
            raise ValueError(f"head_channels must divide {channels} channels, got {head_channels}")
        self.attention_norm = RowNorm(channels)
        self.attention = PatchAttention(channels, channels // head_channels, patch_size)
        self.mlp_norm = RowNorm(channels)
        self.mlp = FeedForward(channels, 4 * channels)
        self.drop = drop

    def forward(
        self, rows: Tensor, order: Tensor, offsets: Tensor, coords: Tensor | None = None
    ) -> Tensor:
        scales: tuple[Tensor | None, ...] = None, None
        if self.training and self.drop:
            kept = rows.new_empty(2, rows.shape[0]).bernoulli_(1 - self.drop)
            scales = kept.div_(1 - self.drop).unbind()
        layers = self.attention_norm, self.attention, self.mlp_norm, self.mlp
        return attention_block(layers, rows, (order, offsets, coords), scales)

    def extra_repr(self) -> str:
        return f"drop={self.drop:.3f}"


class GridPool(nn.Module):
    """A linear map, then the max over each cell twice as large."""

    def __init__(self, before: int, after: int) -> None:
        super().__init__()
        self.linear = RowLinear(before, after)
        self.norm = batch_norm(after, "gelu")

    def forward(self, x: SparseTensor) -> SparseTensor:
        grid = x.grid.coarser
        assert grid is not None and grid.voxels is not None
        return SparseTensor(self.norm(grid.voxels.pool(self.linear(x.features), "max")), grid)


class GridUnpool(nn.Module):
    """Gives the skip connection's branch, and its sum with each voxel's parent's."""

    def __init__(self, before: int, skipped: int, after: int) -> None:
        super().__init__()
        self.coarse = LinearNorm(RowLinear(before, after), batch_norm(after, "gelu"))
        self.skip = LinearNorm(RowLinear(skipped, after), batch_norm(after, "gelu"))

    def forward(self, x: SparseTensor, skip: SparseTensor) -> tuple[Tensor, Tensor]:
        assert x.grid.voxels is not None
        branch = self.skip(skip.features)
        return branch, branch + x.grid.voxels.unpool(self.coarse(x.features))


def pick_curves(blocks: int, shuffle: bool) -> list[str]:
    """Block i of a stage follows entry i mod 4, so a stage of two blocks needs two."""
    numbers = torch.randperm(len(CURVES), device="cpu").tolist() if shuffle else range(len(CURVES))
    return [CURVES[number] for number in numbers][:blocks]


def drop_rates(highest: float, depths: Sequence[int]) -> list[list[float]]:
    """For the blocks of each stage, rising evenly from 0."""
    if as_number("drop_path", highest, 0, 1) == 1:
        raise ValueError("drop_path must be below 1, got 1")
    rates = (highest * block / max(sum(depths) - 1, 1) for block in range(sum(depths)))
    return [list(islice(rates, depth)) for depth in depths]
