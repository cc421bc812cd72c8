import subprocess
import sys

import pytest
import torch
from support.cli import TINY_SHAPES, train
from support.plain_layers import normalize
from torch.testing import assert_close

from layerzoo.nn import CupyPool
from layerzoo.nn._cupy_max import neighbor_max


def make_inputs(device, points=37, dtype=torch.float64, index_dtype=torch.int64):
    index = torch.randint(-1, points, (2, points, 5), device=device, dtype=index_dtype)
    index[1, 2] = -1
    floats = [torch.randn(2, points, width, device=device, dtype=dtype) for width in (3, 4)]
    return floats[0].requires_grad_(), floats[1].requires_grad_(), index


def by_definition(layer, points, features, index):
    clouds = torch.arange(len(points), device=points.device)[:, None, None]
    edges = layer.from_features(features[clouds, index])
    edges = edges + layer.from_points(points[clouds, index] - points[:, :, None])
    pooled = edges.masked_fill(index[..., None] < 0, -torch.inf).amax(2).nan_to_num(neginf=0)
    return normalize(layer.norm, pooled, counted=(index >= 0).any(dim=2)).relu()


@pytest.mark.parametrize("index_dtype", [torch.int32, torch.int64])
@pytest.mark.parametrize("in_order", [False, True])
def test_values_and_gradients_follow_the_definition(device, index_dtype, in_order, request):
    if in_order:
        request.getfixturevalue("deterministic")
    layer = CupyPool(4, 7, 5).to(device, torch.float64)
    inputs = make_inputs(device, index_dtype=index_dtype)
    results = layer(*inputs), by_definition(layer, *inputs)
    upstream, leaves = torch.randn_like(results[0]), [*inputs[:2], *layer.parameters()]
    assert_close(*results)
    assert_close(*(torch.autograd.grad(result, leaves, upstream) for result in results))


def test_second_derivatives(device):
    _, values, index = make_inputs(device, points=4)
    assert torch.autograd.gradgradcheck(
        lambda values: neighbor_max(values, index)[0] ** 2, (values,), nondet_tol=1e-12
    )


def test_empty_slots_ties_and_nan(device):
    values = torch.tensor([-10, -30, -30, torch.nan], device=device).view(1, 4, 1).requires_grad_()
    index = torch.tensor([[[2, 1, -1], [-1, -1, -1], [0, 3, 1], [-1, 1, 0]]], device=device)
    largest, _ = neighbor_max(values, index)
    largest.sum().backward()
    assert_close(largest.flatten().tolist(), [-30.0, 0.0, torch.nan, -10.0], equal_nan=True)
    assert values.grad.flatten().tolist() == [1, 0, 1, 1]


def test_deterministic_gradients_repeat(device, deterministic):
    values = torch.randn(1, 4096, 2, device=device, requires_grad=True)
    largest, _ = neighbor_max(values, torch.zeros(1, 4096, 1, dtype=torch.int64, device=device))
    upstream = torch.randn_like(largest)
    runs = [torch.autograd.grad(largest, values, upstream, True)[0] for _ in range(20)]
    assert all(torch.equal(run, runs[0]) for run in runs)


def test_autocast_far_from_the_origin(device):
    layer = CupyPool(4, 7, 5).to(device)
    points, features, index = make_inputs(device, dtype=torch.float32)
    with torch.autocast(device.type, torch.bfloat16):
        result = layer(points + 4096, features, index)
    assert_close(result.float(), layer(points, features, index), atol=0.06, rtol=0)


def test_bad_arguments_are_named():
    layer = CupyPool(4, 7, 5)
    points, features, index = make_inputs("cpu", dtype=torch.float32)
    with pytest.raises(ValueError, match=r"index must have shape \(2, 37, k\)"):
        layer(points, features, index[:, :9])
    for wrong in (-2, 37):
        with pytest.raises(IndexError, match=f"between -1 and 36, got {wrong}"):
            layer(points, features, torch.full_like(index, wrong))


@pytest.mark.cuda
def test_an_index_out_of_range_is_a_device_side_assertion():
    script = (
        "import torch; from layerzoo.nn._cupy_max import neighbor_max;"
        "neighbor_max(torch.ones(1, 1, 1).cuda(), torch.tensor([[[1]]]).cuda())[0].cpu()"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode != 0 and "index is out of range" in done.stdout + done.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    ("accelerator", "trainer"),
    [
        ("cpu", "default"),
        pytest.param("cuda", "default", marks=pytest.mark.cuda),
        pytest.param("cuda", "fast", marks=pytest.mark.cuda),
    ],
)
def test_trains(accelerator, trainer, tmp_path):
    result = train(
        tmp_path / "run",
        *TINY_SHAPES,
        "layer=cupy_pool",
        "data.train_size=160",
        "data.test_size=80",
        "trainer.max_epochs=3",
        f"trainer={trainer}",
        f"trainer.accelerator={accelerator}",
    )
    assert result["test"]["accuracy"] > 0.3
