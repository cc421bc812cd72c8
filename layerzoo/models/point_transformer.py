"""Wu et al. 2024, "Point Transformer V3: Simpler, Faster, Stronger"."""

from collections.abc import Sequence
from itertools import cycle
from typing import NamedTuple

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
from layerzoo.nn import SparseTensor, VoxelGrid
from layerzoo.nn._row_layers import RowLinear
from layerzoo.ops import serialize
from layerzoo.ops._checks import as_counts


class SerializedLevel(NamedTuple):
    """The encoder's output on one level, with the orders that the decoder follows too."""

    features: Tensor
    grid: VoxelGrid
    orders: Tensor  # (curves, V)


class Block(nn.Module):
    """A convolution that encodes positions, then attention and an MLP."""

    def __init__(self, channels: int, drop: float, head_channels: int, patch_size: int) -> None:
        super().__init__()
        self.position = ConvBlock(channels)
        self.transformer = AttentionBlock(channels, head_channels, patch_size, drop)

    def forward(self, x: SparseTensor, order: Tensor, residual: Tensor | None) -> SparseTensor:
        rows = self.position(x, residual).features
        return x.with_features(self.transformer(rows, order, x.grid.offsets))


class Blocks(nn.ModuleList):
    """Each follows the next order. Only the first adds its convolution to `residual`, not `x`."""

    def forward(
        self, x: SparseTensor, orders: Tensor, residual: Tensor | None = None
    ) -> SparseTensor:
        for block, order in zip(self, cycle(orders.unbind()), strict=False):
            x, residual = block(x, order, residual), None
        return x


class PointTransformerEncoder(nn.Module):
    def __init__(
        self,
        in_channels: int,
        widths: Sequence[int],
        blocks: Sequence[Blocks],
        curves: Sequence[int],
        shuffle_orders: bool,
    ) -> None:
        super().__init__()
        self.downs = ways_down(in_channels, widths)
        self.blocks = nn.ModuleList(blocks)
        self.curves, self.shuffle_orders = curves, shuffle_orders

    def forward(self, x: SparseTensor) -> list[SerializedLevel]:
        levels, depth = [], None
        for down, blocks, count in zip(self.downs, self.blocks, self.curves, strict=True):
            x = down(x)
            curves = pick_curves(count, self.training and self.shuffle_orders)
            orders, depth = serialize(x.grid.coords, curves, offsets=x.grid.offsets, depth=depth)
            x, depth = blocks(x, orders), depth - 1
            levels.append(SerializedLevel(x.features, x.grid, orders))
        return levels


class PointTransformerDecoder(nn.Module):
    """Entry s of each list ends on level s."""

    def __init__(
        self, skipped: Sequence[int], widths: Sequence[int], blocks: Sequence[Blocks], classes: int
    ) -> None:
        super().__init__()
        self.ups = nn.ModuleList(map(GridUnpool, [*widths[1:], skipped[-1]], skipped, widths))
        self.blocks = nn.ModuleList(blocks)
        self.classifier = RowLinear(widths[0], classes)

    def forward(self, levels: Sequence[SerializedLevel]) -> Tensor:
        x = SparseTensor(levels[-1].features, levels[-1].grid)
        for number in reversed(range(len(self.ups))):
            features, grid, orders = levels[number]
            skip, total = self.ups[number](x, SparseTensor(features, grid))
            # The first convolution sees the skip branch alone: the authors' weights expect it.
            x = self.blocks[number](SparseTensor(skip, grid), orders, total)
        return self.classifier(x.features)


class PointTransformerV3(VoxelModel):
    """A U-Net of attention within patches along space-filling curves. The defaults are PT-v3m1.

    Args:
        voxel_size: the side of the finest cells, in the points' unit.
        task: "segmentation" or "classification", which has no decoder.
        widths: of the encoder's levels, finest first.
        depths: blocks on each level.
        decoder_widths: on each level but the last, finest first.
        decoder_depths: blocks on those.
        head_channels: of each attention head; 16 is fastest.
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
        widths: Sequence[int] = (32, 64, 128, 256, 512),
        depths: Sequence[int] = (2, 2, 2, 6, 2),
        decoder_widths: Sequence[int] = (64, 64, 128, 256),
        decoder_depths: Sequence[int] = (2, 2, 2, 2),
        head_channels: int = 16,
        patch_size: int = 1024,
        drop_path: float = 0.3,
        shuffle_orders: bool = True,
        point_width: int = 0,
        late_features: int = 0,
    ) -> None:
        widths = as_counts("widths", widths)
        depths = per_level("depths", depths, len(widths))
        decoder_widths = per_level("decoder_widths", decoder_widths, len(widths) - 1)
        decoder_depths = per_level("decoder_depths", decoder_depths, len(widths) - 1)

        def blocks(width: int, drops: Sequence[float]) -> Blocks:
            return Blocks(Block(width, drop, head_channels, patch_size) for drop in drops)

        def decoder(classes: int) -> nn.Module:
            drops = [stage[::-1] for stage in drop_rates(drop_path, decoder_depths)]
            stages = list(map(blocks, decoder_widths, drops))
            return PointTransformerDecoder(widths, decoder_widths, stages, classes)

        encoder = PointTransformerEncoder(
            stem_channels(in_features, xyz_features, point_width, late_features),
            widths,
            list(map(blocks, widths, drop_rates(drop_path, depths))),
            [max(pair) for pair in zip(depths, [*decoder_depths, 0], strict=True)],
            shuffle_orders,
        )
        super().__init__(
            encoder,
            decoder,
            num_classes=num_classes,
            in_features=in_features,
            xyz_features=xyz_features,
            voxel_size=voxel_size,
            task=task,
            widths=widths,
            point_width=point_width,
            late_features=late_features,
        )
