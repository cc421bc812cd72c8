"""Thinning, squares, heights and pieces, against plain versions."""

import numpy as np
import pytest
import torch
from scipy import ndimage
from support.scenes import GROUND, HOUSE, ORIGIN, village

from layerzoo.data.scenes import terrain
from layerzoo.data.scenes.grid import CROP_CELLS, Plan, thin
from layerzoo.data.scenes.pieces import voxel_probabilities
from layerzoo.data.scenes.preprocessing import Preprocessing, feature_moments, feature_scaling
from layerzoo.data.scenes.scene import Layout, fitting_crop_size, prepare_scene
from layerzoo.data.scenes.terrain import HEIGHT_SCALES, ground_heights
from layerzoo.errors import UserError
from layerzoo.io import PointCloud

RNG = np.random.default_rng


def preprocessing(num_points=64, features=(), crop_size=10.0, voxel_size=None, up_axis="z"):
    layout = Layout(list(features), False, voxel_size, crop_size, up_axis)
    unscaled = [0.0] * len(features), [1.0] * len(features)
    return Preprocessing("label", {"a": [0], "b": [1]}, layout, num_points, *unscaled)


@pytest.mark.parametrize("stray", [[], [[-1e8, -1e8, -1e8]]], ids=["compact", "past 64 bits"])
def test_thinning_keeps_the_first_point_of_each_voxel(stray):
    points = np.array([*RNG(0).uniform(0, 2, (500, 3)), *stray])
    kept, place = thin(points, 0.25)
    voxels = np.floor((points - points.min(axis=0)) / 0.25)
    _, first, inverse = np.unique(voxels, axis=0, return_index=True, return_inverse=True)
    assert len(kept) == len(first)
    assert np.array_equal(kept[place], first[inverse.ravel()])


@pytest.mark.parametrize("extent", [(3, 3), (37, 4), (4, 37), (26, 31)])
def test_squares_hold_the_points_inside_them_and_cover_the_scene(extent):
    points = RNG(0).uniform(0, (*extent, 1), (2000, 3))
    plan, order = Plan.of(points, 10.0)
    cells = (points[order, 1::-1] - points[:, 1::-1].min(axis=0)) // (10 / CROP_CELLS)
    covered = np.zeros(len(points), bool)
    for corner in plan.cover():
        inside = ((cells >= corner) & (cells < corner + CROP_CELLS)).all(axis=1)
        assert np.array_equal(plan.square(corner), np.flatnonzero(inside))
        covered |= inside
    assert covered.all()


def test_heights_are_above_the_opening_of_a_dense_raster(monkeypatch):
    monkeypatch.setattr(terrain, "_BLOCK", 700)
    points = RNG(0).uniform(0, (100, 70, 5), (3000, 3))
    plan, order = Plan.of(points, float(CROP_CELLS))
    z, cells = points[order, 2], plan.cells(np.arange(len(points)))
    heights = np.empty((len(z), HEIGHT_SCALES), np.float32)
    ground_heights(z, plan, 0.1, heights)
    for scale in range(HEIGHT_SCALES):
        at = tuple(cells.T >> scale)
        raster = np.full((100, 100), np.inf)
        np.minimum.at(raster, at, z)
        eroded = ndimage.minimum_filter(raster, 3, mode="nearest")
        ground = ndimage.maximum_filter(
            np.where(raster < np.inf, eroded, -np.inf), 3, mode="nearest"
        )
        np.testing.assert_allclose(heights[:, scale], np.arcsinh((z - ground[at]) / 0.1), atol=1e-5)


def test_heights_pass_under_houses_on_a_slope():
    cloud = village(0, side=60)
    scene, rows = prepare_scene(cloud, Layout([], True, None, 20.0, "z"))
    metres, codes = np.sinh(scene.features[:, -2]) * 0.1, cloud.fields["classification"][rows]
    assert np.median(metres[codes == GROUND]) < 0.5
    assert metres[codes == HOUSE].min() > 2


def test_map_coordinates_lose_no_precision():
    local = RNG(0).uniform(0, 9, (64, 3))
    settings = preprocessing()
    near, far = (
        settings.model_input(prepare_scene(PointCloud(p), settings.layout)[0], np.arange(64))[0]
        for p in (local, local + ORIGIN)
    )
    np.testing.assert_allclose(far, near, atol=1e-6)
    assert abs(near[:, :2]).max() <= 1 and near[:, 2].min() == 0


@pytest.mark.parametrize("up_axis, order", [("x", [2, 0, 1]), ("y", [1, 2, 0])])
def test_another_up_axis_gives_the_same_crop_in_the_files_own_axes(up_axis, order):
    points = RNG(0).uniform(0, (9, 9, 40), (64, 3))

    def crop(cloud, settings):
        scene = prepare_scene(PointCloud(cloud), settings.layout)[0]
        return settings.model_input(scene, scene.plan.square(np.array([0, 0])))[0]

    upright = crop(points, preprocessing())
    assert np.array_equal(crop(points[:, order], preprocessing(up_axis=up_axis)), upright[:, order])


def test_scaling_pools_scenes_and_survives_constant_and_missing_values():
    varied = RNG(0).normal(50, 4, 300)
    holed = np.where(np.arange(300) % 3, varied, np.nan)
    features = np.float32([varied, np.full(300, 3e8 + 0.1), holed, np.full(300, np.nan)]).T
    mean, gain = feature_scaling([feature_moments(features[:70]), feature_moments(features[70:])])
    assert mean[::2] == pytest.approx([varied.mean(), np.nanmean(holed)])
    assert gain == pytest.approx([1 / varied.std(), 0, 1 / np.nanstd(holed), 0])

    names = list("abcd")
    layout = Layout(names, False, None, 10.0, "z")
    cloud = PointCloud(RNG(0).random((300, 3)), dict(zip(names, features.T, strict=True)))
    settings = Preprocessing("label", {}, layout, 300, mean, gain)
    scaled = settings.model_input(prepare_scene(cloud, layout)[0], np.arange(300))[1]
    assert scaled[:, 0].std() == pytest.approx(1, abs=1e-4)
    assert np.isfinite(scaled).all() and not scaled[:, 1::2].any()


@pytest.mark.parametrize("count, num_points", [(1, 16), (900, 16), (900, 512)])
def test_pieces_bring_each_point_its_own_answer(count, num_points, device):
    points = RNG(0).uniform(0, 24, (count, 3)) + ORIGIN
    points[count // 2] = 0  # a stray, thousands of kilometres away
    score = RNG(1).normal(size=count)
    settings = preprocessing(num_points, ["score"])
    scene, _ = prepare_scene(PointCloud(points, {"score": score}), settings.layout)
    calls = []

    def model(points, features):
        assert points.shape[1:] == (num_points, 3) and points[..., :2].abs().max() <= 1
        return torch.cat([features, torch.zeros_like(features)], dim=-1)

    result = voxel_probabilities(model, scene, settings, device, lambda *call: calls.append(call))
    first = result[:, 0].cpu().numpy()[scene.voxel_of_point]
    np.testing.assert_allclose(first, 1 / (1 + np.exp(-score)), rtol=1e-5)
    assert calls[-1][0] == calls[-1][1] < 50


def test_the_middle_of_a_piece_outvotes_the_edge_of_another():
    settings = preprocessing(num_points=512)
    scene, _ = prepare_scene(PointCloud(RNG(0).uniform(0, 30, (3000, 3))), settings.layout)

    def wrong_near_edges(points):
        edge = points[..., :2].abs().amax(dim=-1) > 0.75
        return torch.stack([~edge, edge], dim=-1) * 50.0

    result = voxel_probabilities(wrong_near_edges, scene, settings, torch.device("cpu"))
    inner = (abs(scene.points[:, :2] - 15) < 12).all(axis=1)
    assert (result[inner, 0] > 0.5).all()


def test_a_crop_of_the_fitting_size_holds_about_num_points():
    points = RNG(0).uniform(0, 100, (40_000, 3))
    assert fitting_crop_size(points, 400) == pytest.approx(10, rel=0.1)


@pytest.mark.parametrize(
    "points, message",
    [([[np.nan, 0, 0]], "no points with finite"), ([[0, 0, 0], [1e30, 0, 0]], "stray points")],
)
def test_clouds_that_make_no_scene(points, message):
    with pytest.raises(UserError, match=message):
        prepare_scene(PointCloud(points), preprocessing().layout)
