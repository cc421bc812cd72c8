import pytest
import torch
from hypothesis import example, given
from support import ops as check

from layerzoo.ops import neighbor_fill
from layerzoo.reference import neighbor_fill as reference


def oracle(features, neighbors):
    slots = neighbors.cpu().long().flatten(1)
    filled = features.new_zeros(*features.shape[:2], slots.shape[1])
    cloud, slot = torch.nonzero(slots > 0, as_tuple=True)
    filled[cloud, :, slot] = features[cloud, :, slots[cloud, slot] - 1]
    return filled


def sample(device, points=7, dtype=torch.float64, queries=5):
    maps = [torch.randn(2, c, points, dtype=dtype, device=device) for c in (2, 1, 3)]
    neighbors = torch.randint(-1, points + 1, (2, queries, 4), device=device)
    return *(features.requires_grad_() for features in maps), neighbors


def test_gradient_goes_to_the_neighbour(device):
    x = torch.tensor([[[10.0, 20, 30]]], device=device, requires_grad=True)
    neighbors = torch.tensor([[[2, 0], [2, 3], [2, 1]]], device=device)
    nx, ny, _ = neighbor_fill(x, 2 * x.detach(), x.detach(), neighbors)
    nx.sum().backward()
    assert nx.flatten().tolist() == [20, 0, 20, 30, 20, 10]
    assert ny.flatten().tolist() == [40, 0, 40, 60, 40, 20]
    assert x.grad.flatten().tolist() == [1, 3, 1]


@pytest.mark.parametrize("mode", ["default", "deterministic"])
@given(
    clouds=check.sizes([0, 1, 3]),
    channels=check.sizes([(1, 1, 1), (0, 2, 5), (4, 4, 4), (9, 1, 8)]),
    points=check.sizes([0, 1, 33, 1024, 1025, 4096, 4097, 13001]),
    table=check.sizes([(0, 3), (1, 1), (7, 3), (64, 8), (1031, 8), (1367, 3)]),
    dtype=check.float_types,
    index_type=check.index_types,
    layout=check.layouts,
)
@example(2, (9, 1, 8), 4096, (1031, 8), torch.float32, torch.int32, "contiguous")
@example(2, (9, 1, 8), 13001, (1031, 8), torch.bfloat16, torch.int64, "contiguous")
@example(2, (0, 2, 5), 13001, (1367, 3), torch.float32, torch.int32, "misaligned")
@example(1, (4, 4, 4), 1, (1031, 8), torch.float64, torch.int32, "contiguous")
def test_matches_oracle(
    device, request, mode, clouds, channels, points, table, dtype, index_type, layout
):
    if mode == "deterministic":
        request.getfixturevalue("deterministic")

    def random(*shape):
        return check.laid_out(torch.randn(shape, device=device).to(dtype), layout)

    maps = [random(clouds, c, points).requires_grad_() for c in channels]
    neighbors = torch.randint(-2, points + 1, (clouds, *table), device=device, dtype=index_type)
    filled = neighbor_fill(*maps, check.laid_out(neighbors, layout))
    upstream = [random(*result.shape) for result in filled]
    grads = torch.autograd.grad(filled, maps, upstream)
    plain = reference.neighbor_fill(*maps, neighbors)
    plain_grads = reference.neighbor_fill_backward(*upstream, neighbors, points, False)
    for i, features in enumerate(map(check.exact, maps)):
        expected = oracle(features, neighbors)
        assert filled[i].dtype == grads[i].dtype == dtype
        assert torch.equal(filled[i].cpu().double(), expected)
        assert torch.equal(filled[i], plain[i])
        (grad,) = torch.autograd.grad(expected, features, upstream[i].cpu().double())
        for actual in (grads[i], plain_grads[i]):
            check.assert_rounded(actual, grad, terms=table[0] * table[1] / (points + 1) + 4)


def test_second_derivatives(device):
    *maps, neighbors = sample(device)
    check.assert_twice_differentiable(lambda *maps: neighbor_fill(*maps, neighbors), *maps)


def test_opcheck(device):
    *maps, neighbors = sample(device)
    torch.library.opcheck(torch.ops.layerzoo.neighbor_fill, (*maps, neighbors))
    grads = [filled.detach().requires_grad_() for filled in neighbor_fill(*maps, neighbors)]
    torch.library.opcheck(torch.ops.layerzoo.neighbor_fill_backward, (*grads, neighbors, 7, False))


def test_compiles(device):
    check.assert_compiles(neighbor_fill, *sample(device))


@pytest.mark.cuda
@pytest.mark.parametrize("points", [7, 13001])
def test_cuda_graph(points):
    check.assert_graph_replays(neighbor_fill, *sample("cuda", points))


@pytest.mark.parametrize("points", [7, 13001])
def test_deterministic_mode_repeats(device, deterministic, points):
    *maps, neighbors = sample(device, points, torch.float32, queries=3000)
    check.assert_repeats(neighbor_fill, *maps, neighbors % 5)


@pytest.mark.parametrize("points", [1, 13001])
def test_half_gradients_are_summed_in_float32(device, points):
    x = torch.ones(1, 1, points, dtype=torch.bfloat16, device=device, requires_grad=True)
    neighbors = torch.ones(1, 100, 10, dtype=torch.int32, device=device)
    neighbor_fill(x, x.detach(), x.detach(), neighbors)[0].sum().backward()
    assert x.grad[0, 0, 0] == 1000


def test_empty_slots_ignore_nan(device):
    x = torch.full((1, 1, 2), torch.nan, device=device, requires_grad=True)
    nx, _, _ = neighbor_fill(x, x, x, torch.tensor([[[0, -5]]], device=device))
    nx.backward(torch.full_like(nx, torch.nan))
    assert nx.tolist() == x.grad.tolist() == [[[0, 0]]]


def test_mixed_types_are_promoted_and_only_the_table_is_saved():
    x, y, z, neighbors = sample("cpu", dtype=torch.float32)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        filled = neighbor_fill(x.half(), y.bfloat16(), z, neighbors)
    assert [result.dtype for result in filled] == [torch.float32] * 3
    assert [tensor.data_ptr() for tensor in saved] == [neighbors.data_ptr()]


def test_errors_name_the_argument():
    x, y, z, neighbors = sample("cpu")
    with pytest.raises(ValueError, match=r"y must have shape \(2, C, 7\), got \(2, 1, 6\)"):
        neighbor_fill(x, y[:, :, 1:], z, neighbors)
    with pytest.raises(TypeError, match=r"neighbors must be .* int32 or int64, got torch.float32"):
        neighbor_fill(x, y, z, neighbors.float())
    with pytest.raises(ValueError, match="z must be on cpu like x, got meta"):
        neighbor_fill(x, y, z.to("meta"), neighbors)
    for fill in (neighbor_fill, reference.neighbor_fill):
        with pytest.raises(IndexError, match=r"neighbors .* between 0 and 7, got 8"):
            fill(x, y, z, torch.full_like(neighbors, 8))


@pytest.mark.cuda
def test_bad_neighbour_is_a_device_assertion():
    code = "x = torch.ones(1, 1, 3).cuda(); neighbor_fill(x, x, x, torch.tensor([[[4]]]).cuda())"
    check.assert_device_assertion(code, "neighbors is out of range")


@pytest.mark.cuda
@pytest.mark.parametrize("points", [251, 50_000])
def test_more_than_two_billion_elements(points):
    if torch.cuda.mem_get_info()[0] < 12 * 2**30:
        pytest.skip("needs 12 GB of GPU memory")
    x = torch.randn(1, 130, points, device="cuda").half().requires_grad_()
    none = x.detach()[:, :0]
    neighbors = torch.randint(1, points + 1, (1, 2**20, 16), device="cuda", dtype=torch.int32)
    nx, _, _ = neighbor_fill(x, none, none, neighbors)
    assert nx.numel() > 2**31
    slots = neighbors.flatten().long() - 1
    (grad,) = torch.autograd.grad(nx, x, torch.full_like(nx, 2**-6))
    for row in (0, 127, 128, 129):
        assert torch.equal(nx[0, row], x[0, row][slots])
        assert torch.equal(grad[0, row], (slots.bincount(minlength=points) * 2**-6).half())
