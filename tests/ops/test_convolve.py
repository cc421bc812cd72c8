import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from support.ops import (
    FLOAT_TYPES,
    assert_compiles,
    assert_device_assertion,
    assert_graph_replays,
    assert_repeats,
    assert_twice_differentiable,
    exact,
    index_types,
    laid_out,
    layouts,
    sizes,
)

from layerzoo.nn import VoxelGrid
from layerzoo.ops import (
    NeighborTable,
    convolve_neighbors,
    neighbor_table,
    voxel_neighbors,
    voxelize,
)
from layerzoo.ops.convolve import _convolve, _correlate, convolve_and_normalize
from layerzoo.ops.voxel_neighbors import centred_window
from layerzoo.reference import convolve as reference


def plain(features, index, weight, bias=None):
    filled = F.pad(features, (0, 0, 0, 1))[index.long()]
    out = torch.einsum("qkc,kcn->qn", filled, weight)
    return out if bias is None else out + bias


def plain_transposed(features, index, weight, bias, sources):
    sent = torch.einsum("qc,kcn->qkn", features, weight).flatten(0, 1)
    out = sent.new_zeros(sources + 1, weight.shape[2])
    return out.index_add(0, index.flatten().long() + 1, sent)[1:] + bias


def random_table(rows, slots, sources, filled=0.4):
    index = torch.randint(max(sources, 1), (rows, slots))
    # Slots differ in how full they are, and some are empty throughout.
    chance = torch.rand(slots) * 3 * filled - filled / 2
    return index.where((torch.rand(rows, slots) < chance) & (sources > 0), -1)


def small_integers(*shape):
    """Their sums are exact in float32 in any order, so a result has just its last rounding."""
    return torch.randint(-3, 4, shape).double()


@pytest.fixture(params=[*FLOAT_TYPES, "tf32"], ids=str)
def dtype(request):
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("high" if request.param == "tf32" else "highest")
    yield torch.float32 if request.param == "tf32" else request.param
    torch.set_float32_matmul_precision(before)


@pytest.fixture(autouse=True)
def small_tables_are_ordered(monkeypatch):
    monkeypatch.setattr(neighbor_table, "_ENTRIES_WORTH_ORDERING", 1000)


def assert_exact(index, sources, channels, dtype, device, transposed=False, layout="contiguous"):
    rows, slots = index.shape
    values = [
        small_integers(rows if transposed else sources, channels[0]),
        small_integers(slots, *channels),
        small_integers(channels[1]),
    ]
    ours = [laid_out(value.to(device, dtype), layout).requires_grad_() for value in values]
    features, weight, bias = values = [value.to(device).requires_grad_() for value in values]
    index = index.to(device)
    table = NeighborTable(laid_out(index, layout), sources)
    out = convolve_neighbors(ours[0], table, *ours[1:], transposed=transposed)
    if transposed:
        expected = plain_transposed(features, index, weight, bias, sources)
    else:
        expected = plain(features, index, weight, bias)
    upstream = small_integers(*out.shape).to(device)
    found = out, *torch.autograd.grad(out, ours, laid_out(upstream.to(dtype), layout))
    wanted = expected, *torch.autograd.grad(expected, values, upstream)
    torch.testing.assert_close(found, [value.to(dtype) for value in wanted], rtol=0, atol=0)


@settings(max_examples=15)
@given(
    rows=sizes([0, 1, 7, 129, 300]),
    slots=sizes([1, 8, 27, 30, 125]),
    sources=sizes([0, 1, 40, 290]),
    channels=st.tuples(sizes([1, 4, 6, 16, 36, 64]), sizes([1, 3, 8, 36, 72])),
    index_type=index_types,
    transposed=st.booleans(),
    layout=layouts,
)
def test_values_and_gradients_are_exact(
    device, dtype, rows, slots, sources, channels, index_type, transposed, layout
):
    index = random_table(rows, slots, sources).to(index_type)
    assert_exact(index, sources, channels, dtype, device, transposed, layout)


@pytest.mark.cuda
@pytest.mark.parametrize(
    "channels",
    [(32, 32), (64, 48), (96, 96), (128, 120), (252, 252), (72, 384), (512, 256)],
    ids=str,
)
@pytest.mark.parametrize("rows", [700, 18_000])
def test_every_tile_shape_is_exact(dtype, channels, rows):
    assert_exact(random_table(rows, 9, rows + 11), rows + 11, channels, dtype, "cuda")


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("slots", "channels"), [(27, (128, 128)), (27, (250, 250)), (2, (2048, 128))], ids=str
)
def test_blocks_that_share_a_tile_are_exact(dtype, slots, channels):
    """Rows run from empty to full, so that tiles use from one to all of their blocks."""
    index = torch.stack([torch.randperm(900) for _ in range(slots)], 1)
    index = index.where(torch.arange(slots) < torch.linspace(-slots / 2, slots, 900)[:, None], -1)
    assert_exact(index, 900, channels, dtype, "cuda")


def test_many_rows_are_split_and_summed(device):
    assert_exact(random_table(9000, 3, 5000), 5000, (7, 81), torch.float32, device)


def test_no_row_is_lost_where_they_do_not_split_evenly(device):
    assert_exact(torch.randint(50, (9011, 2)), 50, (3, 5), torch.float32, device)


def test_float32_is_not_rounded_to_tf32(device):
    index, features, weight = (
        random_table(200, 27, 200),
        torch.randn(200, 32),
        torch.randn(27, 32, 32),
    )
    out = convolve_neighbors(features.to(device), index.to(device), weight.to(device))
    expected = plain(exact(features), index, exact(weight))
    torch.testing.assert_close(out.cpu().double(), expected, rtol=1e-5, atol=5e-5)


def test_autocast_keeps_the_weights_gradient_in_float32(device):
    index = torch.zeros(1025, 1, dtype=torch.int64, device=device)
    weight = torch.ones(1, 1, 1, device=device, requires_grad=True)
    with torch.autocast(device.type, torch.bfloat16):
        out = convolve_neighbors(torch.ones(1, 1, device=device), index, weight)
    out.sum().backward()
    assert out.dtype == torch.bfloat16
    assert weight.grad.item() == 1025  # which bfloat16 can't hold


def test_autocast_rounds_the_weights_as_a_matrix_product_does(device):
    weight = torch.tensor([[[1 + 2**-10], [-1.0]]], device=device)
    index = torch.zeros(1, 1, dtype=torch.int64, device=device)
    with torch.autocast(device.type, torch.bfloat16):
        assert convolve_neighbors(torch.ones(1, 2, device=device), index, weight).item() == 0


@pytest.mark.parametrize("transposed", [False, True])
def test_a_fused_norm_follows_a_table_that_is_its_own_mirror(device, transposed):
    grid = VoxelGrid.of(voxelize(torch.randn(60, 3, device=device), 1))
    table = grid._own_table(centred_window(3, 3, 1))
    features, weight = small_integers(len(grid.coords), 2), small_integers(27, 2, 3)
    arguments = features.to(device), table, weight.to(device), None
    norm = torch.nn.BatchNorm1d(3).to(device, torch.float64).eval().requires_grad_(False)
    torch.testing.assert_close(
        convolve_and_normalize(*arguments, transposed, norm, None, 0),
        norm(convolve_neighbors(*arguments, transposed=transposed)).relu(),
    )


def test_a_fused_norm_adds_each_row_its_own_residual(device):
    table = NeighborTable(random_table(700, 8, 40).to(device), 40)
    features, weight, residual = (
        small_integers(*shape).to(device) for shape in [(40, 2), (8, 2, 3), (700, 3)]
    )
    norm = torch.nn.BatchNorm1d(3).to(device, torch.float64).eval().requires_grad_(False)
    torch.testing.assert_close(
        convolve_and_normalize(features, table, weight, None, False, norm, residual, 0.25),
        F.leaky_relu(norm(convolve_neighbors(features, table, weight)) + residual, 0.25),
    )


def test_mixed_types_are_promoted(device):
    features, weight = torch.ones(1, 1, device=device).half(), torch.ones(1, 1, 1, device=device)
    index = torch.zeros(1, 1, dtype=torch.int32, device=device)
    assert convolve_neighbors(features, index, weight).dtype == torch.float32


def test_a_padded_batch_is_its_clouds(device):
    features, weight = torch.randn(3, 20, 5, device=device), torch.randn(4, 5, 6, device=device)
    index = torch.randint(-1, 20, (3, 9, 4), device=device)
    expected = torch.stack([plain(*cloud, weight) for cloud in zip(features, index, strict=True)])
    torch.testing.assert_close(convolve_neighbors(features, index, weight), expected)


def test_nan_reaches_only_the_rows_that_read_it(device):
    features = (
        torch.ones(3, 8, device=device)
        .half()
        .index_fill(0, torch.tensor(0, device=device), torch.nan)
    )
    index = torch.tensor([[0, 1], [-1, 2], [-1, -1]], device=device)
    out = convolve_neighbors(features, index, features.new_ones(2, 8, 8))
    assert out[:, 0].nan_to_num(-1).tolist() == [-1, 8, 0]


@pytest.mark.parametrize("transposed", [False, True])
def test_second_derivatives(device, transposed):
    table = NeighborTable(random_table(5, 3, 4, 0.7).to(device), 4)
    shapes = (5 if transposed else 4, 2), (3, 2, 3), (3,)
    inputs = [
        torch.randn(s, dtype=torch.float64, device=device, requires_grad=True) for s in shapes
    ]
    assert_twice_differentiable(
        lambda x, weight, bias: convolve_neighbors(x, table, weight, bias, transposed=transposed),
        *inputs,
    )


def test_a_table_that_served_inference_trains_afterwards(device):
    index = random_table(300, 8, 300).to(device)
    table, weight = NeighborTable(index, 300), torch.randn(8, 4, 4, device=device)
    features = torch.randn(300, 4, device=device, requires_grad=True)
    with torch.inference_mode():
        expected = convolve_neighbors(features, table, weight, transposed=True)
    out = convolve_neighbors(features, table, weight, transposed=True)
    out.sum().backward()
    torch.testing.assert_close(out, expected)


def on_voxels(features, weight, coords):
    return convolve_neighbors(features, voxel_neighbors(coords), weight)


def voxel_inputs(device, rows=500):
    features = torch.randn(rows, 8, device=device, requires_grad=True)
    weight = (torch.randn(27, 8, 5, device=device) / 10).requires_grad_()
    return features, weight, torch.randint(-6, 6, (rows, 3), dtype=torch.int32, device=device)


def test_repeats_in_deterministic_mode(device, deterministic):
    assert_repeats(on_voxels, *voxel_inputs(device, 3000), runs=3)


def test_the_number_of_threads_changes_nothing():
    features, weight, coords = voxel_inputs("cpu", 6000)
    threads, results = torch.get_num_threads(), []
    for count in (1, 3):
        torch.set_num_threads(count)
        out = on_voxels(features, weight, coords)
        results.append((out, *torch.autograd.grad(out.square().sum(), (features, weight))))
    torch.set_num_threads(threads)
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.slow
def test_compiles(device, deterministic):
    assert_compiles(on_voxels, *voxel_inputs(device))


@pytest.mark.cuda
def test_graph_replays(deterministic):
    assert_graph_replays(on_voxels, *voxel_inputs("cuda"))


@pytest.mark.parametrize("transposed", [False, True])
def test_the_reference_agrees(device, transposed):
    index = random_table(300, 8, 50).to(device)
    table = NeighborTable(index, 50)._prepare(True, True, True)
    turned = reference.transpose_table(table.rows, 50, True, True)
    plain_table = table._replace(reverse=turned[0], links=turned[1])
    features = small_integers(300 if transposed else 50, 3).to(device)
    parameters = small_integers(8, 3, 5).to(device), small_integers(5).to(device)
    out = _convolve(features, *parameters, *table, transposed, False)
    assert out.equal(
        reference.convolve_neighbors(features, *parameters, *plain_table, transposed, False)
    )
    arguments = features, out, *table, transposed, False, False
    assert _correlate(*arguments).equal(reference.correlate_neighbors(*arguments))
    assert table.rows.equal(reference.flatten_table(index[None], 50))


@pytest.mark.cuda
def test_rows_are_ordered_by_their_filled_slots():
    patterns = random_table(4, 27, 1, 0.5)
    index = patterns[torch.randint(4, (1000,))].cuda().int()
    order = neighbor_table.order_rows(index)
    assert order.sort().values.equal(torch.arange(1000, device="cuda", dtype=torch.int32))
    assert len(index[order].unique_consecutive(dim=0)) == len(patterns.unique(dim=0))


@pytest.mark.cuda
def test_more_than_2_to_the_31_elements():
    if torch.cuda.mem_get_info()[0] < 24 << 30:
        pytest.skip("needs 24 GB of free memory")
    rows = (1 << 25) + 3
    features = torch.zeros(rows, 64, dtype=torch.float16, device="cuda")
    features[-1] = 1
    weight = torch.eye(64, dtype=torch.float16, device="cuda")[None].requires_grad_()
    index = torch.arange(rows, dtype=torch.int32, device="cuda")[:, None]
    out = convolve_neighbors(features.requires_grad_(), index, weight)
    assert out.equal(features)
    out.backward(features.detach())
    assert features.grad.equal(features)
    assert weight.grad.eq(1).all()


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"index": torch.full((2, 3), 4)}, IndexError, "between -1 and 3, got 4"),
        ({"index": torch.full((2, 3), -2)}, IndexError, "between -1 and 3, got -2"),
        ({"index": torch.zeros(2, 3)}, TypeError, "index must be a tensor of int32 or int64"),
        ({"weight": torch.ones(2, 5, 6)}, ValueError, r"weight must have shape \(3, 5, C'\)"),
        ({"bias": torch.ones(5)}, ValueError, r"bias must have shape \(6,\)"),
        ({"transposed": True}, TypeError, "needs a NeighborTable"),
        (
            {"index": NeighborTable._of(torch.zeros(2, 3, dtype=torch.int32), 9)},
            ValueError,
            r"features must have shape \(9, C\)",
        ),
    ],
)
def test_bad_arguments(change, error, message):
    index, weight = torch.zeros(2, 3, dtype=torch.int64), torch.ones(3, 5, 6)
    with pytest.raises(error, match=message):
        convolve_neighbors(torch.ones(4, 5), **{"index": index, "weight": weight, **change})


@pytest.mark.cuda
@pytest.mark.slow
def test_an_index_out_of_range_is_a_device_assertion():
    assert_device_assertion(
        "convolve_neighbors(*(torch.ones(s, dtype=t).cuda() for s, t in "
        "[((1, 1), None), ((1, 1), torch.int32), ((1, 1, 1), None)]))",
        "index is out of range",
    )
