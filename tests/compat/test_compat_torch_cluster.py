import math

import pytest
import torch
from support.peers import farthest, inside, lattice, nearest

from layerzoo.compat import torch_cluster
from layerzoo.reference import batch_vector as reference

pytestmark = pytest.mark.filterwarnings(r"ignore:`torch.jit.\w+` is deprecated")

BATCHES = {
    "none": (None, None),
    "equal": ([9, 9, 9], [4, 4, 4]),
    "ragged": ([14, 0, 2, 7, 0], [3, 2, 5, 0, 1, 2]),
}
batches = pytest.mark.parametrize(("sizes_x", "sizes_y"), BATCHES.values(), ids=BATCHES)
spaces = pytest.mark.parametrize(("dimensions", "r"), [(3, 1.25), (12, 3.0)])


def packed(sizes, dimensions, device):
    if sizes is None:
        return lattice(15, dimensions, device=device), None
    batch = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes))
    return lattice(len(batch), dimensions, device=device).requires_grad_(), batch.to(device)


def plain_edges(x, y, batch_x, batch_y, find, most, skip_self=False):
    """[query, found] pairs of global rows."""
    x, y = x.cpu(), y.cpu()
    owners = [0] * len(x) if batch_x is None else batch_x.tolist()
    pairs = []
    for i, cloud in enumerate([0] * len(y) if batch_y is None else batch_y.tolist()):
        rows = [j for j, owner in enumerate(owners) if owner == cloud and (j != i or not skip_self)]
        pairs += [[i, rows[j]] for j in find(y[i], x[rows])[:most]]
    return pairs


def pairs_of(edges):
    assert edges.dtype == torch.int64 and edges.is_contiguous() and len(edges) == 2
    return edges.T.tolist()


def by_distance(point, cloud):
    return nearest(point, cloud, len(cloud))


def assert_nearest(actual, expected, x, y):
    """Feature space promises no order among ties, so there the distances are compared."""
    if x.shape[1] > 8:
        assert len({*map(tuple, actual)}) == len(actual)
        table = (y[:, None] - x[None]).square().sum(2).tolist()
        actual, expected = ([(i, table[i][j]) for i, j in pairs] for pairs in (actual, expected))
    assert actual == expected


@batches
@spaces
def test_knn_and_radius(device, sizes_x, sizes_y, dimensions, r):
    x, batch_x = packed(sizes_x, dimensions, device)
    y, batch_y = packed(sizes_y, dimensions, device)
    edges = torch_cluster.knn(x, y, 3, batch_x, batch_y, batch_size=8 if sizes_x else None)
    assert_nearest(pairs_of(edges), plain_edges(x, y, batch_x, batch_y, by_distance, 3), x, y)
    for skip in (False, True):
        edges = torch_cluster.radius(x, y, r, batch_x, batch_y, 3, ignore_same_index=skip)
        expected = plain_edges(x, y, batch_x, batch_y, lambda a, b: inside(a, b, r), 3, skip)
        assert pairs_of(edges) == expected != []


@batches
@spaces
@pytest.mark.parametrize("loop", [False, True])
def test_graphs(device, sizes_x, sizes_y, dimensions, r, loop):
    x, batch = packed(sizes_x, dimensions, device)
    with torch.autocast(device.type, torch.bfloat16):
        edges = torch_cluster.knn_graph(x, 3, batch, loop, flow="target_to_source")
    assert_nearest(pairs_of(edges), plain_edges(x, x, batch, batch, by_distance, 3, not loop), x, x)
    assert torch.equal(torch_cluster.knn_graph(x, 3, batch, loop), edges.flip(0))

    expected = plain_edges(x, x, batch, batch, lambda a, b: inside(a, b, r), 3, not loop)
    assert pairs_of(torch_cluster.radius_graph(x, r, batch, loop, 3).flip(0)) == expected
    assert (
        pairs_of(torch_cluster.radius_graph(x, r, batch, loop, 3, "target_to_source")) == expected
    )


def test_duplicates_get_exactly_k_edges_and_no_loop(device):
    neighbors, centres = torch_cluster.knn_graph(torch.ones(6, 3, device=device), 2)
    assert centres.bincount().tolist() == [2] * 6 and (neighbors != centres).all()


def test_cosine_distance(device):
    x, y = torch.randn(2, 20, 4, device=device) * torch.rand(2, 20, 1, device=device)
    similarity = torch.cosine_similarity(y[:, None], x[None], dim=2)
    edges = torch_cluster.knn(x, y, 3, cosine=True)
    assert torch.equal(edges[1], similarity.topk(3).indices.flatten())


def test_empty_and_one_dimensional_input(device):
    line = torch.tensor([0.0, 1, 3], device=device)
    assert pairs_of(torch_cluster.knn_graph(line, 1)) == [[1, 0], [0, 1], [1, 2]]
    assert torch_cluster.fps(line, random_start=False).tolist() == [0, 2]
    assert pairs_of(torch_cluster.knn(line, line[:0], 2)) == []
    assert pairs_of(torch_cluster.radius(line[:0], line, 1.0)) == []
    assert pairs_of(torch_cluster.radius_graph(line, 0.5)) == []
    assert torch_cluster.fps(line[:0], line[:0].long()).tolist() == []


@pytest.mark.parametrize("ratio", [None, 0.25, 1.0, torch.tensor([0.125, 1, 0.5, 0.75])])
def test_fps(device, ratio):
    sizes, starts = [14, 0, 1, 7], [0, 14, 14, 15, 22]
    x, batch = packed(sizes, 3, device)
    shares = (torch.ones(4) * (0.5 if ratio is None else ratio)).tolist()
    expected = [
        start + i
        for start, cloud, share in zip(starts, x.cpu().split(sizes), shares, strict=False)
        for i in farthest(cloud, math.ceil(share * len(cloud)))
    ]
    assert torch_cluster.fps(x, batch, ratio, random_start=False).tolist() == expected
    for ptr in (starts, torch.tensor(starts, device=device)):
        assert torch_cluster.fps(x, batch * 0, ratio, False, ptr=ptr).tolist() == expected


def test_fps_starts_where_the_seed_says(device):
    cloud = lattice(4, 3)
    x, ptr = cloud.repeat(40, 1).to(device), range(0, 161, 4)
    draws = []
    for seed in (0, 0, 1):
        torch.manual_seed(seed)
        draws.append((torch_cluster.fps(x, ptr=ptr) % 4).view(40, 2).tolist())
    assert draws[0] == draws[1] != draws[2]
    assert {row[0] for row in draws[0]} == {0, 1, 2, 3}
    assert all(row == farthest(cloud, 2, row[0]) for row in draws[0])


@pytest.mark.parametrize(("dtype", "count"), [(torch.float32, 7), (torch.float64, 8)])
def test_fps_rounds_its_count_in_the_points_type(device, dtype, count):
    """In float64, 100 * 0.07 is a little over 7."""
    assert len(torch_cluster.fps(torch.randn(100, 3).to(device, dtype), ratio=0.07)) == count


def test_half_precision_does_not_round_the_count(device):
    assert len(torch_cluster.fps(torch.randn(2049, 3, device=device).half())) == 1025


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x, b: torch_cluster.knn_graph(x, 1, b.flip(0)), "must be sorted"),
        (lambda x, b: torch_cluster.fps(x, b.roll(-1)), "must be sorted"),
        (lambda x, b: torch_cluster.fps(x, b - 1), "not negative"),
        (lambda x, b: torch_cluster.knn(x, x, 1, b), "both needed"),
        (lambda x, b: torch_cluster.knn(x, x[:3], 1, b, b), r"batch_y must have shape \(3,\)"),
        (lambda x, b: torch_cluster.knn(x, x[:, :2], 1), r"y must have shape \(M, 3\)"),
        (lambda x, b: torch_cluster.knn_graph(x, 1, b, batch_size=1), "batch_size must be at"),
        (lambda x, b: torch_cluster.radius_graph(x, 1.0, flow="up"), "flow must be one of"),
        (lambda x, b: torch_cluster.fps(x, ratio=1.5), "ratio must be above 0"),
        (lambda x, b: torch_cluster.fps(x, b, torch.ones(3)), "one for each cloud"),
        (lambda x, b: torch_cluster.fps(x, b, batch_size=1), "batch_size must be at"),
        (lambda x, b: torch_cluster.knn_graph(x, 1, b + 2**40), "below two billion"),
        (lambda x, b: torch_cluster.nearest(x, x, b, b * 0), "2 rows of x have no nearest"),
        (lambda x, b: torch_cluster.grid_cluster(x, x[0, :2]), "size must have an entry for each"),
        (lambda x, b: torch_cluster.fps(x, ptr=[0, 3]), "ptr must rise from 0 to the 4 rows"),
    ],
)
def test_mistakes_are_named(device, call, message):
    with pytest.raises(ValueError, match=message):
        call(*packed([2, 2], 3, device))


def test_a_missing_radius_does_not_become_a_search_for_the_nearest():
    x = torch.rand(5, 3)
    with pytest.raises(TypeError, match="radius must be a number"):
        torch_cluster.radius(x, x, None)
    with pytest.raises(TypeError, match="radius must be a number"):
        torch_cluster.radius_graph(x, None)


@pytest.mark.parametrize("clouds", [1, 40])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_kernels_match_the_reference(device, clouds, dtype):
    x, y = (lattice(rows, 3, device=device).to(dtype) for rows in (700, 300))
    x[::3] = math.nan
    batch_x, batch_y = (
        torch.randint(9, (len(p),)).sort().values * (clouds - 1) // 8 for p in (x, y)
    )
    batch_x, batch_y = batch_x.clamp(max=clouds // 2).to(device), batch_y.to(device, torch.int32)
    arguments = x, y, batch_x, batch_y, clouds, 0.5, 7, True, False, True
    edges = torch.ops.layerzoo.search_edges(*arguments)
    assert edges.numel() and torch.equal(edges, reference.search_edges(*arguments))
    arguments = x[:300], batch_y, clouds + 2, None, 0.8, None, -1
    rows = torch.ops.layerzoo.sample_by_ratio(*arguments)
    assert len(rows.unique()) < len(rows), "some cloud must run out of finite points"
    assert torch.equal(rows, reference.sample_by_ratio(*arguments))


@pytest.mark.parametrize("clouds", [1023, 1024, 3000])
def test_many_clouds(device, clouds):
    rows = torch.arange(2 * clouds, device=device)
    x, batch = rows.float(), rows // 2
    assert torch.equal(torch_cluster.knn_graph(x, 3, batch), torch.stack([rows ^ 1, rows]))
    assert torch.equal(torch_cluster.nearest(x[:5], x[::2], batch[:5], batch[::2]), batch[:5])
    assert torch.equal(torch_cluster.fps(x, batch, random_start=False), rows[::2])


@spaces
def test_nearest(device, dimensions, r):
    (x, batch_x), (y, batch_y) = (packed(s, dimensions, device) for s in ([5, 0, 4], [3, 2, 6]))
    found = list(map(list, enumerate(torch_cluster.nearest(x, y, batch_x, batch_y).tolist())))
    assert_nearest(found, plain_edges(y, x, batch_y, batch_x, by_distance, 1), y, x)


def test_grid_cluster(device):
    pos = torch.tensor([[-1, 2], [1.5, 2], [6, 3], [0, 8.5], [6.9, 9]], device=device)
    size, start, end = pos.new_tensor([[2, 3], [-3, 0], [9, 9]])
    assert torch_cluster.grid_cluster(pos, size).tolist() == [0, 1, 3, 8, 11]
    assert torch_cluster.grid_cluster(pos, size, start, end).tolist() == [1, 2, 11, 15, 25]
    assert torch_cluster.grid_cluster(pos[:, 0].long(), size[:1].long()).tolist() == [0, 1, 3, 0, 3]
    assert torch_cluster.grid_cluster(pos[:0], size).tolist() == []


class Everything(torch.nn.Module):
    def forward(self, x: torch.Tensor, batch: torch.Tensor) -> list[torch.Tensor]:
        rows = torch_cluster.fps(x, batch, 0.25, False)
        return [
            rows,
            torch_cluster.fps(x, None, torch.full((1,), 0.75), False),
            torch_cluster.knn(x, x[rows], 2, batch, batch[rows]),
            torch_cluster.knn_graph(x, 3),
            torch_cluster.radius(x, x[rows], 0.5, batch, batch[rows], 4),
            torch_cluster.radius_graph(x, 0.5, batch, flow="target_to_source") + 1,
            torch_cluster.nearest(x, x[rows], batch, batch[rows]),
            torch_cluster.grid_cluster(x, x.new_full((3,), 0.5)),
        ]


def exported(module, example):
    rows = {0: torch.export.Dim.DYNAMIC}
    return torch.export.export(module, example, dynamic_shapes=(rows, rows)).module()


needs_jit = pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="torch has no TorchScript")
RECORDERS = [
    pytest.param(lambda module, _: torch.jit.script(module), id="script", marks=needs_jit),
    pytest.param(
        lambda module, example: torch.jit.trace(module, example, strict=False),
        id="trace",
        marks=needs_jit,
    ),
    pytest.param(exported, id="export", marks=pytest.mark.slow),
    pytest.param(
        lambda module, _: torch.compile(module, fullgraph=True, backend="aot_eager"),
        id="compile",
        marks=pytest.mark.slow,
    ),
]


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("record", RECORDERS)
def test_a_recording_serves_other_clouds(device, record):
    program, other = record(Everything(), packed([9, 9], 3, device)), packed([20, 0, 3], 3, device)
    torch.testing.assert_close(program(*other), Everything()(*other))


@needs_jit
def test_scripted_fps_takes_every_form_of_its_arguments():
    x, fps = lattice(9, 3), torch.jit.script(torch_cluster.fps)
    for ratio in (None, 0.3, torch.tensor([0.25, 1])):
        for ptr in ([0, 5, 9], torch.tensor([0, 5, 9])):
            arguments = x, None, ratio, False, None, ptr
            assert torch.equal(fps(*arguments), torch_cluster.fps(*arguments))
    assert len({int(fps(x)[0]) for _ in range(20)}) > 1
