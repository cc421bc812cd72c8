"""What every model is: an encoder, and a head for its task."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from layerzoo.nn._checks import check_features, check_like_weight, check_points, first_weight
from layerzoo.nn._ragged import Packing
from layerzoo.ops import knn
from layerzoo.recording import records_arguments


class Level(NamedTuple):
    """One stage of an encoder's output."""

    points: Tensor  # (B, N, 3)
    features: Tensor  # (B, N, C)


class PackedLevel(NamedTuple):
    """One stage of an encoder's output for a packed batch."""

    points: Tensor  # (P, 3)
    features: Tensor  # (P, C)
    offsets: Tensor  # (B + 1,)


Levels = list[Level | PackedLevel]


class Model(nn.Module):
    """`encoder(points, features)` gives levels, finest first, and `head(levels)` the prediction."""

    def __init_subclass__(cls) -> None:
        records_arguments(cls)

    def __init__(self, encoder: nn.Module, head: nn.Module) -> None:
        super().__init__()
        self.encoder = encoder
        self.head = head

    def forward(
        self,
        points: Tensor,
        features: Tensor | None = None,
        *,
        lengths: Tensor | None = None,
        offsets: Tensor | None = None,
    ) -> Tensor:
        """The prediction for each cloud, or for segmentation each point.

        In eval mode a cloud's result doesn't depend on the rest of its batch. With `lengths`, and
        with `offsets` in a model that drops points, the call waits for the device to learn sizes.

        Args:
            points: (B, N, 3), or packed (P, 3), which without `offsets` is a batch of one cloud.
            features: (B, N, C) or (P, C), if the model was built with `in_features=C`.
            lengths: (B,), of a padded batch. Padding affects nothing, and its own logits are 0.
            offsets: (B + 1,), of a packed batch.
        """
        weight = first_weight(self)
        for name, tensor in (("points", points), ("features", features)):
            if isinstance(tensor, Tensor) and tensor.is_floating_point():
                check_like_weight(name, tensor, weight)
        if offsets is not None and lengths is None:
            return self.head(self.encoder(points, features, offsets=offsets))
        if lengths is None and not (isinstance(points, Tensor) and points.dim() == 2):
            return self.head(self.encoder(points, features))

        check_points(points, lengths, offsets)
        if features is not None:
            check_features("features", features, points, features.shape[-1])
        is_per_point = getattr(self.head, "is_per_point", False)
        if lengths is None:
            result = self.head(self.encoder(points[None], as_one_cloud(features)))
            return result.squeeze(0) if is_per_point else result
        packing = Packing(lengths, points)
        levels = self.encoder(packing.pack(points), packing.pack(features), offsets=packing.offsets)
        return packing.unpack(self.head(levels)) if is_per_point else self.head(levels)


def check_inputs(
    points: Tensor, features: Tensor | None, in_features: int, offsets: Tensor | None = None
) -> None:
    check_points(points, offsets=offsets)
    if offsets is None and points.dim() == 2:
        raise ValueError(f"packed points of shape {tuple(points.shape)} need offsets here")
    check_features("features", features, points, in_features)


def level_of(points: Tensor, features: Tensor, offsets: Tensor | None) -> Level | PackedLevel:
    return Level(points, features) if offsets is None else PackedLevel(points, features, offsets)


def as_one_cloud(packed: Any) -> Any:
    return None if packed is None else packed.unsqueeze(0)


def nearest(space: Tensor, k: int, offsets: Tensor | None) -> Tensor:
    """The index of each point's `k` nearest in its own cloud."""
    space = space.detach() if space.requires_grad else space
    return knn(space, space, k, offsets=offsets).index


def with_coordinates(points: Tensor, features: Tensor | None) -> Tensor:
    return points if features is None else torch.cat([points, features], dim=-1)
