import pytest
import torch
from hypothesis import example, given, strategies
from support.ops import (
    assert_compiles,
    assert_graph_replays,
    assert_repeats,
    assert_rounded,
    assert_twice_differentiable,
    exact,
    float_types,
    laid_out,
    layouts,
    sizes,
)

from layerzoo.ops._neighbor_filter import filter_neighbors
from layerzoo.reference import neighbor_filter as reference


def oracle(x, y, z, offsets, taps, slopes):
    maps, k = torch.stack([x, y, z], 1).unflatten(3, offsets.shape[2:]), offsets.shape[2]
    smoothed = torch.einsum("backn,ack->bacn", maps, taps)
    sloped = torch.einsum("backn,ack,bakn->bacn", maps, slopes, offsets)
    return (smoothed + sloped).flatten(1, 2) / k


def arguments(device, shape=(2, 2, 3, 4), dtype=torch.float32, layout="contiguous"):
    clouds, channels, k, points = shape
    wide = torch.promote_types(dtype, torch.float32)
    kinds = 3 * [((clouds, channels, k * points), dtype)]
    kinds += [((clouds, 3, k, points), wide), *2 * [((3, channels, k), wide)]]
    values = (torch.randn(size, device=device).to(kind) for size, kind in kinds)
    return [laid_out(value, layout).requires_grad_() for value in values]


@given(
    shape=strategies.tuples(
        sizes([2, 0, 1]), sizes([3, 0, 1]), sizes([5, 1, 16]), sizes([8, 0, 1, 37, 1024, 2052])
    ),
    dtype=float_types,
    layout=layouts,
)
@example((2, 3, 5, 2052), torch.float32, "contiguous")
@example((2, 3, 5, 2052), torch.bfloat16, "contiguous")
@example((2, 3, 5, 2052), torch.float32, "misaligned")
def test_values_and_gradients_match_the_oracle(device, shape, dtype, layout):
    inputs = arguments(device, shape, dtype, layout)
    exact_inputs = [exact(value) for value in inputs]
    result, expected = filter_neighbors(*inputs), oracle(*exact_inputs)
    assert result.dtype == dtype
    assert_rounded(result, expected, terms=shape[2])

    upstream = laid_out(torch.randn_like(result), layout)
    gradients = torch.autograd.grad(result, inputs, upstream)
    exact_gradients = torch.autograd.grad(expected, exact_inputs, exact(upstream))
    terms = [1, 1, 1, shape[1], *2 * [shape[0] * shape[3]]]
    for found, wanted, count in zip(gradients, exact_gradients, terms, strict=True):
        assert_rounded(found, wanted, count)


def test_the_reference_equals_the_kernels(device):
    inputs = [value.detach() for value in arguments(device)]
    result = filter_neighbors(*inputs)
    torch.testing.assert_close(result, reference.filter_neighbors(*inputs))
    torch.testing.assert_close(
        torch.ops.layerzoo._filter_neighbors_backward(result, *inputs),
        reference.filter_neighbors_backward(result, *inputs),
    )


def test_second_derivatives(device):
    assert_twice_differentiable(filter_neighbors, *arguments(device, (1, 2, 2, 3), torch.float64))


def test_gradients_repeat(device):
    assert_repeats(filter_neighbors, *arguments(device, (3, 4, 5, 3000)), runs=3)


def test_opcheck(device):
    torch.library.opcheck(torch.ops.layerzoo._filter_neighbors, arguments(device))


def test_compiles(device):
    assert_compiles(filter_neighbors, *arguments(device))


@pytest.mark.cuda
def test_cuda_graph():
    assert_graph_replays(filter_neighbors, *arguments("cuda"))
