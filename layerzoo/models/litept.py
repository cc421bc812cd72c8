"""Yue et al. 2025, "LitePT: Lighter Yet Stronger Point Transformer"."""

from collections.abc import Sequence
from itertools import cycle

from torch import Tensor, nn

from layerzoo.models.transformer_layers import (
    AttentionBlock,
    ConvBlock,
    GridUnpool,
    drop_rates,
    pick_curves,
    ways_down,
)
from layerzoo.models.voxel_model import Axes, VoxelModel, per_level, stem_channels
from layerzoo.nn import SparseTensor
from layerzoo.nn._row_layers import RowLinear, RowNorm
from layerzoo.ops import serialize
from layerzoo.ops._checks import as_count, as_counts


class RotaryBlock(nn.Module):
    """LayerNorm, then attention that knows positions by a rotary embedding, and an MLP."""

    def __init__(self, channels: int, drop: float, head_channels: int, patch_size: int) -> None:
        super().__init__()
        if as_count("head_channels", head_channels, 1) % 6:
            raise ValueError(f"head_channels must be a multiple of 6, got {head_channels}")
        self.norm = RowNorm(channels)
        self.transformer = AttentionBlock(channels, head_channels, patch_size, drop)

    def forward(self, x: SparseTensor, order: Tensor) -> SparseTensor:
        rows = self.norm(x.features)
        return x.with_features(self.transformer(rows, order, x.grid.offsets, x.grid.coords))


class RotaryBlocks(nn.ModuleList):
    """Serializes its level, and gives each block the next order."""

    shuffle_orders = True

    def forward(self, x: SparseTensor) -> SparseTensor:
        curves = pick_curves(len(self), self.training and self.shuffle_orders)
        orders = serialize(x.grid.coords, curves, offsets=x.grid.offsets).order
        for block, order in zip(self, cycle(orders.unbind()), strict=False):
            x = block(x, order)
        return x


class LitePTEncoder(nn.Module):
    def __init__(
        self, in_channels: int, widths: Sequence[int], blocks: Sequence[nn.Module]
    ) -> None:
        super().__init__()
        self.downs = ways_down(in_channels, widths)
        self.blocks = nn.ModuleList(blocks)

    def forward(self, x: SparseTensor) -> list[SparseTensor]:
        levels = []
        for down, blocks in zip(self.downs, self.blocks, strict=True):
            x = blocks(down(x))
            levels.append(x)
        return levels


class LitePTDecoder(nn.Module):
    """Unpooling alone. Entry s ends on level s."""

    def __init__(self, skipped: Sequence[int], widths: Sequence[int], classes: int) -> None:
        super().__init__()
        self.ups = nn.ModuleList(map(GridUnpool, [*widths[1:], skipped[-1]], skipped, widths))
        self.classifier = RowLinear(widths[0], classes)

    def forward(self, levels: Sequence[SparseTensor]) -> Tensor:
        x = levels[-1]
        for up, skip in zip(reversed(self.ups), reversed(levels[:-1]), strict=True):
            x = skip.with_features(up(x, skip)[1])
        return self.classifier(x.features)


class LitePT(VoxelModel):
    """Convolutions on the fine levels and attention on the coarse ones. The defaults are LitePT-S.

    Args:
        voxel_size: the side of the finest cells, in the points' unit.
        task: "segmentation" or "classification", which has no decoder.
        widths: of the encoder's levels, finest first.
        depths: blocks on each level.
        decoder_widths: on each level but the last, finest first.
        conv_levels: this many levels convolve, and the rest attend.
        head_channels: of each attention head, a multiple of 6; 18 is fastest.
        patch_size: voxels that attend to each other.
        drop_path: the share of voxels that skip a branch rises from 0 to this, with depth.
        shuffle_orders: in training, draw which block follows which curve. Evaluation never does.
        point_width: of MLPs on each point, before and after the voxels; the authors have none.
        late_features: how many of the last features skip the voxels, and reach only the later MLP.
    """

    def __init__(
        self,
        num_classes: int = 20,
        *,
        in_features: int = 0,
        xyz_features: Axes = False,
        voxel_size: float = 0.05,
        task: str = "segmentation",
        widths: Sequence[int] = (36, 72, 144, 252, 504),
        depths: Sequence[int] = (2, 2, 2, 6, 2),
        decoder_widths: Sequence[int] = (72, 72, 144, 252),
        conv_levels: int = 3,
        head_channels: int = 18,
        patch_size: int = 1024,
        drop_path: float = 0.3,
        shuffle_orders: bool = True,
        point_width: int = 0,
        late_features: int = 0,
    ) -> None:
        widths = as_counts("widths", widths)
        decoder_widths = per_level("decoder_widths", decoder_widths, len(widths) - 1)
        rates = drop_rates(drop_path, per_level("depths", depths, len(widths)))

        def blocks(level: int) -> nn.Module:
            width, drops = widths[level], rates[level]
            if level < as_count("conv_levels", conv_levels):
                return nn.Sequential(*(ConvBlock(width) for _ in drops))
            stage = RotaryBlocks(RotaryBlock(width, d, head_channels, patch_size) for d in drops)
            stage.shuffle_orders = shuffle_orders
            return stage

        stages = [blocks(level) for level in range(len(widths))]
        super().__init__(
            LitePTEncoder(
                stem_channels(in_features, xyz_features, point_width, late_features), widths, stages
            ),
            lambda classes: LitePTDecoder(widths, decoder_widths, classes),
            num_classes=num_classes,
            in_features=in_features,
            xyz_features=xyz_features,
            voxel_size=voxel_size,
            task=task,
            widths=widths,
            point_width=point_width,
            late_features=late_features,
        )
