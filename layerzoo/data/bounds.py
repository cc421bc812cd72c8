"""A box that far points are moved onto, alike in training and prediction."""

from collections.abc import Sequence

import torch
from torch import Tensor

from layerzoo.errors import UserError

Bounds = Sequence[Sequence[float]] | None


def check_bounds(name: str, bounds: Bounds) -> None:
    if bounds is not None and not (
        [len(corner) for corner in bounds] == [3, 3]
        and all(low < high for low, high in zip(*bounds, strict=True))
    ):
        raise UserError(
            f"{name} must be a box's lowest and highest corner, such as "
            f"[[-50, -50, -4], [50, 50, 2]], or null; got {bounds}."
        )


def clamped(points: Tensor, bounds: Bounds) -> Tensor:
    if bounds is None:
        return points
    # Axis by axis, as a tensor of the bounds would have to be copied to the device.
    axes = zip(points.unbind(-1), *bounds, strict=True)
    return torch.stack([values.clamp(low, high) for values, low, high in axes], dim=-1)
