import itertools
import math

import pytest
import torch
from support.peers import assert_same_with_gradients

from layerzoo.compat import torch_scatter

pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")

FOLDS = {
    "sum": lambda group: group.sum(),
    "mul": lambda group: group.prod(),
    "mean": lambda group: group.sum() / max(len(group), 1),
    "min": lambda group: group.min(0).values if len(group) else group.sum(),
    "max": lambda group: group.max(0).values if len(group) else group.sum(),
}
# The shape of src, that of the index, how the index lines up with src, and dim.
LAYOUTS = [
    ((7,), (7,), (7,), -1),
    ((7, 2), (7,), (7, 1), 0),
    ((7, 2), (7, 1), (7, 1), 0),
    ((2, 7, 2), (7,), (1, 7, 1), -2),
    ((2, 7, 2), (2, 7), (2, 7, 1), 1),
    ((2, 2, 7), (2, 1, 7), (2, 1, 7), 2),
    ((0, 2), (0,), (0, 1), 0),
]
layouts = pytest.mark.parametrize(("shape", "index_shape", "lined_up", "dim"), LAYOUTS)


def tied(shape, device):
    return torch.randint(-2, 3, shape).to(device, torch.float64).requires_grad_()


def looped(src, index, dim, count, fold):
    """`fold(group, its places)` for each group of each line along `dim`."""
    lines, index = src.movedim(dim, -1), index.expand_as(src).movedim(dim, -1)
    results = [
        fold(lines[at][index[at] == group], (index[at] == group).nonzero()[:, 0])
        for at in itertools.product(*map(range, lines.shape[:-1]))
        for group in range(count)
    ]
    return torch.stack(results).view(*lines.shape[:-1], count).movedim(-1, dim)


def first_place(reduce, length):
    def fold(group, places):
        best = places[group == FOLDS[reduce](group)]
        return best[0] if len(best) else places.new_tensor(length)

    return fold


def eager_and_scripted(name):
    function = getattr(torch_scatter, name)
    has_jit = hasattr(torch.jit, "script")  # torch 2.16 has none
    return [function, torch.jit.script(function)] if has_jit else [function]


@layouts
@pytest.mark.parametrize("reduce", FOLDS)
def test_scatter(device, shape, index_shape, lined_up, dim, reduce):
    src, index = tied(shape, device), torch.randint(3, index_shape, device=device) * 2
    groups = index.view(lined_up), dim, 6
    expected = looped(src, *groups, lambda group, _: FOLDS[reduce](group))
    for scatter in eager_and_scripted("scatter"):
        assert_same_with_gradients(scatter(src, index, dim, None, 6, reduce), expected, src)
    whole = torch_scatter.scatter(src.long(), index, dim, dim_size=6, reduce=reduce)
    assert whole.dtype == torch.int64 and torch.equal(whole, expected.floor().long())
    found = getattr(torch_scatter, f"scatter_{reduce}")(src, index, dim)
    count = int(index.max()) + 1 if index.numel() else 0
    if reduce in ("min", "max"):
        found, places = found
        wanted = looped(src, *groups, first_place(reduce, shape[dim]))
        torch.testing.assert_close(places, wanted.narrow(dim, 0, count))
    assert found.is_contiguous()
    torch.testing.assert_close(found, expected.narrow(dim, 0, count))


@pytest.mark.parametrize(
    ("reduce", "expected", "gradient"),
    [
        ("add", [6, 8, -4], [1, 1, 1]),
        ("mul", [6, 15, -4], [6, 2, 3]),
        ("mean", [3, 8, -4], [0.5, 0.5, 1]),
        ("max", [3, 5, -4], [0, 1, 1]),
        ("min", [1, 3, -4], [1, 0, 0]),
    ],
)
def test_out_joins_in(device, reduce, expected, gradient):
    src = torch.tensor([1.0, 3, 5], device=device, requires_grad=True)
    index, out = torch.tensor([0, 0, 1], device=device), src.new_tensor([2, 3, -4])
    assert torch_scatter.scatter(src, index, out=out, reduce=reduce) is out
    assert out.tolist() == expected
    assert torch.autograd.grad(out.sum(), src)[0].tolist() == gradient


def test_a_place_is_given_only_where_out_is_beaten():
    src, index = torch.tensor([1.0, 3, 5]), torch.tensor([0, 0, 1])
    places = torch_scatter.scatter_max(src, index, out=torch.tensor([3.0, 3, -4]))[1]
    assert places.tolist() == [3, 2, 3]


@pytest.mark.parametrize("reduce", ["sum", "mean", "min", "max"])
@pytest.mark.parametrize(
    ("pointers", "owners"),
    [
        ([1, 4, 4, 6], [-1, 0, 0, 0, 2, 2, -1]),
        ([[0, 2, 2, 7], [0, 5, 6, 7]], [[0, 0, 2, 2, 2, 2, 2], [0, 0, 0, 0, 0, 1, 2]]),
    ],
)
def test_segments(device, pointers, owners, reduce):
    pointers, owners = (torch.tensor(each, device=device) for each in (pointers, owners))
    src, dim = tied((*owners.shape, 2), device), owners.dim() - 1
    groups = owners[..., None], dim, 3
    expected = looped(src, *groups, lambda group, _: FOLDS[reduce](group))
    for segment_csr in eager_and_scripted("segment_csr"):
        assert_same_with_gradients(segment_csr(src, pointers, None, reduce), expected, src)
    out = torch.full_like(expected, 9)
    assert torch_scatter.segment_csr(src, pointers, out, reduce) is out
    torch.testing.assert_close(out, expected)
    whole = torch_scatter.segment_csr(src.long(), pointers, reduce=reduce)
    assert torch.equal(whole, expected.trunc().long())
    wanted = expected
    if reduce in ("min", "max"):
        wanted = expected, looped(src, *groups, first_place(reduce, 7))
    for function in eager_and_scripted(f"segment_{reduce}_csr"):
        torch.testing.assert_close(function(src, pointers), wanted)
    if dim == 1:  # where every element has a segment
        torch.testing.assert_close(torch_scatter.segment_coo(src, owners, reduce=reduce), expected)
        for function in eager_and_scripted(f"segment_{reduce}_coo"):
            torch.testing.assert_close(function(src, owners), wanted)


def test_gathers(device):
    src = tied((3, 2), device)
    index, pointers = (torch.tensor(v, device=device) for v in ([0, 0, 2, 2, 2], [0, 2, 2, 5]))
    for name, groups in (("gather_coo", index), ("gather_csr", pointers)):
        for gather in eager_and_scripted(name):
            assert_same_with_gradients(gather(src, groups), src[index], src)


@layouts
def test_softmax_and_its_kin(device, shape, index_shape, lined_up, dim):
    src = (torch.randn(shape, dtype=torch.float64, device=device) + 1000).requires_grad_()
    index = torch.randint(2, index_shape, device=device) * 2
    groups = index.view(lined_up), dim, 3
    sums = looped(src, *groups, lambda group, _: group.logsumexp(0) if len(group) else group.sum())
    logs = src - sums.gather(dim, groups[0].expand_as(src))
    for name, expected in (("logsumexp", sums), ("log_softmax", logs), ("softmax", logs.exp())):
        for function in eager_and_scripted(f"scatter_{name}"):
            assert_same_with_gradients(function(src, index, dim, dim_size=3), expected, src)
    spreads = looped(src, *groups, lambda g, _: g.std() if len(g) > 1 else g.sum() * 0)
    for function in eager_and_scripted("scatter_std"):
        found = function(src, index, dim, dim_size=3)
        torch.testing.assert_close(found, spreads, rtol=1e-5, atol=1e-5)


def test_logsumexp_of_nothing_and_with_out():
    src, index = torch.tensor([-math.inf, 0, 0]), torch.tensor([0, 1, 1])
    found = torch_scatter.scatter_logsumexp(src, index, dim_size=3)
    torch.testing.assert_close(found, torch.tensor([0, math.log(2), 0]))
    found = torch_scatter.scatter_logsumexp(src, index, out=torch.tensor([-math.inf, 0, -7]))
    torch.testing.assert_close(found, torch.tensor([0, math.log(3), -7]))


@pytest.mark.parametrize("index_shape", [(3000,), (3000, 2)])
def test_half_precision_is_summed_in_float32(device, index_shape):
    src = torch.ones(3000, 2, dtype=torch.bfloat16, device=device)
    index = torch.zeros(index_shape, dtype=torch.int64, device=device)
    assert torch_scatter.scatter_sum(src, index, 0).tolist() == [[3008, 3008]]
    assert torch_scatter.scatter_mean(src, index, 0).tolist() == [[1, 1]]


def test_mistakes_are_named():
    src, index = torch.ones(3), torch.tensor([0, 1, 2])
    with pytest.raises(ValueError, match="reduce must be sum, add, mul"):
        torch_scatter.scatter(src, index, reduce="median")
    with pytest.raises(IndexError, match="dim must be one of src's 1 dimensions, got 1"):
        torch_scatter.scatter(src, index, 1)
    with pytest.raises(TypeError, match="index must be a tensor of int32 or int64"):
        torch_scatter.scatter(src, index / 2)
    with pytest.raises(ValueError, match="index must have src's length 3, got 2"):
        torch_scatter.scatter(src, index[:2])
    with pytest.raises(IndexError, match="between -1 and 1, got 2"):
        torch_scatter.scatter_mean(src, index, dim_size=2)
    with pytest.raises(ValueError, match="at most the 3 rows, got 4"):
        torch_scatter.segment_csr(src, index * 2)
    with pytest.raises(ValueError, match="indptr must be between 0 and 3, got 4"):
        torch_scatter.segment_csr(src.long(), index * 2)
