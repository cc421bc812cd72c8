import pytest
import torch
from hypothesis import example, given
from support import ops as check

from layerzoo.ops import gather_neighbors, reduce_neighbors
from layerzoo.reference import gather as gather_reference
from layerzoo.reference import reduce as reduce_reference

KINDS = ["gather", "max", "min", "sum", "mean", "weighted"]


def apply(kind, features, index, weights):
    if kind == "gather":
        return gather_neighbors(features, index)
    if kind == "weighted":
        return reduce_neighbors(features, index, "sum", weights=weights)
    return reduce_neighbors(features, index, kind)


def oracle(kind, features, index, weights):
    """Slot by slot, as the definition reads."""
    clouds = torch.arange(len(index))[:, None]
    padded = torch.cat([features, features.new_zeros(len(index), 1, features.shape[2])], dim=1)
    if kind == "gather":
        return padded[clouds[:, None], index]
    result = padded[clouds, index.new_full(index.shape[:2], -1)]
    seen = torch.zeros(*index.shape[:2], 1)
    for k in range(index.shape[2]):
        value, filled = padded[clouds, index[:, :, k]], index[:, :, k, None] >= 0
        if kind in ("max", "min"):
            better = value > result if kind == "max" else value < result
            result = torch.where(filled & (better | (seen == 0)), value, result)
        else:
            result = result + value * (weights[:, :, k, None] if kind == "weighted" else 1)
        seen = seen + filled
    return result / seen.clamp(min=1) if kind == "mean" else result


def sample(device, kind, dtype=torch.float64, queries=5):
    features = torch.randn(2, 7, 4, dtype=dtype, device=device, requires_grad=True)
    index = torch.randint(-1, 7, (2, queries, 3), device=device)
    index[0, 0] = -1
    weights = torch.randn(index.shape, dtype=dtype, device=device, requires_grad=kind == "weighted")
    return lambda features, weights: apply(kind, features, index, weights), features, weights


@pytest.mark.parametrize("mode", ["default", "deterministic"])
@pytest.mark.parametrize("kind", KINDS)
@given(
    clouds=check.sizes([0, 1, 3]),
    points=check.sizes([0, 1, 50]),
    table=check.sizes([(0, 3), (4, 0), (1, 1), (7, 5), (131, 9)]),
    channels=check.sizes([0, 1, 3, 4, 16, 37]),
    dtype=check.float_types,
    index_type=check.index_types,
    layout=check.layouts,
)
@example(3, 50, (131, 9), 16, torch.bfloat16, torch.int32, "contiguous")
@example(3, 50, (131, 9), 16, torch.float32, torch.int64, "contiguous")
@example(1, 50, (131, 9), 37, torch.float64, torch.int64, "misaligned")
def test_matches_oracle(
    device, request, kind, mode, clouds, points, table, channels, dtype, index_type, layout
):
    if mode == "deterministic":
        request.getfixturevalue("deterministic")

    def random(*shape):
        return check.laid_out(torch.randn(shape, device=device).to(dtype), layout)

    index = torch.randint(-1, points, (clouds, *table), device=device, dtype=index_type)
    inputs = [
        random(clouds, points, channels).requires_grad_(),
        random(*index.shape).requires_grad_(),
    ]
    exact = [check.exact(tensor) for tensor in inputs]
    result = apply(kind, inputs[0], check.laid_out(index, layout), inputs[1])
    expected = oracle(kind, exact[0], index.cpu().long(), exact[1])
    assert result.dtype == dtype
    check.assert_rounded(result, expected, terms=table[1])

    upstream = random(*result.shape)
    grads = torch.autograd.grad(result, inputs, upstream, materialize_grads=True)
    wanted = torch.autograd.grad(expected, exact, upstream.cpu().double(), materialize_grads=True)
    check.assert_rounded(grads[0], wanted[0], terms=table[0] * table[1] / (points + 1) + 4)
    check.assert_rounded(grads[1], wanted[1], terms=channels)


@pytest.mark.parametrize("k", [0, 4])
def test_reference_equals_the_kernels(device, k):
    features = torch.randint(3, (2, 7, 5), device=device).double()
    features[0, 1], features[0, 2], features[1, 3] = torch.nan, -torch.inf, torch.inf
    index = torch.randint(-1, 7, (2, 40, k), device=device)
    rows, weights = torch.randn(2, 40, 5).to(features), torch.randn(2, 40, k).to(features)
    winners = torch.ops.layerzoo.max_neighbors(features, index, False)[1]
    for module, name, arguments in [
        (gather_reference, "gather_neighbors", (features, index)),
        (gather_reference, "scatter_neighbors", (rows, index, weights, None, 7, False)),
        (gather_reference, "scatter_neighbors", (rows, index, None, winners, 7, False)),
        (reduce_reference, "sum_neighbors", (features, index, weights, False)),
        (reduce_reference, "sum_neighbors", (features, index, None, True)),
        (reduce_reference, "max_neighbors", (features, index, False)),
        (reduce_reference, "max_neighbors", (features, index, True)),
        (reduce_reference, "dot_neighbors", (features, index, rows)),
    ]:
        native = getattr(torch.ops.layerzoo, name)(*arguments)
        torch.testing.assert_close(native, getattr(module, name)(*arguments), equal_nan=True)


@pytest.mark.cuda
@pytest.mark.parametrize("channels", [64, 66, 67])
def test_a_gather_larger_than_the_cache(channels):
    features = torch.randn(1, 1000, channels, device="cuda", dtype=torch.float16)
    slots = torch.cuda.get_device_properties(0).L2_cache_size // 100
    index = torch.randint(-1, 1000, (1, slots), device="cuda")
    expected = torch.nn.functional.pad(features[0], (0, 0, 0, 1))[index]
    assert torch.equal(gather_neighbors(features, index), expected)


def test_padding(device):
    features = torch.tensor([[[-10.0], [-20], [-30]]], device=device, requires_grad=True)
    index = torch.tensor([[2, 2, -1]], device=device)
    gathered = gather_neighbors(features, index)
    gathered.sum().backward()
    assert gathered.flatten().tolist() == [-30, -30, 0]
    assert features.grad.flatten().tolist() == [0, 0, 2]
    assert reduce_neighbors(features, index[None]).item() == -30


def test_a_tie_goes_to_the_first_slot_and_nan_is_passed_on(device):
    features = torch.tensor([[[5.0], [5], [torch.nan]]], device=device, requires_grad=True)
    index = torch.tensor([[[1, 0, -1], [0, 2, 1]]], device=device)
    for reduce in ("max", "min"):
        tied, spoiled = reduce_neighbors(features, index, reduce).flatten()
        assert spoiled.isnan()
        assert torch.autograd.grad(tied, features)[0].flatten().tolist() == [0, 1, 0]


def test_low_precision_sums(device):
    row = torch.ones(1, 1, 1, dtype=torch.bfloat16, device=device, requires_grad=True)
    index = torch.zeros(1, 1, 1000, dtype=torch.int64, device=device)
    gather_neighbors(row, index).sum().backward()
    assert row.grad.item() == reduce_neighbors(row, index, "sum").item() == 1000


def test_cancelling_gradients_repeat(device, deterministic):
    row = torch.ones(1, 1, 1, device=device, requires_grad=True)
    upstream = torch.tensor([[[2.0**24], [1], [-(2.0**24)]]], device=device)
    index = torch.zeros(1, 3, dtype=torch.int64, device=device)
    runs = [torch.autograd.grad(gather_neighbors(row, index), row, upstream)[0] for _ in range(100)]
    assert len({run.item() for run in runs}) == 1


@pytest.mark.parametrize("kind", KINDS)
def test_deterministic_mode_repeats(device, deterministic, kind):
    check.assert_repeats(*sample(device, kind, torch.float32, queries=3000))


@pytest.mark.parametrize("kind", KINDS)
def test_second_derivatives(device, kind):
    check.assert_twice_differentiable(*sample(device, kind))


def test_opcheck(device):
    _, features, weights = sample(device, "weighted")
    index = torch.randint(-1, 7, weights.shape, device=device)
    rows = torch.randn(2, 5, 4).to(features).requires_grad_()
    ops = torch.ops.layerzoo
    torch.library.opcheck(ops.gather_neighbors, (features, index))
    torch.library.opcheck(ops.scatter_neighbors, (rows, index, weights, None, 7, False))
    torch.library.opcheck(ops.sum_neighbors, (features, index, weights, True))
    torch.library.opcheck(ops.max_neighbors, (features, index, True))
    torch.library.opcheck(ops.dot_neighbors, (features, index, rows))


def every_kind(device):
    _, features, weights = sample(device, "weighted")
    index = torch.randint(-1, 7, weights.shape, device=device)
    return lambda *inputs: [apply(kind, *inputs) for kind in KINDS], features, index, weights


def test_compiles(device):
    check.assert_compiles(*every_kind(device))


@pytest.mark.cuda
def test_cuda_graph():
    check.assert_graph_replays(*every_kind("cuda"))


@pytest.mark.cuda
def test_cuda_graph_in_deterministic_mode(deterministic):
    check.assert_graph_replays(*every_kind("cuda"))


@pytest.mark.parametrize("bad", [-2, 3, 2**40])
@pytest.mark.parametrize(
    "op", [gather_neighbors, reduce_neighbors, gather_reference.gather_neighbors]
)
def test_index_out_of_range(op, bad):
    with pytest.raises(IndexError, match=f"index must be between -1 and 2, got {bad}"):
        op(torch.ones(1, 3, 2), torch.tensor([[[0, bad]]]))


@pytest.mark.cuda
@pytest.mark.parametrize("op", ["gather_neighbors", "reduce_neighbors"])
def test_bad_index_is_a_device_assertion(op):
    code = f"{op}(torch.ones(1, 3, 2).cuda(), torch.tensor([[[0, -2]]]).cuda())"
    check.assert_device_assertion(code, "index is out of range")


def test_errors_name_the_argument():
    features, index = torch.ones(1, 3, 2), torch.zeros(1, 2, 2, dtype=torch.int64)
    with pytest.raises(
        ValueError, match=r"index must have shape \(1, M\) or \(1, M, K\), got \(2,"
    ):
        gather_neighbors(features, index[0])
    with pytest.raises(ValueError, match=r"reduce must be one of .* got 'prod'"):
        reduce_neighbors(features, index, "prod")
    with pytest.raises(ValueError, match="weights go with reduce='sum'"):
        reduce_neighbors(features, index, weights=index.float())
    with pytest.raises(TypeError, match=r"features must be a tensor of .* got ndarray"):
        gather_neighbors(features.numpy(), index)
