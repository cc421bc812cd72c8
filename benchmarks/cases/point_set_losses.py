"""The chamfer, Sinkhorn and earth mover's distances, with gradients to both clouds."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from benchmarks.case import EAGER, Call, Case, Setup, agrees_with, as_call
from layerzoo.ops import chamfer_distance, earth_movers_distance, knn, sinkhorn_divergence
from layerzoo.reference import sinkhorn as reference


class Empty(torch.autograd.Function):
    """A loss that launches nothing."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, y: Tensor) -> Tensor:
        ctx.save_for_backward(x, y)
        return x.new_empty(())

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, ...]:
        return tuple(map(torch.empty_like, ctx.saved_tensors))


def dense_chamfer(x: Tensor, y: Tensor) -> Tensor:
    squared = torch.cdist(x, y).square()
    return squared.min(dim=2).values.mean() + squared.min(dim=1).values.mean()


def chamfer_from_knn(x: Tensor, y: Tensor) -> Tensor:
    return knn(x, y, 1).squared_distance.mean() + knn(y, x, 1).squared_distance.mean()


def chamfer_over(
    find_nearest: Callable[[Tensor, Tensor], Tensor], x: Tensor, y: Tensor, upstream: list[Tensor]
) -> Call:
    """With a peer's search, which gives a (B, N, 1) index."""

    def mean_distance(points: Tensor, others: Tensor) -> Tensor:
        nearest = others.take_along_dim(find_nearest(points.detach(), others.detach()), dim=1)
        return (points - nearest).square().sum(2).mean()

    return as_call(lambda x, y: mean_distance(x, y) + mean_distance(y, x), x, y, upstream=upstream)


def keops_chamfer(x: Tensor, y: Tensor, upstream: list[Tensor]) -> Call:
    from pykeops.torch import LazyTensor

    def find_nearest(points: Tensor, others: Tensor) -> Tensor:
        return LazyTensor(points[:, :, None]).sqdist(LazyTensor(others[:, None])).argmin(dim=2)

    return chamfer_over(find_nearest, x, y, upstream)


def torchbvh_chamfer(x: Tensor, y: Tensor, upstream: list[Tensor]) -> Call:
    from torchbvh import BVH

    def find_nearest(points: Tensor, others: Tensor) -> Tensor:
        with BVH(others) as tree:
            return tree.knn(points, 4)[0][..., :1].long()  # 4 is its smallest k

    return chamfer_over(find_nearest, x, y, upstream)


def pytorch3d_chamfer(x: Tensor, y: Tensor, upstream: list[Tensor]) -> Call:
    from pytorch3d.loss import chamfer_distance

    return as_call(lambda x, y: chamfer_distance(x, y)[0], x, y, upstream=upstream)


def geomloss_sinkhorn(backend: str, x: Tensor, y: Tensor, upstream: list[Tensor]) -> Call:
    from geomloss import SamplesLoss

    if backend == "online":
        import pykeops  # noqa: F401 (GeomLoss fails late without it)

    loss = SamplesLoss(blur=0.05, scaling=0.5, backend=backend)
    return as_call(lambda x, y: loss(x, y).mean(), x, y, upstream=upstream)


def chamfer_case(setup: Setup, name: str) -> Case:
    """A cloud against itself plus noise of 1% of its deviation."""
    x = setup.clouds(name).contiguous()
    y = x + 0.01 * x.std() * torch.randn_like(x)
    x, y = x.clone().requires_grad_(), y.requires_grad_()
    # Large enough to lift a mean's gradients above the check's absolute tolerance.
    upstream = [x.new_tensor(x.numel())]
    ours = as_call(chamfer_distance, x, y, upstream=upstream)
    rivals = {
        "pykeops": partial(keops_chamfer, x, y, upstream),
        "torchbvh": partial(torchbvh_chamfer, x, y, upstream),
        "pytorch3d": partial(pytorch3d_chamfer, x, y, upstream),
    }
    if name == "objects":  # the others' distance matrices take tens of gigabytes
        rivals[EAGER] = partial(as_call, dense_chamfer, x, y, upstream=upstream)
    expected = as_call(chamfer_from_knn, x, y, upstream=upstream)
    check = agrees_with(ours, expected, rtol=1e-4, atol=1e-4)
    # What autograd itself costs on this host, which is most of the time for small clouds.
    baselines = {"an empty autograd.Function": as_call(Empty.apply, x, y, upstream=upstream)}
    return Case("chamfer_distance + backward", name, ours, check, rivals, baselines)


def sinkhorn_case(setup: Setup) -> Case:
    """Each object against the next."""
    x = setup.clouds("objects").contiguous()
    x, y = x.clone().requires_grad_(), x.roll(-1, 0).requires_grad_()
    upstream = [x.new_ones(())]

    def check() -> None:
        pairs = (x[:2].detach(), y[:2].detach(), None, None, 0.05, 0.5)
        solved = torch.ops.layerzoo.sinkhorn_divergence(*pairs)
        torch.testing.assert_close(
            solved, reference.sinkhorn_divergence(*pairs), rtol=1e-4, atol=1e-7
        )

    rivals = {
        f"geomloss {backend}": partial(geomloss_sinkhorn, backend, x, y, upstream)
        for backend in ("tensorized", "online")
    }
    ours = as_call(sinkhorn_divergence, x, y, upstream=upstream)
    return Case("sinkhorn_divergence + backward", "objects", ours, check, rivals)


def exact_earth_movers(x: Tensor, y: Tensor) -> Tensor:
    """(B,), by scipy's exact assignment on the CPU."""
    from scipy.optimize import linear_sum_assignment

    costs = torch.cdist(x.detach().double(), y.detach().double()).cpu()
    match = torch.stack([torch.from_numpy(linear_sum_assignment(cost)[1]) for cost in costs])
    return (x - y.take_along_dim(match.to(y.device)[..., None], dim=1)).norm(dim=2).mean(dim=1)


def earth_movers_case(setup: Setup) -> Case:
    """Each object against the next."""
    x = setup.clouds("objects").contiguous()
    x, y = x.clone().requires_grad_(), x.roll(-1, 0).requires_grad_()
    upstream = [x.new_ones(())]
    check = agrees_with(
        lambda: earth_movers_distance(x[:2], y[:2], reduction="none"),
        lambda: exact_earth_movers(x[:2], y[:2]),
        rtol=0.01,
        atol=0,
    )
    exact = partial(as_call, lambda x, y: exact_earth_movers(x, y).mean(), x, y, upstream=upstream)
    ours = as_call(earth_movers_distance, x, y, upstream=upstream)
    rivals = {"scipy exact": exact} if setup.device.type == "cpu" else {}  # no peer of a GPU
    return Case("earth_movers_distance + backward", "objects", ours, check, rivals)


def cases(setup: Setup) -> Iterator[Case]:
    for name in ("objects", "tiles", "sweep"):
        yield chamfer_case(setup, name)
    yield sinkhorn_case(setup)
    yield earth_movers_case(setup)
