"""What holds for every op alike."""

import math

import numpy
import pytest
import torch
from support.calls import CALLS, CLOUD, LABELS

from layerzoo import ops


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
