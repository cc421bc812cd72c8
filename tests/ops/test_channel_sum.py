import pytest
import torch
from hypothesis import example, given, strategies
from support.ops import (
    assert_compiles,
    assert_graph_replays,
    assert_rounded,
    assert_twice_differentiable,
    exact,
    float_types,
    index_types,
    laid_out,
    layouts,
    sizes,
)

from layerzoo.ops.channel_sum import sum_channels


def oracle(features, index, weights):
    padded = torch.nn.functional.pad(features, (0, 1))  # which -1 selects
    rows = padded.mT[torch.arange(len(index)).view(-1, 1, 1), index.long()]
    return (rows if weights is None else rows * weights.unsqueeze(3)).sum(2).mT


@given(
    shape=strategies.tuples(
        sizes([2, 0, 1]), sizes([5, 0, 1, 8, 19]), sizes([33, 1, 700]), sizes([7, 0, 1, 1100])
    ),
    k=sizes([3, 0, 1]),
    is_weighted=strategies.booleans(),
    dtype=float_types,
    index_type=index_types,
    layout=layouts,
)
@example((2, 6, 6400, 9000), 3, True, torch.float32, torch.int32, "contiguous")
@example((2, 6, 6401, 9000), 3, True, torch.float32, torch.int32, "contiguous")
def test_matches_oracle(device, shape, k, is_weighted, dtype, index_type, layout):
    clouds, channels, points, queries = shape
    features = laid_out(torch.randn(clouds, channels, points, device=device).to(dtype), layout)
    index = torch.randint(-1, points, (clouds, queries, k), device=device, dtype=index_type)
    wide = torch.promote_types(dtype, torch.float32)
    weights = torch.rand(index.shape, device=device, dtype=wide) if is_weighted else None
    expected = oracle(exact(features), index.cpu(), exact(weights) if is_weighted else None)
    assert_rounded(sum_channels(features, laid_out(index, layout), weights), expected, k)


def arguments(device, dtype=torch.float32):
    features = torch.randn(2, 3, 5, device=device, dtype=dtype, requires_grad=True)
    weights = torch.randn(2, 4, 3, device=device, dtype=dtype, requires_grad=True)
    return features, torch.randint(-1, 5, (2, 4, 3), device=device), weights


def test_second_derivatives(device):
    assert_twice_differentiable(sum_channels, *arguments(device, torch.float64))


def test_opcheck(device):
    torch.library.opcheck(torch.ops.layerzoo.sum_channels, arguments(device))


def test_compiles(device):
    assert_compiles(sum_channels, *arguments(device))


@pytest.mark.cuda
def test_cuda_graph():
    assert_graph_replays(sum_channels, *arguments("cuda"))


def test_an_index_out_of_range_is_refused():
    with pytest.raises(IndexError, match="index must be between -1 and 4, got 5"):
        sum_channels(torch.zeros(1, 2, 5), torch.tensor([[[5]]]), None)
