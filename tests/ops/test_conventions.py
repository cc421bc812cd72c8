"""What holds for every op alike."""

import math

import numpy
import pytest
import torch
from torch.autograd import forward_ad

from layerzoo import ops

INDEX = torch.tensor([[[0, 2], [1, -1]]])
CLOUD = torch.arange(12.0).view(1, 4, 3).sin()
LABELS = torch.tensor([[0, 2, 1, 1]])
# Each takes one (1, 4, 3) tensor.
CALLS = {
    "neighbor_fill": lambda x: ops.neighbor_fill(x, x, x, INDEX + 1)[0],
    "knn": lambda x: ops.knn(CLOUD, x, 2).squared_distance,
    "ball_query": lambda x: ops.ball_query(x, CLOUD, 100, 2).squared_distance,
    "gather_neighbors": lambda x: ops.gather_neighbors(x, INDEX),
    "reduce_neighbors": lambda x: ops.reduce_neighbors(x, INDEX),
    "interpolate": lambda x: ops.interpolate(CLOUD, CLOUD, x),
    "quadratic_loss": ops.quadratic_loss,
    "cross_entropy": lambda x: ops.cross_entropy(x, LABELS),
    "chamfer_distance": lambda x: ops.chamfer_distance(x, CLOUD),
    "sinkhorn_divergence": lambda x: ops.sinkhorn_divergence(CLOUD, x),
}
calls = pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)


@calls
def test_forward_mode_is_refused_and_never_gives_zero(call):
    x, tangent = torch.randn(2, 1, 4, 3)
    with pytest.raises(NotImplementedError, match="no forward-mode derivative"):
        torch.func.jvp(call, (x,), (tangent,))
    expected = call(x)
    with forward_ad.dual_level():
        assert torch.equal(call(x), expected)
        with pytest.raises(NotImplementedError, match="no forward-mode derivative"):
            call(forward_ad.make_dual(x, tangent))


@calls
def test_the_advised_jvp_agrees_with_the_gradient(call):
    x, tangent = torch.randn(2, 1, 4, 3)
    _, found = torch.autograd.functional.jvp(call, x, tangent)
    (gradient,) = torch.autograd.grad(call(x.requires_grad_()).sum(), x)
    torch.testing.assert_close(found.sum(), (gradient * tangent).sum())


@pytest.mark.parametrize("name", ["gather_neighbors", "quadratic_loss", "sinkhorn_divergence"])
def test_a_sparse_tensor_is_refused(name):
    with pytest.raises(TypeError, match=r"takes dense tensors, got torch\.sparse_coo"):
        CALLS[name](CLOUD.to_sparse())


@pytest.mark.parametrize("value", [math.inf, math.nan])
@pytest.mark.parametrize(
    ("op", "inputs", "option"),
    [
        (ops.interpolate, (CLOUD, CLOUD, CLOUD), "power"),
        (ops.quadratic_loss, (CLOUD,), "scale"),
        (ops.cross_entropy, (CLOUD, LABELS), "focal_gamma"),
        (ops.sinkhorn_divergence, (CLOUD, CLOUD), "blur"),
    ],
)
def test_options_must_be_finite(op, inputs, option, value):
    with pytest.raises(ValueError, match=f"{option} must be finite"):
        op(*inputs, **{option: value})


def test_an_array_of_one_element_serves_as_a_count_or_radius():
    expected = ops.ball_query(CLOUD, CLOUD, 1.5, 2)
    for make in (torch.tensor, numpy.array):
        assert torch.equal(ops.ball_query(CLOUD, CLOUD, make(1.5), make(2)).index, expected.index)
        with pytest.raises(TypeError, match="radius must be a number"):
            ops.ball_query(CLOUD, CLOUD, make([1.0, 2.0]), 2)
        for k in (2.0, [1, 2]):
            with pytest.raises(TypeError, match="k must be an integer"):
                ops.ball_query(CLOUD, CLOUD, 1.5, make(k))


def test_logits_in_torchs_layout_get_a_hint():
    with pytest.raises(ValueError, match="pass dim=1"):
        ops.cross_entropy(CLOUD.mT, LABELS)
