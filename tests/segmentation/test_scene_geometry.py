"""Thinning, squares, heights, tiles and pieces, against plain versions."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy import ndimage
from support.scenes import GROUND, HOUSE, ORIGIN, small_tiles, village

from layerzoo.data.scenes import pieces
from layerzoo.data.scenes.chunks import even_chunks
from layerzoo.data.scenes.grid import CROP_CELLS, thin
from layerzoo.data.scenes.preprocessing import Preprocessing, feature_moments, feature_scaling
from layerzoo.data.scenes.scan import Scan
from layerzoo.data.scenes.scene import Layout, fitting_crop_size
from layerzoo.data.scenes.shelf import Shelf
from layerzoo.data.scenes.terrain import HEIGHT_SCALES
from layerzoo.errors import UserError
from layerzoo.inference.labelling import Segmenter
from layerzoo.io import PointCloud
from layerzoo.models import PointNeXt, SpUNet

RNG = np.random.default_rng
CPU = torch.device("cpu")


def preprocessing(num_points=64, features=(), crop_size=10.0, heights=False, **more):
    more = {"voxel_size": None, "up_axis": "z", **more}
    layout = Layout(list(features), heights, crop_size=crop_size, **more)
    channels = len(features) + HEIGHT_SCALES * heights + len(layout.height_steps[1:])
    unscaled = [0.0] * channels, [1.0] * channels
    return Preprocessing("label", {"a": [0], "b": [1]}, layout, num_points, *unscaled)


def prepared(cloud, settings, device=CPU):
    scan = Scan([cloud], settings.layout, Shelf(), device)
    return scan.scene(scan.tile(*scan.cores))[0].to(CPU)


def first_class(model, cloud, settings, device=CPU, progress=lambda done, total: None):
    """Its probability at each point, by the whole way from chunks to answers."""
    segmenter = Segmenter(model, device, settings, settings.layout.features, [[0], [1]])
    labelling = segmenter.read(even_chunks([cloud]), Shelf())
    answers = [labelling.answers(chunk) for chunk in labelling.run(print, progress)]
    labels, confidence = map(np.concatenate, zip(*answers, strict=True))
    return np.select([labels == 0, labels == 1], [confidence, 1 - confidence], np.nan)


def touchy(points, features):
    """A model that notices any change in a piece: of its points, their order or their features."""
    own = points.sum(dim=-1) + features.sum(dim=-1)
    score = torch.sin(own + own.roll(1, dims=-1) + own.mean(dim=-1, keepdim=True))
    return torch.stack([score, -score], dim=-1)


@pytest.mark.parametrize("stray", [[], [[-1e8, -1e8, -1e8]]], ids=["compact", "past 64 bits"])
def test_thinning_keeps_the_first_point_of_each_voxel(stray, device):
    # In whole centimetres, so that many points lie on the edge of a voxel.
    points = np.array([*RNG(0).uniform(0, 0.9, (5000, 3)).round(2), *stray])
    given = torch.from_numpy(points).to(device)
    kept, place = (part.cpu().numpy() for part in thin(given, given.amin(dim=0), 0.05))
    voxels = np.floor((points - points.min(axis=0)) / 0.05)
    _, first, inverse = np.unique(voxels, axis=0, return_index=True, return_inverse=True)
    assert np.array_equal(kept, first) and np.array_equal(place, inverse.ravel())


@pytest.mark.parametrize("extent", [(3, 3), (37, 4), (4, 37), (26, 31)])
def test_squares_hold_the_points_inside_them_and_cover_the_scene(extent):
    scene = prepared(PointCloud(RNG(0).uniform(0, (*extent, 1), (2000, 3))), preprocessing())
    places = scene.points.numpy()[:, 1::-1]
    cells = (places - places.min(axis=0)) // (10 / CROP_CELLS)
    covered = np.zeros(len(cells), bool)
    for corner in scene.plan.cover():
        inside = ((cells >= corner.numpy()) & (cells < corner.numpy() + CROP_CELLS)).all(axis=1)
        assert np.array_equal(scene.plan.square(corner), np.flatnonzero(inside))
        covered |= inside
    assert covered.all()


def test_heights_are_above_the_opening_of_a_dense_raster(device):
    cloud = PointCloud(RNG(0).uniform(0, (200, 170, 50), (9000, 3)))
    scene = prepared(cloud, preprocessing(crop_size=64.0, heights=True, version=1), device)
    z, cells = scene.points[:, 2].numpy(), scene.plan.cells(torch.arange(len(cloud))).numpy()
    for scale in range(HEIGHT_SCALES):
        at = tuple(cells.T >> scale)
        raster = np.full((200, 200), np.inf)
        np.minimum.at(raster, at, z)
        eroded = ndimage.minimum_filter(raster, 3, mode="nearest")
        ground = ndimage.maximum_filter(
            np.where(raster < np.inf, eroded, -np.inf), 3, mode="nearest"
        )
        expected = np.arcsinh((z - ground[at]) / 0.32)
        np.testing.assert_allclose(scene.features[:, scale], expected, atol=1e-5)


def test_heights_pass_under_houses_on_a_slope():
    cloud = village(0, side=60)
    scene = prepared(
        cloud, preprocessing(features=["classification"], crop_size=20.0, heights=True)
    )
    metres, codes = scene.features[:, -2].sinh() * 0.1, scene.features[:, 0]
    assert metres[codes == GROUND].median() < 0.5
    assert metres[codes == HOUSE].min() > 2


def stepped(points, steps, device):
    """The scene's x and y, and its features of the steps."""
    settings = preprocessing(crop_size=16.0, heights=True, height_steps=steps)
    scene = prepared(PointCloud(points), settings, device)
    return *scene.points.numpy().T[:2], scene.features[:, :-HEIGHT_SCALES].numpy()


def test_height_steps_resolve_a_hedge_on_a_slope(device, monkeypatch):
    def height(x, y):
        is_hit = (x * 1000).astype(int) % 3 > 0
        return np.where((abs(y - 10) < 1) & is_hit, 0.3 + x / 10, 0)

    monkeypatch.setattr("layerzoo.data.scenes.terrain._POINTS_AT_ONCE", 3000)
    x, y = RNG(0).uniform(0, 20, (2, 10_000))
    points = np.column_stack([x, y, 100 + 0.05 * x + 0.03 * y + height(x, y)])
    x, y, climbed = stepped(points, [-1.0, 0.5, 1.5, 2.0], device)
    expected = np.clip((height(x, y)[:, None] - [-1, 0.5, 1.5]) / [1.5, 1, 0.5], 0, 1)
    assert abs(climbed - expected).max() < 0.06
    assert abs(climbed - expected).mean() < 0.003


def test_height_steps_do_not_measure_a_point_against_itself(device):
    """A tuft is low enough to count as ground."""
    lawn = np.column_stack([RNG(0).uniform(0, 8, (1000, 2)), np.zeros(1000)])
    climbed = stepped(np.vstack([lawn, [4, 4, 0.1]]), [0.0, 1.0], device)[2]
    assert climbed.max() == pytest.approx(0.1, abs=1e-5)


def test_height_steps_take_the_coarsest_height_far_from_the_ground(device):
    x, y = RNG(0).uniform(-25, 25, (2, 10_000))
    points = np.column_stack([x, y, 7.0 * (np.maximum(abs(x), abs(y)) < 10)])
    x, y, climbed = stepped(points, [0.0, 10.0], device)
    roof = np.maximum(abs(x), abs(y)) < 10
    np.testing.assert_allclose(climbed[:, 0], 0.7 * roof, atol=1e-4)


def coarsest_heights(terrain, version, device=CPU):
    """x, y and the height in metres, over 300 m of `terrain(x, y)` with crops of 16 m."""
    x, y = RNG(0).uniform(-150, 150, (2, 15_000))
    cloud = PointCloud(np.column_stack([x, y, terrain(x, y)]))
    scene = prepared(cloud, preprocessing(crop_size=16.0, heights=True, version=version), device)
    return *scene.points.numpy().T[:2], np.sinh(scene.features[:, -1].numpy()) * 0.08


ROOFS = {
    "60 m": lambda x, y: np.maximum(abs(x), abs(y)) < 30,
    "200 m": lambda x, y: np.maximum(abs(x), abs(y)) < 100,
    "turned": lambda x, y: (abs(x + y) < 90) & (abs(x - y) < 50),
    "cut by the edge": lambda x, y: (x > 60) & (abs(y) < 50),
}


@pytest.mark.parametrize("roof", ROOFS.values(), ids=ROOFS)
def test_heights_pass_under_a_wide_roof_from_version_2_on(roof, device):
    def terrain(x, y):
        return 0.02 * x + 8 * roof(x, y)

    x, y, heights = coarsest_heights(terrain, 2, device)
    assert heights[roof(x, y)].min() > 6 and heights[~roof(x, y)].max() < 1.5
    x, y, heights = coarsest_heights(terrain, 1, device)
    assert np.median(heights[roof(x, y)]) < 1


@pytest.mark.parametrize(
    "terrain",
    [
        lambda x, y: 60 * np.exp(-(x**2 + y**2) / 5000),
        lambda x, y: 20.0 * (x + y > 0),
        lambda x, y: -30.0 * (RNG(1).random(len(x)) < 0.002),
    ],
    ids=["steep hill", "cliff", "low echoes"],
)
def test_terrain_is_no_roof(terrain):
    old, new = (coarsest_heights(terrain, version)[2] for version in (1, 2))
    assert (abs(new - old) < 1e-3).mean() > 0.99


def test_map_coordinates_lose_no_precision():
    local, settings = RNG(0).uniform(0, 9, (64, 3)), preprocessing()
    near, far = (
        settings.model_input(prepared(PointCloud(points), settings), torch.arange(64))[0]
        for points in (local, local + ORIGIN)
    )
    np.testing.assert_allclose(far, near, atol=1e-6)
    assert near[:, :2].abs().max() <= 1 and near[:, 2].min() == 0


@pytest.mark.parametrize("up_axis, order", [("x", [2, 0, 1]), ("y", [1, 2, 0])])
def test_another_up_axis_gives_the_same_crop_in_the_files_own_axes(up_axis, order):
    def crop(cloud, settings):
        scene = prepared(PointCloud(cloud), settings)
        return settings.model_input(scene, scene.plan.square(torch.tensor([0, 0])))

    points = RNG(0).uniform(0, (9, 9, 40), (64, 3))
    upright = crop(points, preprocessing(heights=True))
    turned = crop(points[:, order], preprocessing(heights=True, up_axis=up_axis))
    assert torch.equal(turned[0], upright[0][:, order]) and torch.equal(turned[1], upright[1])


def test_scaling_pools_scenes_and_survives_constant_and_missing_values():
    varied = RNG(0).normal(50, 4, 300)
    holed = np.where(np.arange(300) % 3, varied, np.nan)
    features = np.float32([varied, np.full(300, 3e8 + 0.1), holed, np.full(300, np.nan)]).T
    mean, gain = feature_scaling([feature_moments(features[:70]), feature_moments(features[70:])])
    assert mean[::2] == pytest.approx([varied.mean(), np.nanmean(holed)])
    assert gain == pytest.approx([1 / varied.std(), 0, 1 / np.nanstd(holed), 0])

    names = list("abcd")
    cloud = PointCloud(RNG(0).random((300, 3)), dict(zip(names, features.T, strict=True)))
    settings = replace(preprocessing(300, names), feature_mean=mean, feature_gain=gain)
    scaled = settings.model_input(prepared(cloud, settings), torch.arange(300))[1].numpy()
    assert scaled[:, 0].std() == pytest.approx(1, abs=1e-4)
    assert np.isfinite(scaled).all() and not scaled[:, 1::2].any()


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("count, num_points", [(1, 16), (900, 16), (900, 512)])
def test_pieces_bring_each_point_its_own_answer(count, num_points, packed, device, monkeypatch):
    small_tiles(monkeypatch, chunk=250, tile=300)
    points = RNG(0).uniform(0, 24, (count, 3)) + ORIGIN
    points[count // 2] = 0  # a stray, thousands of kilometres away
    score, calls = RNG(1).normal(size=count), []

    def model(points, features, offsets=None):
        if packed:
            assert offsets[-1] == len(points) and 0 < offsets.diff().max() <= num_points
        else:
            assert points.shape[1:] == (num_points, 3)
        assert points[..., :2].abs().max() <= (5 if packed else 1)
        return {"output": torch.cat([features, torch.zeros_like(features)], dim=-1)}

    cloud = PointCloud(points, {"score": score})
    settings = replace(preprocessing(num_points, ["score"]), packed=packed)
    first = first_class(model, cloud, settings, device, lambda *call: calls.append(call))
    np.testing.assert_allclose(first, 1 / (1 + np.exp(-score)), atol=1e-6)
    assert calls == sorted(calls) and calls[-1] == (count, count)


def test_a_packed_model_gets_a_sweep_whole_and_in_the_sensors_frame():
    points, batches = RNG(0).uniform(-40, 60, (500, 3)), []
    settings = replace(preprocessing(1000, crop_size=1000.0), packed=True, centered=False)

    def model(points, offsets):
        batches.append(offsets.tolist())
        return points[:, :2] / 50

    first = first_class(model, PointCloud(points), settings)
    np.testing.assert_allclose(first, 1 / (1 + np.exp((points[:, 1] - points[:, 0]) / 50)), 1e-5)
    assert batches == [[0, 500]]


@pytest.mark.parametrize("order", ["shuffled", "in lines"])
@pytest.mark.parametrize("voxel_size, steps", [(None, []), (1.1, []), (None, [-0.1, 0.1, 9.0])])
def test_tiles_leave_no_seams(order, voxel_size, steps, device, monkeypatch):
    cloud = village(0, side=62)
    if order == "in lines":  # downwards, so that most cells lie below the first chunk's
        cloud = PointCloud(cloud.points[np.argsort(-cloud.points[:, 1])])
    settings = preprocessing(
        48, crop_size=6.0, heights=True, voxel_size=voxel_size, height_steps=steps
    )
    small_tiles(monkeypatch, chunk=2000, tile=10**6)
    whole = first_class(touchy, cloud, settings, device)
    small_tiles(monkeypatch, chunk=2000, tile=900, memory=20_000)
    assert len(Scan(even_chunks([cloud]), settings.layout, Shelf(), device).cores) >= 6
    np.testing.assert_allclose(first_class(touchy, cloud, settings, device), whole, atol=1e-5)


def test_version_1_gives_a_model_the_pieces_that_release_0_1_gave_it(device):
    settings = preprocessing(48, crop_size=6.0, heights=True, voxel_size=0.7, version=1)
    stored = {key: value for key, value in settings.to_dict().items() if key != "version"}
    first = first_class(touchy, village(0), Preprocessing.from_dict(stored), device)
    released = [0.4885, 0.8529, 0.7650, 0.4903, 0.4953, 0.5030,
               0.8004, 0.2742, 0.4823, 0.7456, 0.8649, 0.5554]  # fmt: skip
    np.testing.assert_allclose(first[::150], released, atol=1e-4)
    with pytest.raises(UserError, match="Upgrade layerzoo"):
        Preprocessing.from_dict({**stored, "version": 99})


def test_a_square_goes_without_a_piece_of_mostly_repeats(device):
    def pieces_taken(version):
        seen = []

        def model(points):
            seen.append(len(points))
            return torch.zeros_like(points[..., :2])

        first = first_class(model, cloud, preprocessing(360, version=version), device)
        assert (first == 0.5).all()
        return sum(seen)

    # Each square holds 400 points, give or take a row.
    rows = np.arange(0, 29.9, 0.5) + 0.01
    cloud = PointCloud(np.stack(np.meshgrid(rows, rows, 0), axis=-1).reshape(-1, 3))
    assert (pieces_taken(1), pieces_taken(2)) == (50, 25)


@pytest.mark.cuda
@pytest.mark.slow
def test_a_wide_model_runs_on_a_small_card():
    model = PointNeXt(2, task="segmentation", strides=[1, 4], width=64, k=64).cuda().eval()
    cloud, settings = village(0, side=60, density=20), preprocessing(2048)
    expected = first_class(model, cloud, settings, torch.device("cuda"))
    torch.cuda.empty_cache()
    room = torch.cuda.memory_reserved() + 5e8
    torch.cuda.set_per_process_memory_fraction(room / torch.cuda.mem_get_info()[1])
    try:
        first = first_class(model, cloud, settings, torch.device("cuda"))
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    np.testing.assert_allclose(first, expected, atol=1e-4)


def test_batches_shrink_until_they_fit(monkeypatch):
    monkeypatch.setitem(pieces._BATCH_POINTS, "cpu", 48 * 20)
    cloud, settings = village(0), preprocessing(48, crop_size=6.0, heights=True)

    def with_room_for(count):
        def model(points, features):
            if len(points) > count:
                raise RuntimeError("CUDA out of memory.") if count else torch.OutOfMemoryError
            return touchy(points, features)

        return first_class(model, cloud, settings)

    np.testing.assert_allclose(with_room_for(3), with_room_for(20), atol=1e-6)
    with pytest.raises(UserError, match="one crop of 48 points doesn't fit"):
        with_room_for(0)


def test_packed_batches_are_filled_by_their_points_and_shrink_too(monkeypatch, device):
    monkeypatch.setitem(pieces._BATCH_POINTS, torch.device(device).type, 1500)
    cloud, settings = village(0), replace(preprocessing(10**6), packed=True)

    def with_room_for(count):
        sizes = []

        def model(points, offsets):
            if len(points) > count:
                raise torch.OutOfMemoryError
            sizes.append(len(points))
            return points[:, :2]

        return first_class(model, cloud, settings, device), sizes

    (ample, sizes), (tight, _) = with_room_for(1500), with_room_for(400)
    assert 1100 < min(sizes[:-1]) <= max(sizes) <= 1500
    np.testing.assert_allclose(tight, ample, atol=1e-6)
    with pytest.raises(UserError, match=r"one crop of 1\d\d points doesn't fit"):
        with_room_for(100)


def test_a_stray_beyond_a_networks_voxels_is_the_fault_of_its_file():
    model = SpUNet(2, widths=[8, 8], depths=[1], decoder_widths=[8], decoder_depths=[1]).eval()
    cloud = village(0, side=8)
    cloud.points[5, 2] = 1e7
    with pytest.raises(UserError, match="remove its far points"):
        first_class(model, cloud, replace(preprocessing(10**6), packed=True))


def test_the_middle_of_a_piece_outvotes_the_edge_of_another():
    points = RNG(0).uniform(0, 30, (3000, 3))

    def wrong_near_edges(points):
        edge = points[..., :2].abs().amax(dim=-1) > 0.75
        return torch.stack([~edge, edge], dim=-1) * 50.0

    first = first_class(wrong_near_edges, PointCloud(points), preprocessing(num_points=512))
    assert (first[(abs(points[:, :2] - 15) < 12).all(axis=1)] > 0.5).all()


def test_withheld_points_and_beams_without_an_echo_change_no_other_answer(device):
    points = village(0).points - ORIGIN - 15
    settings = preprocessing(48, crop_size=6.0, heights=True, voxel_size=0.5)
    low = points[:90] - [0.0, 0.0, 30.0]
    close = points[:40] + 1e-4
    extra = np.vstack([close, low, np.zeros((500, 3))])
    withheld = np.arange(len(extra) + len(points)) < 130
    cloud = PointCloud(np.vstack([extra, points]), {"Withheld": withheld})
    first, clean = (first_class(touchy, c, settings, device) for c in (cloud, PointCloud(points)))
    np.testing.assert_allclose(first[len(extra) :], clean, atol=1e-6)
    assert np.isclose(first[:40], clean[:40]).mean() > 0.9  # that of the nearest voxel
    assert np.isfinite(first[:130]).all() and np.isnan(first[130:630]).all()


def test_a_crop_of_the_fitting_size_holds_about_num_points():
    points = RNG(0).uniform(0, 100, (40_000, 3))
    assert fitting_crop_size(points, 400) == pytest.approx(10, rel=0.1)
    assert fitting_crop_size(np.vstack([points, points * 0 - 9999]), 400) == pytest.approx(10, 0.1)


@pytest.mark.parametrize(
    "points, message",
    [([[np.nan, 0, 0]], "no points with finite"), ([[0, 0, 0], [1e30, 0, 0]], "stray points")],
)
def test_clouds_that_make_no_scene(points, message):
    with pytest.raises(UserError, match=message):
        first_class(touchy, PointCloud(points), preprocessing())
