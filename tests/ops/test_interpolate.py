import pytest
import torch
from support import ops as check

from layerzoo.ops import interpolate


def on_x_axis(values, device):
    return torch.tensor([[[value, 0.0, 0.0] for value in values]], device=device).requires_grad_()


def column(values, device):
    return torch.tensor(values, device=device).view(1, -1, 1).float().requires_grad_()


def sample(device):
    shapes = [(2, 5, 3), (2, 9, 3), (2, 9, 4)]
    return [torch.randn(shape, device=device).double().requires_grad_() for shape in shapes]


def test_weights_are_inverse_distances(device):
    query, points = on_x_axis([0], device), on_x_axis([1, 2, 4], device)
    features = column([7, 14, 28], device)
    result = interpolate(query, points, features)
    result.backward()
    assert result.item() == pytest.approx(12)
    assert features.grad.flatten().tolist() == pytest.approx([4 / 7, 2 / 7, 1 / 7])
    assert interpolate(query, points, features, power=2).item() == pytest.approx(28 / 3)


def test_too_few_points(device):
    query, points = on_x_axis([0], device), on_x_axis([1, 3], device)
    assert interpolate(query, points, column([10, 30], device)).item() == pytest.approx(15)


@pytest.mark.parametrize("power", [0.5, 1, 2])
@pytest.mark.parametrize("gap", [0, 1e-20])
def test_at_a_known_point(device, power, gap):
    inputs = on_x_axis([gap], device), on_x_axis([0, 2, 4], device), column([7, 14, 28], device)
    result = interpolate(*inputs, power=power)
    assert result.item() == pytest.approx(7)
    assert all(grad.isfinite().all() for grad in torch.autograd.grad(result, inputs))


def test_matches_oracle(device):
    query, points, features = sample(device)
    distance, index = torch.cdist(query, points).topk(4, largest=False)
    weights = torch.zeros(2, 5, 9).to(query).scatter(2, index, 1 / (distance**1.5 + 1e-8))
    expected = weights / weights.sum(2, keepdim=True) @ features
    torch.testing.assert_close(interpolate(query, points, features, 4, power=1.5), expected)


def test_rows_past_the_lengths_are_never_read(device):
    query, points, features = (tensor.detach() for tensor in sample(device))
    expected = interpolate(query[:1, :3], points[:1, :6], features[:1, :6])
    query[0, 3:] = points[0, 6:] = features[0, 6:] = torch.nan
    inputs = [tensor.requires_grad_() for tensor in (query, points, features)]
    query_lengths, lengths = torch.tensor([[3, 5], [6, 0]], device=device)
    result = interpolate(*inputs, query_lengths=query_lengths, lengths=lengths)
    torch.testing.assert_close(result[:1, :3], expected)
    assert not result[0, 3:].any() and not result[1].any()
    assert all(grad.isfinite().all() for grad in torch.autograd.grad(result.sum(), inputs))


@pytest.mark.parametrize("dtype", check.FLOAT_TYPES)
def test_keeps_the_type(device, dtype):
    assert interpolate(*(tensor.to(dtype) for tensor in sample(device))).dtype == dtype


def test_second_derivatives(device):
    check.assert_twice_differentiable(interpolate, *sample(device))


def test_compiles(device):
    check.assert_compiles(interpolate, *sample(device))


@pytest.mark.cuda
def test_cuda_graph():
    check.assert_graph_replays(interpolate, *sample("cuda"))


@pytest.mark.parametrize("power", [3, 8, 30])
@pytest.mark.parametrize("scale", [1e-3, 1, 1e5])
def test_a_high_power_does_not_overflow(device, power, scale):
    query = on_x_axis([0], device)
    points = on_x_axis([scale, 1.1 * scale, 1e4 * scale], device)
    features = column([1, 0, 0], device)
    found = interpolate(query, points, features, 4, power=power)
    exact = check.exact(points)
    weights = 1 / (exact[0, :, 0] ** power + 1e-8)
    expected = weights[0] / weights.sum()
    assert found.item() == pytest.approx(expected.item(), rel=1e-5)
    (gradient,), (wanted,) = (
        torch.autograd.grad(found, points),
        torch.autograd.grad(expected, exact),
    )
    torch.testing.assert_close(gradient.cpu() * scale, wanted.float() * scale, rtol=1e-4, atol=1e-6)
