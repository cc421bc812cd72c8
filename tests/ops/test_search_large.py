"""Searches on real clouds, and on millions of points."""

import numpy as np
import pytest
import torch
from scipy.spatial import cKDTree
from support.search import assert_identical

from layerzoo import io
from layerzoo.ops import ball_query, knn
from layerzoo.reference import knn as reference

RADII = {"objects": 0.2, "tiles": 1.5, "sweep": 0.4, "scan": 0.15, "room": 0.1}


@pytest.fixture(params=RADII)
def real_search(request, real_data):
    if request.param == "room":
        points = io.read(real_data / "room_scan1.pcd").points[None]
    else:
        points = np.load(real_data / "bench_clouds.npz")[request.param]
    return torch.from_numpy(points).float(), RADII[request.param]


def test_real_clouds_agree_with_scipy(device, real_search):
    clouds, radius = real_search
    points = clouds.to(device)
    step = 1 + clouds.shape[1] // 500
    nearest = knn(points, points, 16).index[-1, ::step].cpu().numpy()
    first = ball_query(points[:, ::step], points, radius, 32).index[-1].tolist()

    cloud = clouds[-1].double().numpy()
    tree, query = cKDTree(cloud, balanced_tree=False), cloud[::step]
    # Among points that tie, scipy's choice is arbitrary: compare their distances.
    distance = np.linalg.norm(cloud[nearest] - query[:, None], axis=2)
    np.testing.assert_allclose(distance, tree.query(query, 16)[0], rtol=1e-6)
    assert all(len(set(row)) == 16 for row in nearest)

    surely, perhaps = (
        tree.query_ball_point(query, radius * factor, return_sorted=True)
        for factor in (1 - 1e-6, 1 + 1e-6)
    )
    decided = [i for i in range(len(query)) if surely[i] == perhaps[i]]
    assert len(decided) > 0.9 * len(query)
    assert [first[i] for i in decided] == [(surely[i] + [-1] * 32)[:32] for i in decided]


@pytest.mark.cuda
def test_real_clouds_give_the_same_on_cpu_and_cuda(real_search):
    clouds, radius = real_search

    def search(points):
        return (
            *knn(points, points, 16),
            *ball_query(points[:, ::4], points, radius, 32),
            *ball_query(points[:, ::4], points, radius, 32, select="nearest"),
        )

    assert_identical(search(clouds.cuda()), search(clouds))


def test_threads_change_nothing():
    before = torch.get_num_threads()
    try:
        for points in (torch.randn(1, 20_000, 3), torch.randn(16, 300, 3)):
            results = []
            for threads in (1, 3):
                torch.set_num_threads(threads)
                results.append((*knn(points, points, 4), *ball_query(points, points, 0.2, 4)))
            assert_identical(*results)
    finally:
        torch.set_num_threads(before)


@pytest.mark.cuda
@pytest.mark.parametrize("name", ["knn", "ball_query"])
def test_ten_million_points_in_linear_memory(name):
    peaks = []
    for count in (100_000, 1_000_000, 10_000_000):
        points = torch.rand(1, count, 3, device="cuda")
        options = (8, None, None, False)
        if name == "ball_query":
            options = ((3 / count) ** (1 / 3), 8, True, None, None)
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_stats()["requested_bytes.all.current"]
        found = getattr(torch.ops.layerzoo, name)(points, points, *options)
        peaks.append(torch.cuda.memory_stats()["requested_bytes.all.peak"] - before)
        rows = slice(None, None, count // 20)
        expected = getattr(reference, name)(points[:, rows], points, *options)
        assert_identical([part[:, rows] for part in found], expected)
    assert peaks[1] <= 11 * peaks[0] and peaks[2] <= 11 * peaks[1]


@pytest.mark.cuda
def test_more_than_two_billion_slots():
    if torch.cuda.mem_get_info()[0] < 28 << 30:
        pytest.skip("needs 28 GB of free GPU memory")
    query, points = (torch.rand(1, count, 3, device="cuda") for count in (2**21 + 1, 5))
    found = knn(query, points, 1024)
    assert_identical([part[:, -3:] for part in found], reference.knn(query[:, -3:], points, 1024))
