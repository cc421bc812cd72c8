"""Each point's 20 nearest neighbours in feature space, as in DGCNN."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from benchmarks.case import EAGER, Call, Case, Setup
from layerzoo.ops import knn

K = 20


def with_product(features: Tensor) -> Call:
    def search() -> Tensor:
        norms = features.square().sum(2).unsqueeze(1)
        return torch.baddbmm(norms, features, features.mT, alpha=-2).topk(K, largest=False).indices

    return search


def with_flashlib(features: Tensor) -> Call:
    from flashlib import flash_knn

    return lambda: flash_knn(features, features, K)


def check(features: Tensor) -> None:
    index, squared_distance = knn(features, features, K)
    true = torch.cdist(features.double(), features.double()).square()
    nearest = true.topk(K, largest=False).values
    for found in (squared_distance.double(), true.gather(2, index)):
        torch.testing.assert_close(found, nearest, rtol=2e-6, atol=1e-9)


def cases(setup: Setup) -> Iterator[Case]:
    on_cpu = setup.device.type == "cpu"
    clouds = 4 if on_cpu else 32
    for width, dtype in ((64, "float32"), (128, "float32"), (64, "bfloat16")):
        if on_cpu and dtype != "float32":
            continue
        features = torch.randn(clouds, 1024, width, device=setup.device).to(getattr(torch, dtype))
        rivals = {EAGER: partial(with_product, features)}
        if not on_cpu:
            rivals["flashlib"] = partial(with_flashlib, features)
        yield Case(
            "knn",
            f"features ({clouds}, 1024, {width}), {dtype}, k={K}",
            partial(knn, features, features, K),
            partial(check, features),
            rivals,
        )
