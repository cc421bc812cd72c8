"""SpUNet: Pointcept's form of the U-Net of Choy et al. 2019, "4D Spatio-Temporal ConvNets"."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from layerzoo.models.voxel_model import Axes, VoxelModel, batch_norm, per_level, stem_channels
from layerzoo.nn import SparseTensor, SubmanifoldConv
from layerzoo.nn._lean_layers import LeanInverseConv, LeanSparseConv, LinearNorm, Stem
from layerzoo.nn._residual_pair import residual_pair
from layerzoo.nn._row_layers import RowLinear
from layerzoo.ops._checks import as_counts


def _convolution(before: int, after: int) -> SubmanifoldConv:
    return SubmanifoldConv(before, after, bias=False, norm=batch_norm(after))


class ResidualBlock(nn.Module):
    def __init__(self, before: int, after: int) -> None:
        super().__init__()
        self.first = _convolution(before, after)
        self.second = _convolution(after, after)
        self.shortcut = None
        if before != after:
            self.shortcut = LinearNorm(
                RowLinear(before, after, bias=False), batch_norm(after, None)
            )
            self.shortcut.keeps_product = False

    def forward(self, x: SparseTensor) -> SparseTensor:
        children: Any = self._modules  # ten times as fast as attributes
        shortcut = self.shortcut
        residual = x.features if shortcut is None else shortcut(x.features)
        return residual_pair(children["first"], children["second"], x, residual)


def _blocks(before: int, width: int, depth: int) -> nn.Sequential:
    return nn.Sequential(*(ResidualBlock(width if i else before, width) for i in range(depth)))


class DownStage(nn.Module):
    def __init__(self, before: int, width: int, depth: int) -> None:
        super().__init__()
        self.down = LeanSparseConv(before, width, 2, 2, bias=False, norm=batch_norm(width))
        self.blocks = _blocks(width, width, depth)

    def forward(self, x: SparseTensor) -> SparseTensor:
        return self.blocks(self.down(x))


class UpStage(nn.Module):
    def __init__(self, before: int, skipped: int, width: int, depth: int) -> None:
        super().__init__()
        self.up = LeanInverseConv(before, width, 2, 2, bias=False, norm=batch_norm(width))
        self.blocks = _blocks(width + skipped, width, depth)

    def forward(self, x: SparseTensor, skip: SparseTensor) -> SparseTensor:
        joined = torch.cat([self.up(x, skip).features, skip.features], dim=1)
        return self.blocks(skip.with_features(joined))


class SpUNetEncoder(nn.Module):
    def __init__(self, in_channels: int, widths: Sequence[int], depths: Sequence[int]) -> None:
        super().__init__()
        self.stem = Stem(in_channels, widths[0], 5, bias=False, norm=batch_norm(widths[0]))
        self.stages = nn.ModuleList(map(DownStage, widths, widths[1:], depths))

    def forward(self, x: SparseTensor) -> list[SparseTensor]:
        levels = [self.stem(x)]
        for stage in self.stages:
            levels.append(stage(levels[-1]))
        return levels


class SpUNetDecoder(nn.Module):
    """Stage s ends on level s."""

    def __init__(
        self, skipped: Sequence[int], widths: Sequence[int], depths: Sequence[int], classes: int
    ) -> None:
        super().__init__()
        coarser = [*widths[1:], skipped[-1]]
        self.stages = nn.ModuleList(map(UpStage, coarser, skipped, widths, depths))
        self.classifier = RowLinear(widths[0], classes)
        nn.init.zeros_(self.classifier.bias)

    def forward(self, levels: Sequence[SparseTensor]) -> Tensor:
        x = levels[-1]
        for stage, skip in zip(reversed(self.stages), reversed(levels[:-1]), strict=True):
            x = stage(x, skip)
        return self.classifier(x.features)


class SpUNet(VoxelModel):
    """A U-Net of sparse convolutions. The defaults are Pointcept's SpUNet-v1m1.

    Args:
        voxel_size: the side of the finest cells, in the points' unit.
        task: "segmentation" or "classification", which has no decoder.
        widths: of the encoder's levels, finest first. The first is the stem's.
        depths: residual blocks on each level after the first.
        decoder_widths: on each level but the last, finest first.
        decoder_depths: residual blocks on those.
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
        widths: Sequence[int] = (32, 32, 64, 128, 256),
        depths: Sequence[int] = (2, 3, 4, 6),
        decoder_widths: Sequence[int] = (96, 96, 128, 256),
        decoder_depths: Sequence[int] = (2, 2, 2, 2),
        point_width: int = 0,
        late_features: int = 0,
    ) -> None:
        widths = as_counts("widths", widths)
        stages = len(widths) - 1
        super().__init__(
            SpUNetEncoder(
                stem_channels(in_features, xyz_features, point_width, late_features),
                widths,
                per_level("depths", depths, stages),
            ),
            lambda classes: SpUNetDecoder(
                widths,
                per_level("decoder_widths", decoder_widths, stages),
                per_level("decoder_depths", decoder_depths, stages),
                classes,
            ),
            num_classes=num_classes,
            in_features=in_features,
            xyz_features=xyz_features,
            voxel_size=voxel_size,
            task=task,
            widths=widths,
            point_width=point_width,
            late_features=late_features,
        )
        for module in (*self.encoder.modules(), *self.head.modules()):
            if isinstance(module, SubmanifoldConv | nn.Linear):
                nn.init.normal_(module.weight, std=0.02)
