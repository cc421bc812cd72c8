import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.ops import (
    assert_compiles,
    assert_device_assertion,
    assert_graph_replays,
    assert_repeats,
    assert_rounded,
    assert_twice_differentiable,
    exact,
    float_types,
    index_types,
    laid_out,
    layouts,
    sizes,
)

from layerzoo.ops import reduce_by_index, reduce_segments, softmax_by_index
from layerzoo.reference import segments as reference

REDUCTIONS = ["max", "min", "sum", "mean"]
FOLDS = {
    "max": lambda rows: rows.max(0).values,
    "min": lambda rows: rows.min(0).values,
    "sum": lambda rows: rows.sum(0),
    "mean": lambda rows: rows.mean(0),
}
# Around the lengths at which kernels cut a segment, alone and among many short ones.
LENGTHS = [
    [],
    [0, 0],
    [1, 0, 5, 2, 0],
    [127, 128, 0, 129, 191, 192],
    [2047, 1, 2048, 0, 3071, 3072],
    [9001],
    [1, 2, 0] * 30 + [700, 128, 127] + [3] * 100,
]


def offsets_of(lengths):
    return torch.tensor([0, *lengths]).cumsum(0)


def shuffled_index(lengths, left_out):
    index = torch.repeat_interleave(torch.tensor([left_out, *lengths])) - 1
    return index[torch.randperm(len(index))]


def looped(values, index, count, reduce):
    groups = [values[index == group] for group in range(count)]
    rows = [FOLDS[reduce](rows) if len(rows) else rows.sum(0) for rows in groups]
    return torch.stack(rows) if rows else values[:0]


def looped_softmax(values, index, count):
    shares = values * 0
    for group in range(count):
        shares[index == group] = values[index == group].softmax(0)
    return shares


def assert_matches(function, oracle, values, terms, gradient_slack=None):
    twin = exact(values.requires_grad_())
    found, expected = function(values), oracle(twin)
    assert found.dtype == values.dtype
    assert_rounded(found, expected, terms)
    upstream = torch.randn_like(found)
    (gradient,) = torch.autograd.grad(found, values, upstream)
    (wanted,) = torch.autograd.grad(expected, twin, upstream.cpu().double())
    if gradient_slack is None:
        assert_rounded(gradient, wanted)
    else:
        torch.testing.assert_close(gradient.cpu().double(), wanted, rtol=0, atol=gradient_slack)


cases = given(
    channels=sizes([0, 1, 3, 8, 36, 136]),
    dtype=float_types,
    index_type=index_types,
    layout=layouts,
    reduce=st.sampled_from(REDUCTIONS),
    left_out=sizes([0, 3, 2500]),
)
few = settings(max_examples=80 if torch.cuda.is_available() else 8)
all_lengths = pytest.mark.parametrize("lengths", LENGTHS, ids=range(len(LENGTHS)))


@all_lengths
@few
@cases
def test_reductions_match_a_loop(
    device, lengths, channels, dtype, index_type, layout, reduce, left_out
):
    count, terms = len(lengths), max(lengths, default=1)
    index = shuffled_index(lengths, left_out)
    # Rounded, so that there are ties.
    values = laid_out(torch.randn(len(index), channels).round(decimals=1).to(device, dtype), layout)
    on_device = laid_out(index.to(device, index_type), layout)
    assert_matches(
        lambda x: reduce_by_index(x, on_device, count, reduce),
        lambda x: looped(x, index, count, reduce),
        values,
        terms,
    )
    runs = index.sort().values.roll(-left_out)
    offsets = offsets_of(lengths).to(device, index_type)
    assert_matches(
        lambda x: reduce_segments(x, offsets, reduce),
        lambda x: looped(x, runs, count, reduce),
        values,
        terms,
    )


@all_lengths
@settings(few, max_examples=few.max_examples // 2)
@given(channels=sizes([1, 3, 8]), dtype=float_types, layout=layouts, left_out=sizes([0, 2500]))
def test_softmax_matches_a_loop(device, lengths, channels, dtype, layout, left_out):
    index, count = shuffled_index(lengths, left_out), len(lengths)
    values = laid_out((torch.randn(len(index), channels) + 100).to(device, dtype), layout)
    assert_matches(
        lambda x: softmax_by_index(x, index.to(device), count),
        lambda x: looped_softmax(x, index, count),
        values,
        terms=1,
        gradient_slack=8 * torch.finfo(dtype).eps,
    )


@pytest.mark.parametrize("count", [3, 1023, 1024, 8189, 8190, 30_000])
def test_the_kernels_match_the_reference(device, count):
    index = torch.randint(-1, count, (20_011,), device=device)
    values = torch.randn(len(index), 4, device=device, dtype=torch.float64)
    values[::1001, 0], values[::7, 1] = math.nan, -math.inf
    offsets, order = torch.ops.layerzoo.group_rows(index, count)
    expected = reference.group_rows(index, count)
    assert torch.equal(offsets, expected[0])
    assert torch.equal(index[order], index[expected[1]])
    if device.type == "cpu":  # where a group's rows ascend
        assert torch.equal(order, index.argsort(stable=True))
    assert torch.equal(order.sort().values, torch.arange(len(index), device=device))
    folded, winners = reference.max_segments(values, offsets, order, False)
    for name, first, *rest in [
        ("sum_segments", values, True),
        ("max_segments", values, False),
        ("max_segments", values, True),
        ("softmax_segments", values),
        ("spread_segments", folded, winners, len(index), False),
        ("spread_segments", folded, None, len(index), True),
    ]:
        found = getattr(torch.ops.layerzoo, name)(first, offsets, order, *rest)
        wanted = getattr(reference, name)(first, offsets, order, *rest)
        torch.testing.assert_close(found, wanted, equal_nan=True)


def test_special_values(device):
    inf, nan = math.inf, math.nan
    values = torch.tensor([-inf, -inf, 1, nan, nan, -inf, 2, nan], device=device).requires_grad_()
    index = torch.tensor([0, 0, 1, 1, 1, 3, 3, -1], device=device)
    found = reduce_by_index(values, index, 4, "max")
    torch.testing.assert_close(
        found.tolist(), [-inf, nan, 0, 2.0], equal_nan=True, check_dtype=False
    )
    assert torch.autograd.grad(found.sum(), values)[0].tolist() == [1, 0, 0, 1, 0, 0, 1, 0]
    shares = softmax_by_index(values, index, 4)
    assert shares[:5].isnan().all()
    assert shares[5:].tolist() == [0, 1, 0]


def test_small_shares_keep_their_precision(device):
    values = torch.stack([torch.zeros(900), torch.linspace(0, -85, 900)]).to(device)
    shares = softmax_by_index(values, torch.zeros(2, dtype=torch.int64, device=device), 1)
    torch.testing.assert_close(shares.double(), values.double().softmax(0), rtol=5e-7, atol=0)


def everything(values, index, offsets):
    count = offsets.shape[0] - 1
    return [
        *(reduce_segments(values, offsets, reduce) for reduce in REDUCTIONS),
        *(reduce_by_index(values, index, count, reduce) for reduce in REDUCTIONS),
        softmax_by_index(values, index, count),
    ]


def inputs(lengths, device, *shape, dtype=torch.float64):
    index = shuffled_index(lengths, 1).to(device)
    values = torch.randn(len(index), *shape, device=device, dtype=dtype, requires_grad=True)
    return values, index, offsets_of(lengths).to(device)


def test_second_derivatives(device):
    values, *rest = inputs([2, 0, 3], device, 2, 1)
    assert_twice_differentiable(lambda x: torch.cat(everything(x, *rest)), values)


@pytest.mark.slow
def test_compiles(device):
    assert_compiles(everything, *inputs([4, 0, 6], device, 5))


@pytest.mark.cuda
def test_graph_replays():
    assert_graph_replays(everything, *inputs([400, 0, 6000], "cuda", 8))


def test_deterministic_mode_repeats(device, deterministic):
    assert_repeats(everything, *inputs([5000, 3, 700], device, 4, dtype=torch.float32), runs=3)


@pytest.mark.cuda
def test_more_than_2_31_elements():
    values = torch.ones(2**23 + 64, 256, device="cuda", dtype=torch.bfloat16)
    values[-1] = 3
    offsets = torch.tensor([0, 2**23, len(values)], device="cuda")
    assert reduce_segments(values, offsets, "sum").unique().tolist() == [66, 2**23]
    reduce_segments(values.requires_grad_(), offsets).sum().backward()
    assert values.grad.sum(1).nonzero().flatten().tolist() == [0, len(values) - 1]


@pytest.mark.parametrize(
    ("offsets", "message"),
    [
        ([2, 5], "got 2 at position 0"),
        ([0, 4, 3, 5], "got 3 at position 2"),
        ([0, 6], "at most the 5 rows, got 6"),
        ([], "start at 0, got none"),
    ],
)
def test_bad_offsets_are_named(offsets, message):
    with pytest.raises(ValueError, match=message):
        reduce_segments(torch.ones(5, 2), torch.tensor(offsets, dtype=torch.int64))


def test_bad_arguments_are_named():
    values, index = torch.ones(2, 3), torch.tensor([0, 2])
    with pytest.raises(IndexError, match="index must be between -1 and 1, got 2"):
        reduce_by_index(values, index, 2)
    with pytest.raises(ValueError, match=r"index must have shape \(2,\)"):
        softmax_by_index(values, index[:1], 3)
    with pytest.raises(ValueError, match="reduce must be one of"):
        reduce_by_index(values, index, 3, "add")
    with pytest.raises(TypeError, match="values must be a tensor of float"):
        reduce_segments(index, index)


@pytest.mark.cuda
@pytest.mark.slow
def test_bad_offsets_stop_a_gpu():
    code = "reduce_segments(torch.ones(5, 2).cuda(), torch.tensor([0, 6]).cuda())"
    assert_device_assertion(code, "offsets must rise")
