"""Combines tensors that lie on the same cells, in the same order."""

from collections.abc import Sequence

import torch
from torch import Tensor

from layerzoo.compat.spconv.pytorch.core import SparseConvTensor
from layerzoo.compat.spconv.pytorch.modules import SparseModule


def _aligned_features(tensors: Sequence[SparseConvTensor]) -> list[Tensor]:
    layouts = [(x.batch_size, x.spatial_shape, x.indices.shape[0]) for x in tensors]
    if any(layout != layouts[0] for layout in layouts):
        raise ValueError(f"the tensors must agree in batch size, shape and rows, got {layouts}")
    return [x.features for x in tensors]


class AddTable(SparseModule):
    def forward(self, input: Sequence[SparseConvTensor]) -> SparseConvTensor:
        first, *others = _aligned_features(input)
        return input[0].replace_feature(sum(others, first))


class JoinTable(SparseModule):
    def forward(self, input: Sequence[SparseConvTensor]) -> SparseConvTensor:
        return input[0].replace_feature(torch.cat(_aligned_features(input), 1))
