"""The max of 64 channels over groups of three rows on average, as in a scene network's pooling."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from benchmarks.case import EAGER, Case, Setup, agrees_with, as_call
from layerzoo.ops import reduce_by_index, reduce_segments

ROWS, GROUPS = 380_000, 127_000


def plain_by_index(values: Tensor, index: Tensor) -> Tensor:
    zeros, places = values.new_zeros(GROUPS, values.shape[1]), index[:, None].expand_as(values)
    return zeros.scatter_reduce_(0, places, values, "amax", include_self=False)


def plain_segments(values: Tensor, offsets: Tensor) -> Tensor:
    return torch.segment_reduce(values, "max", offsets=offsets, unsafe=True)


def cases(setup: Setup) -> Iterator[Case]:
    numbers = torch.arange(GROUPS, device=setup.device)  # so that no group is empty
    index = torch.cat([numbers, torch.randint(GROUPS, (ROWS - GROUPS,), device=setup.device)])
    index = index[torch.randperm(ROWS, device=setup.device)]
    offsets = torch.nn.functional.pad(index.bincount().cumsum(0), (1, 0))
    # No value repeats within a group, since torch shares a tie's gradient out.
    values = (torch.randperm(ROWS)[:, None].add(1) * torch.randn(64)).to(setup.device)
    for name, op, plain, groups in (
        ("reduce_segments", reduce_segments, plain_segments, offsets),
        (
            "reduce_by_index",
            partial(reduce_by_index, count=GROUPS, reduce="max"),
            plain_by_index,
            index,
        ),
    ):
        for suffix, upstream in (("", []), (" + backward", [torch.randn_like(values[:GROUPS])])):
            inputs = values.detach().requires_grad_(bool(upstream)), groups
            ours, theirs = (as_call(f, *inputs, upstream=upstream) for f in (op, plain))
            rivals = {EAGER: partial(as_call, plain, *inputs, upstream=upstream)}
            yield Case(name + suffix, "380,000 rows, C=64", ours, agrees_with(ours, theirs), rivals)
