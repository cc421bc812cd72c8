"""Gathering and reducing 64 channels over each object's 20 nearest neighbours."""

from collections.abc import Iterator

import torch
from torch import Tensor

from benchmarks.case import Case, Setup, agrees_with, as_call, torch_rivals
from layerzoo.ops import gather_neighbors, knn, reduce_neighbors


def plain_gather(features: Tensor, index: Tensor) -> Tensor:
    rows = index.flatten(1).unsqueeze(2).expand(-1, -1, features.shape[2])
    return features.gather(1, rows).unflatten(1, index.shape[1:])


def plain_max(features: Tensor, index: Tensor) -> Tensor:
    return plain_gather(features, index).max(2).values


def cases(setup: Setup) -> Iterator[Case]:
    points = setup.clouds("objects")
    index = knn(points, points, 20).index
    features = torch.randn(*points.shape[:2], 64, device=setup.device)
    for op, plain in ((gather_neighbors, plain_gather), (reduce_neighbors, plain_max)):
        for name, upstream in (
            (op.__name__, []),
            (f"{op.__name__} + backward", [torch.randn_like(op(features, index))]),
        ):
            inputs = (features.detach().requires_grad_(bool(upstream)), index)
            ours = as_call(op, *inputs, upstream=upstream)
            yield Case(
                name,
                "objects, k=20, C=64",
                ours,
                agrees_with(ours, as_call(plain, *inputs, upstream=upstream), atol=2e-5, rtol=1e-6),
                torch_rivals(plain, *inputs, upstream=upstream),
            )
