"""The quadratic loss and cross entropy, with their backward passes."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.case import Case, Setup, agrees_with, as_call, torch_rivals
from layerzoo.ops import cross_entropy, quadratic_loss


def plain_quadratic(values: Tensor) -> Tensor:
    return (2 * values * values).mean()


def cases(setup: Setup) -> Iterator[Case]:
    device = setup.device
    values = torch.randn(2**26, device=device, requires_grad=True)
    logits = torch.randn(2**20, 20, device=device, requires_grad=True)
    target = torch.randint(20, (2**20,), device=device)
    # Large enough to lift a mean's gradients above the check's absolute tolerance.
    upstream = [torch.tensor(2.0**20, device=device)]
    for op, label, plain, inputs in (
        (quadratic_loss, "2²⁶ values", plain_quadratic, (values,)),
        (cross_entropy, "(2²⁰, 20)", F.cross_entropy, (logits, target)),
    ):
        ours = as_call(op, *inputs, upstream=upstream)
        yield Case(
            f"{op.__name__} + backward",
            label,
            ours,
            agrees_with(ours, as_call(plain, *inputs, upstream=upstream)),
            torch_rivals(plain, *inputs, upstream=upstream),
        )
