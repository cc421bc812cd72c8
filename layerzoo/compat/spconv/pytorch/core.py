"""spconv's tensor, and the record that its layers share under an `indice_key`."""

import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from layerzoo.ops import NeighborTable
from layerzoo.ops._checks import check_shape
from layerzoo.ops.voxel_neighbors import Window


@dataclass(frozen=True)
class IndiceData:
    indices: Tensor
    spatial_shape: list[int]
    out_indices: Tensor
    out_spatial_shape: list[int]
    window: Window
    is_subm: bool
    table: NeighborTable  # with a row for each of `indices`


class SparseConvTensor:
    """(N, C) features at (N, 1 + D) int32 indices, the cloud first. Tuning options do nothing."""

    def __init__(
        self,
        features: Tensor,
        indices: Tensor,
        spatial_shape: Sequence[int],
        batch_size: int,
        grid: Tensor | None = None,
        voxel_num: Tensor | None = None,
        indice_dict: dict[str, IndiceData] | None = None,
        benchmark: bool = False,
        permanent_thrust_allocator: bool = False,
        enable_timer: bool = False,
        force_algo: Any = None,
    ) -> None:
        self.spatial_shape = [int(size) for size in spatial_shape]
        if indices.dtype != torch.int32:
            raise TypeError(f"indices must be a tensor of int32, got {indices.dtype}")
        check_shape("features", features, "N", "C")
        check_shape("indices", indices, "N", 1 + len(self.spatial_shape))
        self._features, self.indices, self.batch_size = features, indices, int(batch_size)
        self.indice_dict = {} if indice_dict is None else indice_dict
        self.grid, self.voxel_num, self.benchmark = grid, voxel_num, benchmark
        self.force_algo = force_algo

    @property
    def features(self) -> Tensor:
        return self._features

    @features.setter
    def features(self, _: Tensor) -> None:
        raise ValueError("features can't be assigned; write x = x.replace_feature(features)")

    @property
    def spatial_size(self) -> int:
        return math.prod(self.spatial_shape)

    @classmethod
    def from_dense(cls, x: Tensor) -> "SparseConvTensor":
        """The cells of channel-last `x` that aren't all zero."""
        is_active = x.ne(0).any(-1)
        return cls(x[is_active], is_active.nonzero().int(), x.shape[1:-1], x.shape[0])

    def shadow_copy(self) -> "SparseConvTensor":
        return copy.copy(self)

    def replace_feature(self, feature: Tensor) -> "SparseConvTensor":
        replaced = self.shadow_copy()
        replaced._features = feature
        return replaced

    def find_indice_pair(self, key: str | None) -> IndiceData | None:
        return None if key is None else self.indice_dict.get(key)

    def dense(self, channels_first: bool = True) -> Tensor:
        """(B, C, *shape), or channel-last."""
        filled = self.features.new_zeros(
            self.batch_size, *self.spatial_shape, self.features.shape[1]
        )
        filled[self.indices.long().unbind(1)] = self.features
        return filled.movedim(-1, 1).contiguous() if channels_first else filled

    def __add__(self, other: "SparseConvTensor | Tensor") -> "SparseConvTensor":
        addend = other.features if isinstance(other, SparseConvTensor) else other
        return self.replace_feature(self.features + addend)

    __radd__ = __add__

    def __repr__(self) -> str:
        return f"SparseConvTensor[shape={self.features.shape}]"
