"""What every model is: an encoder, and a head for its task."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from layerzoo.ops._checks import check_floats


class Level(NamedTuple):
    """One stage of an encoder's output."""

    points: Tensor  # (B, N, 3)
    features: Tensor  # (B, N, C)


class Model(nn.Module):
    """`encoder(points, features)` gives levels, finest first, and `head(levels)` the prediction."""

    def __init__(self, encoder: nn.Module, head: nn.Module) -> None:
        super().__init__()
        self.encoder = encoder
        self.head = head

    def forward(self, points: Tensor, features: Tensor | None = None) -> Tensor:
        """Takes (B, N, 3) points, and (B, N, C) features if it was built with `in_features=C`."""
        return self.head(self.encoder(points, features))


def check_inputs(points: Tensor, features: Tensor | None, in_features: int) -> None:
    check_floats("points", points, "B", "N", 3)
    if features is not None:
        check_floats("features", features, *points.shape[:2], in_features)
    elif in_features:
        raise ValueError(f"features must have shape (B, N, {in_features}), got None")


def with_coordinates(points: Tensor, features: Tensor | None) -> Tensor:
    return points if features is None else torch.cat([points, features], dim=2)
