"""What the scene networks share: the way from points to voxels and back, and their heads."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn

from layerzoo.models.heads import classifier
from layerzoo.models.point_branch import PointClassifier, PointEmbedding
from layerzoo.nn import BatchNormAct, SparseTensor, VoxelGrid
from layerzoo.nn._checks import check_like_weight
from layerzoo.ops import Voxels, reduce_segments, voxelize
from layerzoo.ops._cells_from_zero import cells_from_zero, in_cells
from layerzoo.ops._checks import (
    as_count,
    as_list,
    as_positive,
    check_choice,
    check_floats,
    check_indices,
    check_same_device,
)
from layerzoo.recording import records_arguments

Axes = bool | Literal["x", "y", "z"]
batch_norm = partial(BatchNormAct, eps=1e-3, momentum=0.01)  # as all three sets of authors have it


class VoxelModel(nn.Module):
    """`encoder(voxels)` gives `levels` sparse tensors, finest first, and `head` their logits."""

    packed = True  # which makes packed batches the data's default

    def __init_subclass__(cls) -> None:
        records_arguments(cls)

    def __init__(
        self,
        encoder: nn.Module,
        decoder: Callable[[int], nn.Module],
        *,
        num_classes: int,
        in_features: int,
        xyz_features: Axes,
        voxel_size: float,
        task: str,
        widths: Sequence[int],
        point_width: int = 0,
        late_features: int = 0,
    ) -> None:
        super().__init__()
        check_choice("task", task, ("segmentation", "classification"))
        self.in_features, self.task, self.levels = in_features, task, len(widths)
        self.xyz_features, self.late_features = xyz_features, late_features
        self.voxel_size = as_positive("voxel_size", voxel_size)
        num_classes = as_count("num_classes", num_classes, 1)
        seen = stem_channels(in_features, xyz_features, 0, late_features)
        self.embedding = PointEmbedding(seen, point_width) if point_width else None
        self.encoder, segments = encoder, task == "segmentation"
        self.head = (
            decoder(point_width or num_classes)
            if segments
            else CloudClassifier(widths[-1], num_classes)
        )
        self.point_head = None
        if segments and point_width:
            own = PointEmbedding.out_channels(seen, point_width) + late_features
            self.point_head = PointClassifier(own, point_width, num_classes)
        elif late_features:
            raise ValueError("late_features needs a point_width, and the task segmentation")

    def forward(
        self, points: Tensor, features: Tensor | None = None, offsets: Tensor | None = None
    ) -> Tensor:
        """Logits for each point, in their order, or for each cloud. It waits for the device once.

        A voxel has the features of its first point, and a point the logits of its voxel. A point
        that isn't finite lies in no voxel, and its logits are 0.

        A model built with a `point_width` sees every point instead: a voxel has the mean of its
        points' embeddings, which know their place in it, and each point gets logits of its own.
        Its `late_features`, the last columns, enter only there.

        Args:
            points: (P, 3) or (B, N, 3). They only decide the voxels, whose cells start at 0 in
                each cloud.
            features: (P, C) or (B, N, C): all that the first layer sees. A model built with
                `in_features=0` sees the points in their place, and one with `xyz_features` sees
                the points before them. `xyz_features="z"` shows that coordinate alone.
            offsets: (B + 1,), for (P, 3) points; without them these are one cloud.
        """
        features = self._checked_features(points, features, offsets)
        shape = points.shape[:-1]
        if points.dim() == 3:
            offsets = torch.arange(shape[0] + 1, device=points.device) * shape[1]
            points, features = points.flatten(0, 1), features.flatten(0, 1)
        elif offsets is None:
            offsets = torch.arange(2, device=points.device) * shape[0]
        voxels = self._voxelize(points, offsets)
        if self.embedding is not None:
            placed = voxels.index[:, None] >= 0
            features, late = features.tensor_split([features.shape[1] - self.late_features], dim=1)
            features = self.embedding(in_cells(points, self.voxel_size), features, placed)
        pooled = voxels.pool(features, "first" if self.embedding is None else "mean")
        output = self.head(self.encoder(SparseTensor(pooled, VoxelGrid.of(voxels))))
        if self.task != "segmentation":
            return output
        output = voxels.unpool(output)
        if self.point_head is not None:
            output = self.point_head(features, late, output, placed)
        return output.unflatten(0, shape)

    def _voxelize(self, points: Tensor, offsets: Tensor) -> Voxels:
        cells = cells_from_zero(points, self.voxel_size, offsets)
        try:
            return voxelize(cells, 1.0, offsets=offsets, levels=self.levels)
        except ValueError as error:
            if "cells must lie" not in str(error):
                raise
            raise ValueError(
                f"a cloud spans more than 2^20 cells of voxel_size={self.voxel_size}; remove its "
                "far points, or use a larger voxel_size"
            ) from None

    def _checked_features(
        self, points: Tensor, features: Tensor | None, offsets: Tensor | None
    ) -> Tensor:
        is_padded = offsets is None and isinstance(points, Tensor) and points.dim() == 3
        check_floats("points", points, *(("B", "N") if is_padded else ("P",)), 3)
        if offsets is not None:
            check_indices("offsets", offsets, "B + 1")
        shape = (*points.shape[:-1], self.in_features)
        if features is not None:
            check_floats("features", features, *shape)
        elif self.in_features:
            raise ValueError(f"features must have shape {shape}, got None")
        check_same_device(points=points, features=features, offsets=offsets)
        seen = features if features is not None and self.in_features else points
        for weight in self.encoder.parameters():  # A data-parallel replica has none.
            check_like_weight("points" if seen is points else "features", seen, weight)
            break
        if not self.xyz_features:
            return seen
        shown = points[..., _columns(self.xyz_features)]
        return shown if seen is points else torch.cat([shown.to(seen.dtype), seen], dim=-1)

    def extra_repr(self) -> str:
        return f"voxel_size={self.voxel_size}"


class CloudClassifier(nn.Module):
    """An MLP on the mean of each cloud's coarsest voxels."""

    def __init__(self, channels: int, num_classes: int) -> None:
        super().__init__()
        self.output = classifier([channels, 256, 128], num_classes, dropout=0.5)

    def forward(self, levels: Sequence[SparseTensor]) -> Tensor:
        return self.output(reduce_segments(levels[-1].features, levels[-1].grid.offsets, "mean"))


def stem_channels(
    in_features: int, xyz_features: Axes, point_width: int, late_features: int
) -> int:
    given = len("xyz"[_columns(xyz_features)]) + as_count("in_features", in_features) or 3
    if as_count("late_features", late_features) > in_features:
        raise ValueError(f"late_features is {late_features}, but there are {in_features} features")
    seen = given - late_features
    width = as_count("point_width", point_width)
    return PointEmbedding.out_channels(seen, width) if width else seen


def _columns(axes: Axes) -> slice:
    if not isinstance(axes, str):
        return slice(3 * bool(axes))
    check_choice("xyz_features", axes, ("x", "y", "z"))
    return slice("xyz".index(axes), "xyz".index(axes) + 1)


def per_level(name: str, values: Sequence[Any], count: int, lowest: int = 1) -> list[int]:
    """`count` integers."""
    entries = [as_count(f"each of {name}", value, lowest) for value in as_list(name, values)]
    if len(entries) != count:
        raise ValueError(f"{name} must hold {count} entries to fit widths, got {len(entries)}")
    return entries
