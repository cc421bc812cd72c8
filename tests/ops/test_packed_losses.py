"""The losses between packed batches are those between the same clouds, padded."""

import pytest
import torch
from hypothesis import given, settings, strategies
from support.ops import assert_graph_replays, index_types, sizes
from support.packed import packed
from support.pairs import loss_and_gradients
from torch.nn.utils.rnn import pad_sequence
from torch.testing import assert_close

from layerzoo import nn, ops, reference

lengths = sizes([0, 1, 5, 128, 131])
pairs = strategies.lists(strategies.tuples(lengths, lengths), min_size=1, max_size=4)
LOSSES = [ops.chamfer_distance, ops.sinkhorn_divergence]


def assert_as_padded(loss, pairs, dimensions, device, *types, **options):
    (x, x_offsets), (y, y_offsets) = (
        packed(side, dimensions, device, *types) for side in zip(*pairs, strict=True)
    )
    n, m = x_offsets.diff(), y_offsets.diff()

    def padded(x, y):
        x, y = (pad_sequence(rows.split(k.tolist()), True) for rows, k in ((x, n), (y, m)))
        return loss(x, y, x_lengths=n, y_lengths=m, **options)

    upstream = torch.randn(len(pairs) if options.get("reduction") == "none" else ())
    offsets = {"x_offsets": x_offsets, "y_offsets": y_offsets}
    found = loss_and_gradients(loss, x, y, upstream, **offsets, **options)
    assert_close(found, loss_and_gradients(padded, x, y, upstream), rtol=1e-5, atol=1e-7)


@pytest.mark.parametrize("loss", LOSSES)
@settings(max_examples=15)
@given(
    pairs,
    sizes([2, 3, 5, 9]),
    sizes([torch.float32, torch.float64]),
    index_types,
    sizes(["mean", "sum", "none"]),
)
def test_values_and_gradients(device, loss, pairs, dimensions, dtype, index_type, reduction):
    assert_as_padded(loss, pairs, dimensions, device, dtype, index_type, reduction=reduction)


@pytest.mark.parametrize(
    "pairs", [[(7, 300), (0, 4), (200, 50)], [(90_000, 50_000), (5, 0), (70, 33)]]
)
@pytest.mark.parametrize("in_order", [False, True])
def test_each_kernel_of_chamfer(device, pairs, in_order, request):
    if in_order:
        request.getfixturevalue("deterministic")
    assert_as_padded(ops.chamfer_distance, pairs, 3, device, metric="euclidean", reduction="none")


def small_batch(device):
    (x, x_offsets), (y, y_offsets) = (packed(n, 3, device) for n in ([6, 0, 9, 2], [4, 3, 7, 0]))
    return x, y, x_offsets, y_offsets


def test_the_references_agree(device):
    batch, kernels = small_batch(device), torch.ops.layerzoo
    expected = reference.sinkhorn.sinkhorn_divergence_packed(*batch, 0.1, 0.5)
    assert_close(kernels.sinkhorn_divergence_packed(*batch, 0.1, 0.5), expected, atol=1e-4, rtol=0)
    expected = reference.chamfer.chamfer_distance_packed(*batch, "euclidean", "mean")
    assert_close(kernels.chamfer_distance_packed(*batch, "euclidean", "mean"), expected)
    arguments = (expected[0], *batch, *expected[1:], "euclidean", "mean", False)
    expected = reference.chamfer.chamfer_distance_packed_backward(*arguments)
    assert_close(kernels.chamfer_distance_packed_backward(*arguments), expected)


@pytest.mark.parametrize(
    ("module", "loss"), [(nn.ChamferLoss, LOSSES[0]), (nn.SinkhornLoss, LOSSES[1])]
)
def test_modules_take_offsets_and_none_mean_one_cloud(module, loss):
    x, y, x_offsets, y_offsets = small_batch("cpu")
    offsets = {"x_offsets": x_offsets, "y_offsets": y_offsets}
    assert module()(x, y, **offsets) == loss(x, y, **offsets)
    assert module()(x, y) == loss(x[None], y[None])


@pytest.mark.cuda
@pytest.mark.parametrize("loss", LOSSES)
def test_replays_in_a_graph(loss):
    x, y, x_offsets, y_offsets = small_batch("cuda")
    offsets = {"x_offsets": x_offsets, "y_offsets": y_offsets}
    assert_graph_replays(lambda x, y: loss(x, y, **offsets), x.requires_grad_(), y)


@pytest.mark.parametrize("loss", LOSSES)
def test_bad_offsets_are_named(loss):
    x, y, x_offsets, y_offsets = small_batch("cpu")
    for message, clouds, options in [
        ("y_offsets must end at the number of rows, 14", (x, y), {"y_offsets": x_offsets}),
        (r"y_offsets must have shape \(5,\)", (x, y), {"y_offsets": y_offsets[1:]}),
        ("x_offsets and y_offsets go together", (x, y), {}),
        ("y_lengths go with padded", (x, y), {"y_lengths": y_offsets.diff()}),
        ("x_offsets go with packed", (x[None], y[None]), {}),
    ]:
        with pytest.raises(ValueError, match=message):
            loss(*clouds, x_offsets=x_offsets, **options)
