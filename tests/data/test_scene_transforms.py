import pytest
import torch
from lightning.pytorch.loggers import CSVLogger
from support.packed import packed
from torch.testing import assert_close

from layerzoo import data
from layerzoo.data import (
    Batch,
    Clamp,
    Color,
    DropFeatures,
    Elastic,
    Mix3D,
    PackedBatch,
    Paste,
    Plant,
    Subsample,
    SwapBands,
    Voxelize,
)
from layerzoo.data.transforms import Geometry
from layerzoo.errors import UserError

TRANSFORMS = [
    Voxelize(0.5),
    Mix3D(),
    Paste([1]),
    Plant([1, 2], ground=0, probability=1),
    Elastic(0.5, 1),
    Color(),
    DropFeatures([0, 2], 0.5, patch_size=0.3),
    Clamp(None),
    SwapBands("azimuth", 1),
]


def batch_of(lengths, device):
    """The last feature is each point's row."""
    points, offsets = packed(lengths, 3, device)
    rows = torch.arange(len(points), device=device)
    features = torch.cat([torch.rand_like(points), rows[:, None]], dim=1)
    return PackedBatch(points, rows % 5, offsets, features)


def seeded(device, seed=0):
    return torch.Generator(device).manual_seed(seed)


def rows_by_cloud(batch):
    return batch.features[:, -1].long().split(batch.offsets.diff().tolist())


def test_voxelize_keeps_any_one_point_of_each_voxel(device):
    batch, seen = batch_of([60, 0, 1, 40], device), set()
    cells = batch.points.floor()
    for seed in range(60):
        thinned = Voxelize(1.0)(batch, seeded(device, seed))
        rows = thinned.features[:, -1].long()
        assert torch.equal(thinned.points, batch.points[rows])
        assert torch.equal(thinned.labels, batch.labels[rows])
        seen |= set(rows.tolist())
    assert len(seen) == 101
    for kept, own in zip(rows_by_cloud(thinned), rows_by_cloud(batch), strict=True):
        assert set(kept.tolist()) <= set(own.tolist())
        assert sorted(cells[kept].tolist()) == sorted(map(list, {*map(tuple, cells[own].tolist())}))


def test_mix3d_merges_pairs_in_its_share_of_batches(device):
    batch, generator = batch_of([3, 4, 5, 6, 7], device), seeded(device)
    offsets = [Mix3D(0.8)(batch, generator).offsets.tolist() for _ in range(200)]
    assert 140 < offsets.count([0, 7, 7, 18, 18, 25]) < 180
    assert offsets.count([0, 7, 7, 18, 18, 25]) + offsets.count(batch.offsets.tolist()) == 200


def test_paste_turns_the_next_clouds_objects_about_the_sensor(device):
    batch = batch_of([10, 5, 0, 10], device)
    pasted = Paste([1, 3], copies=2)(batch, seeded(device))
    objects = [[1, 3, 6, 8], [11, 13], [], [16, 18, 21, 23]]
    for cloud, (rows, own) in enumerate(
        zip(rows_by_cloud(pasted), rows_by_cloud(batch), strict=True)
    ):
        assert rows.tolist() == own.tolist() + objects[(cloud + 1) % 4] + objects[(cloud + 2) % 4]
    rows = pasted.features[:, -1].long()
    before = batch.points[rows]
    assert torch.equal(pasted.labels, batch.labels[rows])
    assert_close(pasted.points[:, 2], before[:, 2])
    assert_close(pasted.points.norm(dim=1), before.norm(dim=1))
    assert (pasted.points != before).any(dim=1).sum() == 20


def yard(slope, level, objects, device):
    """Ground of class 0 within 6 m, and objects (x, height, class). A feature holds the height."""
    x, y = torch.cartesian_prod(*[torch.arange(-6, 6.1, 0.1)] * 2).T
    at, heights, labels = torch.tensor(objects).reshape(-1, 3).T
    x, y, heights = torch.cat([x, at]), torch.cat([y, 0 * at]), torch.cat([0 * x, heights])
    points = torch.stack([x, y, level + slope * x + heights], dim=1)
    labels = torch.cat([torch.zeros(len(x) - len(at)), labels]).long()
    return points.to(device), labels.to(device), heights[:, None].to(device)


@pytest.mark.parametrize("up", ["z", "x"])
def test_plant_stands_the_next_clouds_low_objects_on_this_ground(up, device):
    wanted, tall, unlisted, far = (2, 1.0, 1), (3, 3.5, 1), (1, 0.7, 2), (9.2, 0.4, 1)
    yards = [
        yard(0.2, 5, [(4, 2.0, 1)], device),
        yard(0, -3, [wanted, tall, unlisted, far], device),
    ]
    points, labels, heights = map(torch.cat, zip(*yards, strict=True))
    first, turn = len(yards[0][0]), 1 + "xyz".index(up)
    offsets = torch.tensor([0, first, len(points)], device=device)
    batch = PackedBatch(points.roll(turn, dims=1), labels, offsets, heights)
    planted = Plant([1], ground=0, probability=1)(batch, seeded(device), Geometry(up))
    assert planted.offsets.tolist() == [0, first + 1, len(points) + 2]
    is_new = torch.zeros_like(planted.labels, dtype=torch.bool)
    is_new[[first, -1]] = True
    assert torch.equal(planted.points[~is_new], points.roll(turn, dims=1))
    assert planted.labels[is_new].tolist() == [1, 1]
    assert planted.features[is_new].tolist() == [[1.0], [2.0]]
    x, y, z = planted.points[is_new].roll(-turn, dims=1).cpu().T
    assert_close(x.hypot(y), torch.tensor([2.0, 4.0]))
    assert (y != 0).all()
    assert_close(z, torch.tensor([5 + 0.2 * x[0] + 1, -3 + 2]), rtol=0, atol=0.011)


@pytest.mark.parametrize("reach", [0.5, 2])
def test_plants_reach_is_a_distance(reach, device):
    points = torch.tensor([[0, 0, 0], [0.9 * reach, 0, 1], [1.1 * reach, 0, 2], [0, 0, 5]])
    labels, offsets = torch.tensor([0, 1, 1, 0]), torch.tensor([0, 3, 4])
    batch = PackedBatch(points.to(device), labels.to(device), offsets.to(device), None)
    planted = Plant([1], ground=0, reach=reach, probability=1)(batch, seeded(device))
    assert planted.points[:, 2].tolist() == [0, 1, 2, 5, 6]


def test_plant_takes_nothing_without_ground_or_without_its_lot(device):
    batch = batch_of([20, 20], device)
    assert len(Plant([1], 0, 9, 9, probability=1)(batch, seeded(device)).points) == 48
    assert_close(Plant([1], 0, 9, 9, probability=0)(batch, seeded(device)), batch)
    assert_close(Plant([1], 7, 9, 9, probability=1)(batch, seeded(device)), batch)
    batch.labels[20::5] = 4
    assert_close(Plant([1], 0, 9, 9, probability=1)(batch, seeded(device)), batch)


@pytest.mark.parametrize("angle", ["azimuth", "inclination"])
def test_swap_bands_hands_every_other_band_to_the_next_cloud(angle, device):
    angles = torch.linspace(-1.2, 1.2, 241, device=device)[:-1].repeat(3)
    batch = batch_of([240] * 3, device)
    arc = torch.stack([angles.cos(), angles.sin(), 0 * angles], dim=1) * (
        1 + batch.points[:, :1].abs()
    )
    batch = batch._replace(points=arc if angle == "azimuth" else arc[:, [2, 0, 1]])
    swapped = SwapBands(angle, 0.2)(batch, seeded(device))
    assert torch.equal(swapped.points, batch.points[swapped.features[:, -1].long()])
    for cloud, rows in enumerate(rows_by_cloud(swapped)):
        assert sorted((rows % 240).tolist()) == list(range(240))
        sources = (rows // 240)[(rows % 240).argsort()]
        assert set(sources.tolist()) == {cloud, (cloud - 1) % 3}
        assert set(sources.unique_consecutive(return_counts=True)[1][1:-1].tolist()) == {20}
    assert torch.equal(SwapBands(angle, 0.2, 0)(batch, seeded(device)).points, batch.points)


def test_elastic_is_smooth_and_differs_between_clouds(device):
    line = torch.linspace(-30, 30, 6001, device=device)[:, None] * torch.ones(3, device=device)
    batch = Batch(torch.stack([line, line]), torch.zeros(2, device=device))
    moves = Elastic(0.2, 0.4)(batch, seeded(device)).points - batch.points
    assert 0.03 < moves.std() < 0.06
    assert moves.diff(dim=1).abs().max() < 0.015  # also where the noise repeats
    assert (moves[0] - moves[1]).std() > 0.03
    assert torch.equal(Elastic(0.2, 0.4, probability=0)(batch, seeded(device)).points, batch.points)


def test_color_works_in_shares_of_the_batchs_range(device):
    batch = batch_of([3000, 3000], device)
    batch.features[:, :3] *= 200
    batch.features[3000:, :3] = 90 + batch.features[3000:, :3] / 10

    def change(**amounts):
        amounts = {"contrast": 0, "shift": 0, "noise": 0, **amounts}
        changed = Color(**amounts)(batch, seeded(device)).features
        assert torch.equal(changed[:, 3], batch.features[:, 3])
        assert 0 <= changed[:, :3].min() <= changed[:, :3].max() <= 200
        return (changed - batch.features)[:, :3]

    assert not change().any()
    assert 9.5 < change(noise=0.05)[3000:].std() < 10.5
    shifted = change(shift=0.05)[3000:]
    assert shifted.std(dim=0).max() < 1e-3 < shifted.abs().max() <= 10
    stretched = change(contrast=1)
    assert stretched[:3000].abs().max() < 1e-3
    assert (
        torch.corrcoef(torch.stack([stretched[3000:, 0], batch.features[3000:, 0]]))[0, 1] > 0.999
    )


@pytest.mark.parametrize("together", [True, False])
def test_drop_features_decides_for_whole_clouds(device, together):
    batch = Batch(
        torch.randn(600, 5, 3, device=device),
        torch.zeros(600),
        torch.ones(600, 5, 3, device=device),
    )
    features = DropFeatures([-1, 0], 0.3, together=together)(batch, seeded(device)).features
    assert batch.features.all()
    assert features[..., 1].all()
    assert (features == features[:, :1]).all()
    first, last = features[:, 0, 0] == 0, features[:, 0, 2] == 0
    assert 140 < first.sum() < 220
    assert torch.equal(first, last) if together else 30 < (first & last).sum() < 80


@pytest.mark.parametrize("up", ["x", "y", "z"])
def test_drop_features_cuts_patches_as_seen_from_above(device, up):
    batch, axis = batch_of([400] * 6, device), "xyz".index(up)
    batch.points[:, (axis + 1) % 3] = torch.arange(400, device=device).repeat(6) / 8 - 25
    batch.points[:, (axis + 2) % 3] = 0
    batch.points[:, axis] *= 50
    changed = DropFeatures([0], 0.5, patch_size=2)(batch, seeded(device), Geometry(up))
    dropped = (changed.features[:, 0] == 0).view(6, 400)
    assert len(dropped.unique(dim=0)) == 6
    for line in dropped:
        runs = line.unique_consecutive(return_counts=True)[1][1:-1]
        assert len(runs) > 3
        assert not (runs % 16).any()


def test_clamp_and_subsample(device):
    points = torch.randn(2, 50, 3, device=device)
    batch = Batch(points, points[..., 0] > 0, 2 * points)
    low, high = points.new_tensor([[-1, -2, 0], [1, 0.5, 9]])
    clamped = Clamp([low.tolist(), high.tolist()])(batch, seeded(device))
    assert torch.equal(clamped.points, points.clamp(low, high))
    kept, labels, features = Subsample(20)(batch, seeded(device))
    assert (kept[:, :, None] == points[:, None]).all(dim=3).any(dim=1).sum(dim=1).tolist() == [
        20,
        20,
    ]
    assert not torch.equal(kept, points[:, :20])
    assert torch.equal(labels, kept[..., 0] > 0)
    assert torch.equal(features, 2 * kept)


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("lengths", [[0, 0], [1], [30, 0, 9]])
def test_all_randomness_is_the_generators(device, transform, lengths):
    batch = batch_of(lengths, device)
    first, second = (transform(batch, seeded(device)) for _ in range(2))
    assert_close(first, second, rtol=0, atol=0)
    assert first.offsets[-1] == len(first.points)
    assert first.features.isfinite().all()


def test_mistakes_are_named():
    padded = Batch(torch.zeros(2, 4, 3), torch.zeros(2, 4))
    with pytest.raises(UserError, match=r"Mix3D takes packed batches.*data\.packed=true"):
        Mix3D()(padded, seeded("cpu"))
    with pytest.raises(UserError, match="but there are 4 features"):
        Color([2, 3, 4])(batch_of([5], "cpu"), seeded("cpu"))
    with pytest.raises(UserError, match=r"DropFeatures changes the columns \[0\], but there are 0"):
        DropFeatures([0])(padded, seeded("cpu"))
    with pytest.raises(UserError, match="but there are 4 features"):
        DropFeatures([-5])(batch_of([5], "cpu"), seeded("cpu"))
    with pytest.raises(UserError, match="lowest and highest corner"):
        Clamp([[0, 0, 0], [1, 1, -1]])


@pytest.mark.parametrize(
    "transform",
    [
        *TRANSFORMS,
        Subsample(4),
        data.Augmentation(),
        data.Mirror(),
        data.Rotate(),
        data.Tilt(0.1),
        data.Scale(0.5, 2),
        data.Shift(0.1),
        data.Jitter(0.1),
        data.Shuffle(),
    ],
    ids=lambda transform: type(transform).__name__,
)
def test_a_transform_can_be_among_logged_hyperparameters(tmp_path, transform):
    logger = CSVLogger(tmp_path)
    logger.log_hyperparams({"transforms": [transform]})
    logger.save()
    saved = next(tmp_path.rglob("hparams.yaml")).read_text()
    assert all(f"{name}:" in saved for name in ["transforms", *vars(transform)])
