"""Attention within patches, a patch at a time, with its scores written out."""

import math
from collections.abc import Iterator
from itertools import pairwise

import torch
from torch import Tensor

from layerzoo.reference.common import widen


def rotate(heads: Tensor, coords: Tensor | None, base: float) -> Tensor:
    """The rotary embedding of (P, H, D): a third of the channels for each axis."""
    if coords is None:
        return heads
    pairs = heads.shape[2] // 6
    steps = base ** (-torch.arange(pairs, device=heads.device, dtype=torch.float64) / pairs)
    angles = coords[:, None, :, None] * steps
    cos, sin = angles.cos().to(heads.dtype), angles.sin().to(heads.dtype)
    u, v = heads.unflatten(2, (3, 2, pairs)).unbind(3)
    return torch.stack([u * cos - v * sin, v * cos + u * sin], dim=3).flatten(2)


def _patches(
    order: Tensor, offsets: Tensor | None, size: int
) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """The places of each patch's queries, their rows, and the rows of its keys."""
    for begin, end in pairwise([0, len(order)] if offsets is None else offsets.tolist()):
        for first in range(begin, end, size):
            last = min(first + size, end)
            yield slice(first, last), order[first:last], order[max(begin, last - size) : last]


def _parts(qkv: Tensor, coords: Tensor | None, base: float) -> tuple[Tensor, Tensor, Tensor]:
    queries, keys, values = widen(qkv).unbind(1)
    return rotate(queries, coords, base) / qkv.shape[3] ** 0.5, rotate(keys, coords, base), values


def patch_attention(
    qkv: Tensor,
    order: Tensor,
    offsets: Tensor | None,
    coords: Tensor | None,
    patch_size: int,
    rotary_base: float,
) -> tuple[Tensor, Tensor]:
    queries, keys, values = _parts(qkv, coords, rotary_base)
    attended, log_sums = torch.zeros_like(values), values.new_zeros(qkv.shape[2], qkv.shape[0])
    for places, own, seen in _patches(order, offsets, patch_size):
        scores = torch.einsum("qhd,khd->hqk", queries[own], keys[seen])
        attended[own] = torch.einsum("hqk,khd->qhd", scores.softmax(2), values[seen])
        log_sums[:, places] = scores.logsumexp(2) / math.log(2)
    return attended.to(qkv.dtype), log_sums


def patch_attention_backward(
    grad: Tensor,
    attended: Tensor,
    log_sums: Tensor,
    qkv: Tensor,
    order: Tensor,
    offsets: Tensor | None,
    coords: Tensor | None,
    patch_size: int,
    rotary_base: float,
) -> Tensor:
    queries, keys, values = _parts(qkv, coords, rotary_base)
    to_queries, to_keys, to_values = values.new_zeros(3, *values.shape)
    for _, own, seen in _patches(order, offsets, patch_size):
        upstream = widen(grad[own])
        weights = torch.einsum("qhd,khd->hqk", queries[own], keys[seen]).softmax(2)
        slopes = torch.einsum("qhd,khd->hqk", upstream, values[seen])
        slopes = weights * (slopes - (weights * slopes).sum(2, keepdim=True))
        to_queries[own] = torch.einsum("hqk,khd->qhd", slopes, keys[seen]) / qkv.shape[3] ** 0.5
        to_keys[seen] += torch.einsum("hqk,qhd->khd", slopes, queries[own])
        to_values[seen] += torch.einsum("hqk,qhd->khd", weights, upstream)
    back = None if coords is None else -coords
    rotated = [rotate(part, back, rotary_base) for part in (to_queries, to_keys)]
    return torch.stack([*rotated, to_values], dim=1).to(qkv.dtype)
