"""Checks the C++ autograd functions against the references: libtorch_checks.py LIBRARY DEVICE.

A script, since a process can't hold both the C++ front end and layerzoo.ops.
"""

import functools
import sys

import torch
from torch.autograd import gradcheck, gradgradcheck
from torch.testing import assert_close

from layerzoo.reference.neighbor_fill import neighbor_fill
from layerzoo.reference.quadratic_loss import quadratic_loss


def check(op, reference, floats, *rest):
    assert_close(op(*floats, *rest), reference(*floats, *rest))
    assert gradcheck(lambda *inputs: op(*inputs, *rest), floats, nondet_tol=1e-12)
    assert gradgradcheck(lambda *inputs: op(*inputs, *rest), floats, nondet_tol=1e-12)

    # create_graph may take another path, whose values gradgradcheck takes on trust.
    result = op(*floats, *rest)
    total = sum(part.sin().sum() for part in (result if isinstance(result, tuple) else [result]))
    with_graph = torch.autograd.grad(total, floats, create_graph=True)
    assert_close(with_graph, torch.autograd.grad(total, floats))


def main(library, device):
    torch.ops.load_library(library)
    torch.manual_seed(0)
    ops = torch.ops.layerzoo
    leaf = functools.partial(torch.randn, dtype=torch.float64, device=device, requires_grad=True)
    maps = [leaf(2, channels, 3) for channels in (1, 2, 3)]
    check(ops.neighbor_fill, neighbor_fill, maps, torch.randint(4, (2, 2, 2), device=device))
    for reduction in ("mean", "sum", "none"):
        check(ops.quadratic_loss, quadratic_loss, [leaf(2, 3), leaf(2, 3)], 0.7, reduction)
        check(ops.quadratic_loss, quadratic_loss, [leaf(2, 3)], None, 2.0, reduction)


if __name__ == "__main__":
    main(*sys.argv[1:])
