import pytest
import torch
from torch.nn.functional import normalize

from layerzoo.data import (
    Augmentation,
    CloudDataModule,
    CloudSet,
    Mirror,
    PackedBatch,
    Rotate,
    Scale,
    Shuffle,
    Splits,
)
from layerzoo.errors import UserError

MOVES = [Augmentation(rotate=True, mirror=True, tilt=0.3, scale=(0.3, 3.0), shift=1.0)]


def first_batch(clouds, transforms=MOVES, *, fields=(), packed=False, **facts):
    splits = Splits(clouds, clouds, **facts)
    data = CloudDataModule(splits, 20, transforms=transforms, vector_fields=fields, packed=packed)
    return next(iter(data.train_dataloader()))


def triangles():
    corners = torch.randn(1, 3, 3).expand(20, 3, 3)
    return corners, normals_of(corners)


def normals_of(corners):
    corners = corners.view(-1, 3, 3)
    edges = corners[:, 1:] - corners[:, :1]
    return normalize(torch.linalg.cross(*edges.unbind(1)), dim=1)[:, None].expand(-1, 3, 3)


@pytest.mark.parametrize("packed", [False, True])
def test_normals_stay_perpendicular_and_on_their_side(packed):
    corners, normals = triangles()
    apex = corners[:, :1] + normals[:, :1]  # a fourth point, on the side that they point to
    points, normals = torch.cat([corners, apex], dim=1), normals[:, :1].expand(-1, 4, 3)
    features = torch.cat([torch.full((20, 4, 1), 7.0), 2 * normals], dim=2)
    batch = first_batch(
        CloudSet(points, normals, features),
        fields=[["nx", "ny", 3], "labels"],
        packed=packed,
        feature_names=["grey", "nx", "ny", "nz"],
    )
    moved, labels = batch.points.view(20, 4, 3), batch.labels.view(20, 4, 3)
    expected = normals_of(moved[:, :3].contiguous())[:, :1]
    sides = ((moved[:, 3:] - moved[:, :1]) * expected).sum(dim=2, keepdim=True).sign()
    assert {*sides.flatten().tolist()} == {-1, 1}
    torch.testing.assert_close(labels, (sides * expected).expand(-1, 4, 3), atol=1e-3, rtol=0)
    torch.testing.assert_close(batch.features[..., 1:], 2 * batch.labels)
    assert (batch.features[..., 0] == 7).all()


def test_targets_follow_the_points_as_their_kind_says():
    corners = triangles()[0]
    flow = first_batch(CloudSet(corners, corners.roll(1, 1) - corners), target_kind="displacements")
    torch.testing.assert_close(flow.labels, flow.points.roll(1, 1) - flow.points)
    whole = first_batch(CloudSet(corners[:, :2], corners), task="reconstruction")
    assert torch.equal(whole.labels[:, :2], whole.points)
    assert torch.equal(first_batch(CloudSet(corners, corners)).labels, corners)


def test_shuffling_stays_inside_each_packed_cloud(device):
    rows = torch.arange(40, device=device)
    offsets = torch.tensor([0, 25, 25, 40], device=device)
    batch = PackedBatch(rows[:, None].expand(-1, 3).float(), rows, offsets)
    points, labels, *_ = Shuffle()(batch, torch.Generator(device))
    assert torch.equal(points[:, 0], labels.float()) and not torch.equal(labels, rows)
    assert sorted(labels[:25].tolist()) == [*range(25)]


def test_options_of_the_linear_transforms():
    ones = CloudSet(torch.ones(200, 1, 3))

    def after(transform):
        data = CloudDataModule(Splits(ones, ones), 200, transforms=[transform])
        return next(iter(data.train_dataloader())).points[:, 0]

    assert 30 < (after(Scale(2, 2, probability=0.25))[:, 0] == 2).sum() < 70
    assert len(after(Mirror("xy")).unique(dim=0)) == 4
    turned = after(Rotate("x", max_angle=0.1))
    assert (turned[:, 0] == 1).all() and 0.09 < (turned[:, 1] - 1).abs().max() < 0.11


def test_a_transform_of_ones_own_gets_one_batch_at_a_time():
    sizes = []
    clouds = CloudSet(torch.ones(60, 1, 3))
    first_batch(clouds, [lambda batch, generator: sizes.append(len(batch.points)) or batch])
    assert sizes == [20]


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ([["a", "b", "x"]], "x is none of the 3"),
        (["a", "b", "c"], "triples"),
        (["labels"], "floats"),
    ],
)
def test_vector_fields_that_the_data_lacks(fields, named):
    clouds = CloudSet(torch.ones(2, 4, 3), [0, 1], torch.ones(2, 4, 3))
    with pytest.raises(UserError, match=named):
        first_batch(clouds, fields=fields, feature_names=["a", "b", "c"])
