"""A new op can't be left out of the tests of torch.func."""

import re

import pytest
import torch
from support.calls import CALLS, CLOUD, GPU_CALLS
from torch import func
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import layerzoo.compat.torch_cluster  # noqa: F401  # for the ops that only it registers

# Second halves, which the test of their op reaches; the ops under layers, which
# tests/zoo/test_zoo_autograd.py and tests/nn put through the transforms; and those that step aside
# for plain torch under a transform.
ELSEWHERE = re.compile(r".*_backward|_norm_.*|_filter_neighbors|_offset_max|_linear|_feed_forward")


def registered():
    return [name for name in torch._C._dispatch_get_all_op_names() if name.startswith("layerzoo::")]


def has_derivative(name):
    return not torch._C._dispatch_kernel_for_dispatch_key_is_fallthrough(name, "Autograd")


class Reached(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, op, types, arguments=(), options=None):
        self.names.add(op._schema.name)
        return op(*arguments, **options or {})


def test_every_op_has_the_rules_of_define():
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    assert len(registered()) > 50
    assert [n for n in registered() if not has_kernel(n, "FuncTorchDynamicLayerFrontMode")] == []


def test_every_op_with_a_derivative_is_among_the_calls():
    with Reached() as reached:
        for call in CALLS.values():
            x = CLOUD.double().cos().requires_grad_()
            torch.autograd.grad(call(x).sin().sum(), x, create_graph=True)
    missed = (name for name in registered() if name not in reached.names and has_derivative(name))
    names = {name.removeprefix("layerzoo::") for name in missed}
    uncalled = {name.lstrip("_") for name in names if not ELSEWHERE.fullmatch(name)}
    assert uncalled == set(GPU_CALLS), "add a call to CALLS in tests/support/calls.py"


@pytest.mark.cuda
@pytest.mark.parametrize("name", GPU_CALLS)
def test_ops_that_only_a_gpu_runs(name):
    def loss(x):
        return GPU_CALLS[name](x).float().sin().sum()

    samples = torch.randn(2, 8, 48, device="cuda")
    with Reached() as reached:
        expected = torch.stack([torch.autograd.functional.jacobian(loss, x) for x in samples])
    assert any(found.endswith(name) for found in reached.names)
    assert_close(func.vmap(func.grad(loss))(samples), expected)
    pushed = func.jvp(loss, (samples[0],), (samples[1],))[1]
    terms = expected[0] * samples[1]
    # Attention works in float16, which rounds each of the terms.
    rounding = torch.finfo(torch.float16).eps * terms.abs().sum().item()
    assert_close(pushed, terms.sum(), rtol=1e-4, atol=rounding if "attention" in name else 1e-4)
