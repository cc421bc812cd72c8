"""The chamfer distance with the options of `pytorch3d.loss`."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import cosine_similarity

from layerzoo import ops
from layerzoo.compat._common import past_length
from layerzoo.compat._missing import refuse_other_names
from layerzoo.compat.pytorch3d.ops import knn_gather, knn_points
from layerzoo.ops._checks import check_choice, check_floats, check_lengths, check_tensor

Loss = Tensor | tuple[Tensor, Tensor]

__getattr__ = refuse_other_names("pytorch3d.loss")


class _Clouds(NamedTuple):
    points: Tensor
    lengths: Tensor | None
    normals: Tensor | None


def chamfer_distance(
    x: Any,
    y: Any,
    x_lengths: Tensor | None = None,
    y_lengths: Tensor | None = None,
    x_normals: Tensor | None = None,
    y_normals: Tensor | None = None,
    weights: Tensor | None = None,
    batch_reduction: str | None = "mean",
    point_reduction: str | None = "mean",
    norm: int = 2,
    single_directional: bool = False,
    abs_cosine: bool = True,
) -> tuple[Loss, Loss | None]:
    """Returns the distance, and the normals' term or None.

    Args:
        x, y: (B, P, D) tensors, or `Pointclouds`, which bring their own lengths and normals.
        weights: (B,), not negative. The mean over the batch divides by their sum.
        batch_reduction: "mean", "sum" or None.
        point_reduction: "mean", "sum", "max" (Hausdorff), or None for a tensor each direction.
        norm: 2 for squared distances, 1 for Manhattan ones.
    """
    first, second = _clouds("x", x, x_lengths, x_normals), _clouds("y", y, y_lengths, y_normals)
    has_normals = first.normals is not None and second.normals is not None
    _check_reductions(batch_reduction, point_reduction, has_normals)
    if first.normals is not None and second.normals is not None:
        check_floats("y_normals", second.normals, "B", "P", first.normals.shape[2])
    if weights is not None:
        _check_weights(weights, first.points.shape[0])

    if point_reduction == "mean" and norm == 2 and not single_directional and not has_normals:
        # The op's own mean leaves empty clouds out, where this one counts them.
        is_plain = weights is None and first.lengths is None and second.lengths is None
        loss = ops.chamfer_distance(
            first.points,
            second.points,
            x_lengths=first.lengths,
            y_lengths=second.lengths,
            reduction=(is_plain and batch_reduction) or "none",
        )
        return loss if is_plain else _over_batch(loss, weights, batch_reduction), None

    pairs = [(first, second)] if single_directional else [(first, second), (second, first)]
    terms = [_per_point(source, target, norm, abs_cosine) for source, target in pairs]

    def combined(directions: list[Tensor]) -> Loss:
        if point_reduction is None:
            if weights is not None:
                directions = [values * weights.unsqueeze(1) for values in directions]
            return directions[0] if single_directional else (directions[0], directions[1])
        per_cloud = torch.stack(
            [
                _over_points(values, source.lengths, point_reduction)
                for values, (source, _) in zip(directions, pairs, strict=True)
            ]
        )
        both = per_cloud.amax(0) if point_reduction == "max" else per_cloud.sum(0)
        return _over_batch(both, weights, batch_reduction)

    distance = combined([term[0] for term in terms])
    return distance, combined([term[1] for term in terms]) if has_normals else None


def _clouds(name: str, value: Any, lengths: Tensor | None, normals: Tensor | None) -> _Clouds:
    if not isinstance(value, Tensor) and hasattr(value, "points_padded"):
        if lengths is not None or normals is not None:
            raise ValueError(f"{name} is a Pointclouds, which has its own lengths and normals")
        return _Clouds(value.points_padded(), value.num_points_per_cloud(), value.normals_padded())
    check_floats(name, value, "B", "P", "D")
    check_lengths(f"{name}_lengths", lengths, value)
    if normals is not None:
        check_floats(f"{name}_normals", normals, *value.shape[:2], "C")
    return _Clouds(value, lengths, normals)


def _check_reductions(batch: str | None, point: str | None, has_normals: bool) -> None:
    if batch is not None:
        check_choice("batch_reduction", batch, ("mean", "sum"))
    if point is not None:
        check_choice("point_reduction", point, ("mean", "sum", "max"))
    elif batch is not None:
        raise ValueError(f"point_reduction=None needs batch_reduction=None, got {batch!r}")
    if point == "max" and has_normals:
        raise ValueError("point_reduction='max' can't be used with normals")


def _check_weights(weights: Tensor, clouds: int) -> None:
    check_tensor("weights", weights, clouds)
    is_valid = (weights >= 0).all()
    if weights.is_cuda or torch.compiler.is_compiling():
        torch._assert_async(is_valid, "weights can't be negative")
    elif not is_valid:
        raise ValueError(f"weights can't be negative, got {weights.min().item()}")


def _per_point(source: _Clouds, target: _Clouds, norm: int, abs_cosine: bool) -> list[Tensor]:
    """Each source point's distance, and its normal's term if there are normals; 0 in padding."""
    dists, idx, _ = knn_points(source.points, target.points, source.lengths, target.lengths, norm)
    if source.normals is None or target.normals is None:
        return [dists.squeeze(2)]
    own, nearest = source.normals, knn_gather(target.normals, idx, target.lengths).squeeze(2)
    padding = None if source.lengths is None else past_length(source.lengths, own.shape[1])
    if padding is not None:  # It may hold NaN, which a mask on the result would let into gradients.
        own = own.masked_fill(padding.unsqueeze(2), 0)
    cosine = cosine_similarity(own, nearest, dim=2, eps=1e-6)
    angles = 1 - (cosine.abs() if abs_cosine else cosine)
    return [dists.squeeze(2), angles if padding is None else angles.masked_fill(padding, 0)]


def _over_points(values: Tensor, lengths: Tensor | None, reduction: str) -> Tensor:
    if reduction == "sum" or values.shape[1] == 0:
        return values.sum(1)
    if reduction == "max":
        return values.max(dim=1).values
    return values.sum(1) / (values.shape[1] if lengths is None else lengths.clamp(min=1))


def _over_batch(values: Tensor, weights: Tensor | None, reduction: str | None) -> Tensor:
    if weights is not None:
        values = values * weights
    if reduction is None:
        return values
    if reduction == "sum":
        return values.sum()
    if weights is None:
        return values.sum() / max(values.shape[0], 1)
    total = weights.sum()
    return values.sum() / total.where(total > 0, 1)
