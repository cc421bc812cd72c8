import pytest
import torch
from support.peers import assert_same_with_gradients, distances, farthest, lattice, nearest, padded

from layerzoo.compat import pointops

SIZES, NEW_SIZES = [30, 2, 0, 9], [4, 3, 0, 2]
SPANS = [(0, 30)] * 4 + [(30, 32)] * 3 + [(32, 41)] * 2  # of each query's cloud


@pytest.fixture
def clouds(device):
    xyz, new_xyz = (lattice(sum(sizes), 3, device=device) for sizes in (SIZES, NEW_SIZES))
    new_xyz[0] = xyz[7]
    ends = [torch.tensor(sizes, device=device).cumsum(0).int() for sizes in (SIZES, NEW_SIZES)]
    return xyz.requires_grad_(), ends[0], new_xyz.requires_grad_(), ends[1]


def assert_found(found, clouds, choose, k):
    xyz, _, new_xyz, _ = clouds
    index, distance = found
    assert index.dtype == torch.int32 and not distance.requires_grad
    assert index.tolist() == [
        padded([start + i for i in choose(query, xyz[start:end])], k, -1)
        for query, (start, end) in zip(new_xyz, SPANS, strict=True)
    ]
    measured = (xyz[index] - new_xyz[:, None]).norm(dim=2)
    torch.testing.assert_close(distance, measured.where(index >= 0, 1e5))


def test_knn_query(clouds):
    assert_found(pointops.knn_query(4, *clouds), clouds, lambda a, b: nearest(a, b, 4), 4)
    xyz, offset, new_xyz, _ = clouds
    assert pointops.knn_query(1, xyz, offset, new_xyz)[1].tolist() == [[0]] * len(xyz)


@pytest.mark.parametrize("inner", [0, 0.75])
def test_ball_query_thins_a_shell_evenly(clouds, inner, monkeypatch):
    def choose(query, cloud):
        rows = [i for i, d in enumerate(distances(query, cloud)) if inner**2 <= d < 2.25 or d == 0]
        return rows if len(rows) <= 5 else [rows[i * len(rows) // 5] for i in range(5)]

    monkeypatch.setattr(pointops, "_QUERIES_AT_ONCE", 5)
    found = pointops.ball_query(5, 1.5, inner, *clouds)
    assert_found(found, clouds, choose, 5)
    assert 7 in pointops.ball_query(30, 1.5, inner, *clouds)[0][0]
    options = {"max_radio": 1.5, "min_radio": inner, "nsample": 5}
    grouped, index = pointops.ball_query_and_group(clouds[0], *clouds, **options)
    assert torch.equal(index, found[0]) and grouped.shape == (9, 5, 3)


def test_sampling_repeats_the_first_row_when_a_cloud_runs_out(clouds):
    xyz, offset, _, new_offset = clouds
    expected = [
        start + i
        for start, cloud, count in zip([0, 30, 32, 32], xyz.split(SIZES), NEW_SIZES, strict=True)
        for i in padded(farthest(cloud, count), count, 0)
    ]
    rows = pointops.farthest_point_sampling(xyz, offset, new_offset)
    assert rows.dtype == torch.int32 and rows.tolist() == expected


def test_grouping(clouds):
    xyz, _, new_xyz, _ = clouds
    features = torch.randn(len(xyz), 2, device=xyz.device, requires_grad=True)
    grouped, index = pointops.knn_query_and_group(features, *clouds, nsample=3, with_xyz=True)
    assert torch.equal(index, pointops.knn_query(3, *clouds)[0]) and (index < 0).any()
    expected = torch.cat([xyz[index] - new_xyz[:, None], features[index]], 2)
    expected = expected * (index >= 0)[..., None]
    assert_same_with_gradients(grouped, expected, features, xyz, new_xyz)
    assert torch.equal(pointops.knn_query_and_group(features, xyz, idx=index)[0], grouped[..., 3:])


def test_interpolation_stays_inside_a_small_cloud(clouds):
    xyz, offset, new_xyz, new_offset = clouds
    features = torch.randn(len(xyz), 2, device=xyz.device, requires_grad=True)
    index, distance = pointops.knn_query(3, *clouds)
    weights = (index >= 0) / (distance + 1e-8)
    expected = (features[index] * (weights / weights.sum(1, keepdim=True))[..., None]).sum(1)
    found = pointops.interpolation(xyz, new_xyz, features, offset, new_offset)
    assert_same_with_gradients(found, expected, features, xyz, new_xyz)


def test_offsets_and_batch_vectors():
    batch = pointops.offset2batch(torch.tensor([2, 2, 3], dtype=torch.int32))
    assert batch.tolist() == [0, 0, 2] and pointops.batch2offset(batch).tolist() == [2, 2, 3]
