import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import example, given
from hypothesis import strategies as st
from support import ops as check

from layerzoo.ops import farthest_point_sample
from layerzoo.ops.farthest_point_sample import farthest_point_sample_packed
from layerzoo.reference import farthest_point_sample as reference

# On CUDA, longer float32 clouds are sampled in rounds, as are float64 ones and those with D > 3.
LONGEST_IN_REGISTERS = 4096


@pytest.fixture(params=["as given", "in rounds", "reference"])
def sample(request):
    """Each method; points that can't be picked make a cloud long enough for rounds."""

    def in_rounds(points, count, **options):
        padded = F.pad(points, (0, 0, 0, LONGEST_IN_REGISTERS + 1), value=torch.nan)
        return farthest_point_sample(padded, count, **options)

    return {
        "as given": farthest_point_sample,
        "in rounds": in_rounds,
        "reference": reference.farthest_point_sample,
    }[request.param]


def on_axis(values, device):
    return F.pad(torch.tensor(values, dtype=torch.float32, device=device)[None, :, None], (0, 2))


def plain_loop(cloud, count):
    axes = np.ascontiguousarray(cloud.T)
    nearest, picked = np.full(len(cloud), np.inf, cloud.dtype), [0]
    while len(picked) < count:
        x, y, z = np.square(axes - axes[:, picked[-1], None])
        np.minimum(nearest, x + y + z, out=nearest)
        nearest[picked[-1]] = -1
        picked.append(int(nearest.argmax()))
    return picked


@pytest.mark.parametrize(("scale", "shift"), [(1, 0), (1 / 1024, 0), (2**20, 0), (1, 100)])
def test_any_scale(device, sample, scale, shift):
    assert sample(on_axis([0, 1, 3, 8], device) * scale + shift, 4).tolist() == [[0, 3, 2, 1]]


def test_duplicates_are_picked_once_each(device, sample):
    assert sample(on_axis([0, 0, 5, 5], device), 6).tolist() == [[0, 2, 1, 3, -1, -1]]


def test_half_precision_does_not_overflow(device, sample):
    assert sample(on_axis([0, 300, 400], device).half(), 2).tolist() == [[0, 2]]


def test_distances_that_overflow_tie(device, sample):
    assert sample(on_axis([0, 1, -3e38, 3e38], device), 4).tolist() == [[0, 2, 3, 1]]


@pytest.mark.parametrize(
    ("start", "expected"),
    [(4, [4, 1, 3]), (0, [1, 4, 3]), (2, [1, 4, 3]), (10**12, [1, 4, 3]), (-1, [1, 4, 3])],
)
def test_an_invalid_start_gives_way(device, sample, start, expected):
    points = on_axis([torch.nan, 1, torch.inf, 3, 8], device)
    assert sample(points, 4, start=start).tolist() == [[*expected, -1]]


def test_five_million_points(device):
    points = torch.zeros(1, 5_000_000, 3, device=device)
    points[0, 7, 0], points[0, -1, 0] = 3, 8
    assert farthest_point_sample(points, 5).tolist() == [[0, 4_999_999, 7, 1, 2]]


@given(
    clouds=check.sizes([0, 1, 3]),
    points=check.sizes([0, 1, 65, 256, 257, 513, 1025, 2049, 4096, 4097]),
    width=check.sizes([1, 2, 3, 3, 4, 11]),
    count=check.sizes([0, 1, 2, 47, 300]),
    dtype=check.float_types,
    layout=check.layouts,
    on_grid=st.booleans(),
    ragged=st.booleans(),
)
@example(2, 1000, 3, 1001, torch.float32, "contiguous", True, False)
@example(3, 9000, 3, 1500, torch.float32, "contiguous", False, True)
@example(2, 5000, 3, 900, torch.float64, "contiguous", True, False)
@example(2, 1100, 6, 1100, torch.float32, "strided", True, True)
@example(300, 70, 4, 30, torch.float64, "contiguous", False, True)
def test_matches_reference(device, clouds, points, width, count, dtype, layout, on_grid, ragged):
    values = 3 * torch.randn(clouds, points, width)
    values = (values.round() if on_grid else values).to(dtype)
    options = {}
    if ragged:
        values[torch.rand(values.shape) < 0.02] = torch.nan
        options["lengths"] = torch.randint(points // 3, points + 1, (clouds,), dtype=torch.int32)
        options["start"] = torch.randint(points + 1, (clouds,))
    expected = reference.farthest_point_sample(values, count, **options)
    options = {name: tensor.to(device) for name, tensor in options.items()}
    index = farthest_point_sample(check.laid_out(values.to(device), layout), count, **options)
    assert torch.equal(index.cpu(), expected)


UNFRIENDLY = {
    "all equal": lambda x: torch.ones_like(x),
    "two places": lambda x: (x[:, :1] > 0).float().expand(-1, 3),
    "lattice": lambda x: torch.cartesian_prod(*[torch.arange(20.0)] * 3),
    "evenly along a line": lambda x: torch.ones_like(x).cumsum(0),
    "plane": lambda x: x * torch.tensor([1, 1, 0]),
    "sphere around the start": lambda x: F.pad(F.normalize(x, dim=1), (0, 0, 1, 0)),
    "outlier": lambda x: F.pad(x, (0, 0, 0, 1), value=1e6),
    "outlier first": lambda x: F.pad(x, (0, 0, 1, 0), value=1e9),
    "all scales": lambda x: x * 2.0 ** torch.randint(-70, 60, (len(x), 1)),
}


@pytest.mark.parametrize("kind", UNFRIENDLY)
def test_unfriendly_clouds(device, kind):
    cloud = UNFRIENDLY[kind](torch.randn(6000, 3))
    index = farthest_point_sample(cloud[None].to(device), len(cloud))
    assert index[0].tolist() == plain_loop(cloud.numpy(), len(cloud))


@pytest.mark.parametrize(
    ("name", "count"), [("objects", 512), ("tiles", 1000), ("sweep", 1000), ("scan", 200)]
)
def test_real_clouds_match_a_plain_loop(device, real_data, name, count):
    clouds = np.load(real_data / "bench_clouds.npz")[name]
    index = farthest_point_sample(torch.from_numpy(clouds).to(device), count)
    assert index.tolist() == [plain_loop(cloud, count) for cloud in clouds]


@pytest.mark.cuda
@pytest.mark.parametrize("name", ["objects", "tiles", "sweep", "scan"])
def test_real_clouds_match_on_cpu_and_cuda(real_data, name):
    clouds = torch.from_numpy(np.load(real_data / "bench_clouds.npz")[name])
    for count in (clouds.shape[1] // 4, clouds.shape[1]):
        on_cuda = farthest_point_sample(clouds.cuda(), count)
        assert torch.equal(on_cuda.cpu(), farthest_point_sample(clouds, count))


@pytest.mark.cuda
def test_millions_match_on_cpu_and_cuda():
    clouds = torch.randn(2, 1_500_000, 3)
    clouds[torch.rand(clouds.shape) < 0.01] = torch.nan
    lengths = torch.tensor([1_500_000, 900_001])
    on_cuda = farthest_point_sample(clouds.cuda(), 100_000, start=5, lengths=lengths.cuda())
    assert torch.equal(
        on_cuda.cpu(), farthest_point_sample(clouds, 100_000, start=5, lengths=lengths)
    )


@pytest.mark.parametrize("width", [3, 5])
@pytest.mark.parametrize("max_length", [6000, 10**6])
def test_packed_clouds_have_their_own_counts(device, width, max_length):
    offsets = torch.tensor([0, 100, 0, 6000, 3, 50, 4500]).cumsum(0)
    sample_offsets = torch.tensor([0, 30, 2, 200, 5, 0, 60]).cumsum(0)
    points, start = torch.randn(offsets[-1], width), torch.tensor([3, 0, 5999, 7, 0, 1])
    expected = reference.farthest_point_sample_packed(points, offsets, sample_offsets, 297, start)
    tensors = (tensor.to(device) for tensor in (points, offsets, sample_offsets))
    index = farthest_point_sample_packed(
        *tensors, total=297, max_length=max_length, start=start.to(device)
    )
    assert torch.equal(index.cpu(), expected)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"points": torch.zeros(3)}, ValueError, r"points must have shape \(B, N, D\)"),
        ({"points": torch.zeros(1, 4, 3).long()}, TypeError, "points must be a tensor of float"),
        ({"count": -1}, ValueError, "count must be at least 0"),
        ({"count": 0.5}, TypeError, "count must be an integer"),
        ({"start": 0.5}, TypeError, "start must be an integer"),
        ({"start": torch.tensor([0, 1])}, ValueError, r"start must have shape \(1,\)"),
        ({"lengths": torch.tensor([5])}, ValueError, "lengths must be between 0 and 4, got 5"),
        ({"lengths": torch.tensor([-1])}, ValueError, "lengths must be between 0 and 4, got -1"),
    ],
)
def test_bad_arguments_are_named(change, error, message):
    with pytest.raises(error, match=message):
        farthest_point_sample(**{"points": torch.zeros(1, 4, 3), "count": 2, **change})


@pytest.mark.parametrize(("offsets", "max_length"), [([0, 5], 5), ([3, 2], 4), ([0, 4], 3)])
def test_bad_offsets_are_refused(offsets, max_length):
    arguments = torch.zeros(4, 3), torch.tensor(offsets), torch.tensor([0, 2])
    with pytest.raises(ValueError, match="lengths must be between"):
        farthest_point_sample_packed(*arguments, total=2, max_length=max_length)


@pytest.mark.cuda
def test_bad_length_asserts_on_the_device():
    code = """
        points = torch.zeros(1, 4, 3, device="cuda")
        farthest_point_sample(points, 2, lengths=torch.tensor([5], device="cuda"))
    """
    check.assert_device_assertion(code, "lengths must be between")


def test_compiles(device):
    points = torch.randn(2, 40, 3, device=device)
    check.assert_compiles(lambda x: farthest_point_sample(x, x.shape[1] // 4, start=1), points)
    offsets = torch.tensor([0, 15, 40], device=device)
    operators = torch.ops.layerzoo
    torch.library.opcheck(operators.farthest_point_sample, (points, 5, 0, None, None))
    packed = (points[0], offsets, offsets // 5, 8, 25, 0, None)
    torch.library.opcheck(operators.farthest_point_sample_packed, packed)


@pytest.mark.cuda
@pytest.mark.parametrize("shape", [(3, 1000, 3), (3, 20_000, 3), (1, 400_000, 3)])
def test_replays_in_a_graph(shape):
    points = torch.randn(shape, device="cuda")
    check.assert_graph_replays(lambda x: farthest_point_sample(x, shape[1] // 4), points)
