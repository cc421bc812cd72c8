"""Each way to replay a model from a CUDA graph trains it as eager mode does."""

import copy

import pytest
import torch
from support.twins import assert_near, unsettle

from layerzoo import models

pytestmark = pytest.mark.cuda

SMALL = {
    models.Stack: {"widths": (32,), "embedding": 16},
    models.DGCNN: {"widths": (16, 16), "embedding": 16, "k": 6},
    models.PointNet2: {"strides": (2,), "radii": (0.4,), "k": (16,), "widths": ((32, 32, 32),)},
    models.PointNeXt: {"strides": (2, 2), "radius": 0.4},
}


def graphed(model, points):
    state = copy.deepcopy(model.state_dict())
    torch.cuda.make_graphed_callables(model, (points.clone(),))
    model.load_state_dict(state)  # The warm-up has moved the running statistics.


def compiled(model, points):
    torch.compiler.reset()
    model.compile(mode="reduce-overhead", fullgraph=True)


def last_step(model, batches):
    for points in batches:
        model.zero_grad()
        result = model(points)
        result.sin().sum().backward()
    gradients = {name: parameter.grad for name, parameter in model.named_parameters()}
    return {"result": result.detach(), **gradients, **dict(model.named_buffers())}


@pytest.mark.parametrize("model_class", SMALL)
@pytest.mark.parametrize("prepare", [graphed, pytest.param(compiled, marks=pytest.mark.slow)])
def test_replays_follow_their_input(model_class, prepare):
    model = unsettle(model_class(5, dropout=0.0, **SMALL[model_class])).cuda().double()
    batches = torch.rand(4, 6, 90, 3, device="cuda", dtype=torch.float64)
    expected = last_step(copy.deepcopy(model), batches)
    prepare(model, batches[0])
    assert_near(last_step(model, batches), expected, 1e-6)
