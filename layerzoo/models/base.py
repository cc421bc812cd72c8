"""What every model is: an encoder, and a head for its task."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from layerzoo.nn._checks import check_features, check_like_weight, check_points
from layerzoo.recording import records_arguments


class Level(NamedTuple):
    """One stage of an encoder's output."""

    points: Tensor  # (B, N, 3)
    features: Tensor  # (B, N, C)


class Model(nn.Module):
    """`encoder(points, features)` gives levels, finest first, and `head(levels)` the prediction."""

    def __init_subclass__(cls) -> None:
        records_arguments(cls)

    def __init__(self, encoder: nn.Module, head: nn.Module) -> None:
        super().__init__()
        self.encoder = encoder
        self.head = head

    def forward(self, points: Tensor, features: Tensor | None = None) -> Tensor:
        """Takes (B, N, 3) points, and (B, N, C) features if it was built with `in_features=C`."""
        for weight in self.head.parameters():  # One will do, and a data-parallel replica has none.
            for name, tensor in (("points", points), ("features", features)):
                if isinstance(tensor, Tensor) and tensor.is_floating_point():
                    check_like_weight(name, tensor, weight)
            break
        return self.head(self.encoder(points, features))


def check_inputs(points: Tensor, features: Tensor | None, in_features: int) -> None:
    check_points(points)
    check_features("features", features, points, in_features)


def with_coordinates(points: Tensor, features: Tensor | None) -> Tensor:
    return points if features is None else torch.cat([points, features], dim=2)
