"""The host time of an array op, beside the barest autograd.Function over DLPack.

The input is so small that the kernel's own time doesn't count.
"""

import importlib.util
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from benchmarks.case import Case, Setup, agrees_with, as_call
from layerzoo.interop import array_op

SIZE = 1024


@array_op
def square(x: Any) -> Any:
    return x * x


@square.gradient
def _(grad: Tensor, output: Tensor, x: Tensor) -> Tensor:
    return 2 * x * grad


def cases(setup: Setup) -> Iterator[Case]:
    library = "cupy" if setup.device.type == "cuda" else "numpy"
    if not importlib.util.find_spec(library):
        print(f"left out array_op: {library} is not installed", file=sys.stderr)
        return
    from_dlpack = importlib.import_module(library).from_dlpack

    class Square(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, x: Tensor) -> Tensor:
            ctx.save_for_backward(x)
            array = from_dlpack(x.detach())
            return torch.from_dlpack(array * array)

        @staticmethod
        def backward(ctx: Any, grad: Tensor) -> Tensor:
            return 2 * ctx.saved_tensors[0] * grad

    x = torch.randn(SIZE, device=setup.device, requires_grad=True)
    for name, upstream in (("array_op", []), ("array_op + backward", [torch.randn_like(x)])):
        ours, by_hand, plain = (
            as_call(function, x, upstream=upstream)
            for function in (square, Square.apply, torch.square)
        )
        baselines = {"hand-written Function": by_hand}
        check = agrees_with(ours, plain)
        yield Case(name, f"{SIZE} values", ours, check, baselines=baselines, wraps=True)
