"""BatchNorm, a residual and ReLU on the rows of a scene, in training."""

import copy
from collections.abc import Iterator

import torch
from torch import Tensor

from benchmarks.case import Case, Setup, agrees_with, as_call, torch_rivals
from layerzoo.nn import BatchNormAct


def case(setup: Setup, channels: int) -> Case:
    on_gpu = setup.device.type == "cuda"
    shape, dtype = (400_000 if on_gpu else 40_000, channels), torch.half if on_gpu else torch.float
    *inputs, upstream = (torch.randn(shape, device=setup.device, dtype=dtype) for _ in range(3))
    inputs = [tensor.requires_grad_() for tensor in inputs]
    layer = BatchNormAct(channels).to(setup.device)
    norm = copy.deepcopy(layer.norm)

    def plain(features: Tensor, residual: Tensor) -> Tensor:
        return (norm(features) + residual).relu()

    return Case(
        "BatchNormAct + backward",
        f"{shape}, {str(dtype).removeprefix('torch.')}, with a residual",
        as_call(layer, *inputs, upstream=[upstream]),
        agrees_with(as_call(layer, *inputs), as_call(plain, *inputs), rtol=2e-3, atol=4e-3),
        torch_rivals(plain, *inputs, upstream=[upstream]),
    )


def cases(setup: Setup) -> Iterator[Case]:
    yield from (case(setup, channels) for channels in (32, 256))
