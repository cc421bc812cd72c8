"""Patch attention and the Lovász loss, with their backward passes, at a scene network's sizes."""

from collections.abc import Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.case import EAGER, Case, Setup, agrees_with, as_call
from layerzoo.ops import lovasz_softmax, patch_attention

PATCH = 1024


def flash_attention(qkv: Tensor, order: Tensor, inverse: Tensor, turns: Tensor | None) -> Tensor:
    """Torch's own attention between two gathers. The rows fill whole patches."""
    parts = list(qkv.index_select(0, order).unbind(1))
    if turns is not None:
        for number in range(2):
            u, v = parts[number].unflatten(2, (3, 2, 3)).unbind(3)
            turned = [u * turns[0] - v * turns[1], v * turns[0] + u * turns[1]]
            parts[number] = torch.stack(turned, dim=3).flatten(2).to(qkv.dtype)
    attended = F.scaled_dot_product_attention(
        *(part.unflatten(0, (-1, PATCH)).transpose(1, 2) for part in parts)
    )
    return attended.transpose(1, 2).flatten(0, 1).index_select(0, inverse)


def plain_lovasz(logits: Tensor, target: Tensor) -> Tensor:
    """All classes in one sort; each of them is among the targets."""
    hits = F.one_hot(target).T.float()
    errors, order = (hits - logits.softmax(1).T).abs().sort(descending=True)
    hits = hits.gather(1, order)
    total = hits.sum(1, keepdim=True)
    jaccard = 1 - (total - hits.cumsum(1)) / (total + (1 - hits).cumsum(1))
    return (errors * F.pad(jaccard, (1, 0)).diff()).sum(1).mean()


def attention_case(device: torch.device, patches: int, heads: int, channels: int) -> Case:
    rows = patches * PATCH
    qkv = torch.randn(rows, 3, heads, channels, device=device).half().requires_grad_()
    order, upstream = torch.randperm(rows, device=device), [torch.randn_like(qkv[:, 0])]
    coords, turns = None, None
    if channels == 18:
        coords = torch.randint(200, (rows, 3), device=device)
        angles = coords[order, None, :, None] * 100 ** (-torch.arange(3, device=device) / 3)
        turns = torch.stack([angles.cos(), angles.sin()])
    ours = as_call(partial(patch_attention, coords=coords), qkv, order, upstream=upstream)
    plain = as_call(flash_attention, qkv, order, order.argsort(), turns, upstream=upstream)
    return Case(
        "patch_attention + backward",
        f"{rows:,} rows, {heads} heads of {channels}, float16" + (", rotary" * (channels == 18)),
        ours,
        agrees_with(ours, plain, rtol=0.01, atol=0.005),
        {EAGER: lambda: plain},
    )


def cases(setup: Setup) -> Iterator[Case]:
    if setup.device.type != "cuda":  # where both are torch's own ops
        return
    for sizes in ((368, 4, 16), (84, 16, 16), (84, 14, 18)):
        yield attention_case(setup.device, *sizes)
    logits = torch.randn(380_000, 19, device=setup.device, requires_grad=True)
    inputs = logits, torch.randint(19, (380_000,), device=setup.device)
    upstream = [torch.ones((), device=setup.device)]
    ours, plain = (as_call(f, *inputs, upstream=upstream) for f in (lovasz_softmax, plain_lovasz))
    yield Case(
        "lovasz_softmax + backward",
        "(380,000, 19)",
        ours,
        agrees_with(ours, plain, rtol=1e-4, atol=1e-7),
        {EAGER: lambda: plain},
    )
