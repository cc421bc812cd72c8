"""A convolution over a table, a slot at a time, and what the kernels prepare from the table."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from layerzoo.reference.common import check_range, widen


def _pairs(index: Tensor, links: Tensor | None = None) -> Iterator[tuple[int, Tensor, Tensor]]:
    """Each slot, with the rows that fill it and their sources; again for each link of a chain."""
    for slot, sources in enumerate(index.long().unbind(1)):
        rows = torch.arange(len(index), device=index.device)
        while (is_filled := sources >= 0).any():
            rows, sources = rows[is_filled], sources[is_filled]
            yield slot, rows, sources
            if links is None:
                break
            sources = links[sources * index.shape[1] + slot].long()


def _sums(
    features: Tensor, weight: Tensor, bias: Tensor | None, index: Tensor, links: Tensor | None
) -> Tensor:
    features, weight = widen(features), widen(weight.to(features.dtype))
    out = features.new_zeros(len(index), weight.shape[2])
    for slot, rows, sources in _pairs(index, links):
        out[rows] += features[sources] @ weight[slot]
    return out if bias is None else out + bias


def convolve_neighbors(
    features: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    index: Tensor,
    order: Tensor | None,
    reverse: Tensor,
    links: Tensor | None,
    reverse_order: Tensor | None,
    pairs: Tensor | None,
    mirrored: bool,
    transposed: bool,
    tf32: bool,
) -> Tensor:
    if transposed and not mirrored:
        return _sums(features, weight, bias, reverse, links).to(features.dtype)
    weight = weight.flip(0) if transposed else weight
    return _sums(features, weight, bias, index, None).to(features.dtype)


def convolve_and_normalize(
    features: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    index: Tensor,
    links: Tensor | None,
    order: Tensor | None,
    mean: Tensor,
    variance: Tensor,
    gain: Tensor | None,
    offset: Tensor | None,
    epsilon: float,
    residual: Tensor | None,
    negative_slope: float,
    tf32: bool,
) -> Tensor:
    out = (_sums(features, weight, bias, index, links) - mean) / (widen(variance) + epsilon).sqrt()
    out = out if gain is None else out * gain
    out = out if offset is None else out + offset
    out = out if residual is None else out + residual
    return F.leaky_relu(out, negative_slope).to(features.dtype)


def convolve_back_and_add(
    grads: Tensor, weight: Tensor, index: Tensor, order: Tensor | None, addend: Tensor, tf32: bool
) -> Tensor:
    return (_sums(grads, weight.flip(0), None, index, None) + addend).to(grads.dtype)


def correlate_neighbors(features: Tensor, grads: Tensor, index: Tensor, *rest: Any) -> Tensor:
    *_, transposed, _, is_wide = rest
    out = widen(features.new_zeros(index.shape[1], features.shape[1], grads.shape[1]))
    for slot, rows, sources in _pairs(index):
        rows, sources = (sources, rows) if transposed else (rows, sources)
        out[slot] = widen(features[sources]).T @ widen(grads[rows])
    return out if is_wide else out.to(features.dtype)


def flatten_table(index: Tensor, points: int) -> Tensor:
    check_range("index", index, -1, points - 1)
    starts = torch.arange(len(index), device=index.device).view(-1, 1, 1) * points
    return (index + starts).where(index >= 0, -1).flatten(0, 1).int()


def transpose_table(
    index: Tensor, sources: int, chains: bool, ascending: bool
) -> tuple[Tensor, Tensor]:
    reverse = index.new_full((sources, index.shape[1]), -1)
    links = index.new_full((index.numel() + 1,), -1)
    for slot, rows, named in _pairs(index):
        named, order = named.sort(stable=True)
        rows = rows[order]
        follows = F.pad(named[1:] == named[:-1], (1, 0))
        reverse[named[~follows], slot] = rows[~follows].int()
        links[rows[:-1][follows[1:]] * index.shape[1] + slot] = rows[follows].int()
    links[-1] = links.max().clamp(max=0)
    return reverse, links if chains else links[:0]


def order_table_rows(index: Tensor) -> Tensor:
    """Any permutation gives the same sums."""
    return torch.arange(len(index), dtype=torch.int32, device=index.device)


def list_table_pairs(index: Tensor) -> Tensor:
    pairs = index.new_zeros(index.shape[1], len(index) + 1, 2)
    for slot, rows, sources in _pairs(index):
        pairs[slot, 0, 0] = len(rows)
        pairs[slot, 1 : len(rows) + 1] = torch.stack([sources, rows], 1)
    return pairs
