from contextlib import ExitStack

import h5py
import numpy as np
import pytest
import torch
from support.cli import refusal, train
from torch.utils.data import DataLoader

from layerzoo.data import Batch, CloudSet, StreamedSet, loaders
from layerzoo.data.augment import Augmentation
from layerzoo.data.holdout import hold_out
from layerzoo.data.loaders import EvaluationBatches, Feed, TrainingBatches
from layerzoo.data.modelnet40 import load_modelnet40
from layerzoo.data.shapes import load_shapes
from layerzoo.errors import UserError


def numbered(count):
    return CloudSet(torch.arange(count).view(-1, 1, 1).expand(-1, 2, 3), torch.arange(count) % 3)


def numbers(batch):
    return batch.points[:, 0, 0].long().tolist()


def augmented(batch, **settings):
    generator = torch.Generator(batch.points.device).manual_seed(0)
    return Augmentation(**settings)(batch, generator)


def test_shapes_are_repeatable_balanced_and_apart_from_their_test_set():
    splits = load_shapes(num_points=64, train_size=50, test_size=20)
    points, labels, _ = splits.train.clouds
    assert labels.bincount().tolist() == [5] * len(splits.class_names) == [5] * 10
    torch.testing.assert_close(points.norm(dim=2).amax(dim=1), torch.ones(50))
    assert torch.equal(points, load_shapes(64, 50, 3).train.clouds.points)
    assert torch.cdist(points.flatten(1), splits.test.clouds.points.flatten(1)).min() > 1


@pytest.mark.parametrize("up", range(3))
def test_rotation_and_mirroring_keep_heights_and_distances(device, up):
    points = torch.randn(1, 5, 3, device=device).expand(40, -1, -1)
    turned = augmented(
        Batch(points, torch.zeros(40)), up_axis="xyz"[up], rotate=True, mirror=True
    ).points
    assert torch.equal(turned[..., up], points[..., up])
    torch.testing.assert_close(turned @ turned.mT, points @ points.mT)
    assert len(turned.unique(dim=0)) == 40
    assert set(turned[:, :3].det().sign().tolist()) == {-1, 1}


def test_scale_shift_jitter_and_tilt_stay_in_range(device):
    batch = Batch(torch.ones(500, 2, 3, device=device), torch.zeros(500))
    scaled = augmented(batch, scale=(0.5, 2.0)).points
    assert 0.5 <= scaled.min() < 0.55 and 1.95 < scaled.max() <= 2 and scaled.std(dim=2).min() > 0
    assert augmented(batch, scale=(0.5, 2.0), per_axis=False).points.std(dim=2).max() < 1e-6
    shifts = augmented(batch, shift=0.2).points - 1
    assert 0.19 < shifts.abs().max() <= 0.2001 and torch.equal(shifts[:, 0], shifts[:, 1])
    assert augmented(batch, jitter=0.01).points.std().item() == pytest.approx(0.01, rel=0.1)
    tilted = augmented(batch, tilt=0.06).points
    assert 0.1 < (tilted - 1).abs().max() < 0.5
    torch.testing.assert_close(tilted.norm(dim=2), batch.points.norm(dim=2))


def test_shuffling_keeps_points_with_their_labels_and_features(device):
    labels = torch.arange(60, device=device).view(2, 30)
    batch = Batch(labels[..., None].expand(-1, -1, 3).float(), labels, -labels[..., None].float())
    points, shuffled, features = augmented(batch, shuffle=True)
    assert not torch.equal(shuffled, labels) and torch.equal(shuffled.sort().values, labels)
    assert torch.equal(points[..., 2], shuffled.float()) and torch.equal(
        features[..., 0], -points[..., 0]
    )


@pytest.mark.parametrize(("count", "ranks"), [(1, 1), (5, 2), (23, 1), (23, 3), (48, 4)])
def test_batches_deal_each_sample_once(device, monkeypatch, count, ranks):
    monkeypatch.setattr(loaders, "_POINTS_AT_ONCE", 20)
    feeds = [Feed(device, 4, 3, ExitStack(), 0, rank, ranks) for rank in range(ranks)]
    for samples, read in ((numbered(count), numbers), (range(count), lambda item: [item])):
        shares = [list(EvaluationBatches(samples, feed)) for feed in feeds]
        assert {len(share) for share in shares} == {len(EvaluationBatches(samples, feeds[0]))}
        items = [step for share in shares for step in share if step is not None]
        assert sorted(n for item in items for n in read(item)) == list(range(count))

    def epoch(number):
        ranks = (
            TrainingBatches(numbered(count), f, Augmentation(), 0, lambda: number) for f in feeds
        )
        return [n for batches in ranks for batch in batches for n in numbers(batch)]

    assert epoch(0) == epoch(0) and count - len(set(epoch(0))) < 4 * ranks
    assert count == 1 or (epoch(0) != epoch(1) and len(set(epoch(0))) == len(epoch(0)))


class Drawn(StreamedSet):
    def __len__(self):
        return 6

    def sample(self, index, rng):
        return rng.random((5, 3)), rng.integers(3, size=5), rng.random((5, 1))


@pytest.mark.parametrize("packed", [False, True])
def test_workers_deliver_the_batches_that_the_trainer_would_make(device, packed):
    with ExitStack() as workers:
        feeds = (Feed(device, 3, 3, workers, count, packed=packed) for count in (0, 1))
        own, delivered = (list(EvaluationBatches(Drawn(), feed)) for feed in feeds)
    torch.testing.assert_close(delivered, own, rtol=0, atol=0)


def test_a_batch_can_travel_as_one_block():
    batch = Batch(torch.rand(3, 5, 3), torch.zeros(3, 0, dtype=torch.long), torch.rand(3, 5, 1))
    (sent,) = DataLoader([batch], None, num_workers=1, collate_fn=loaders._in_one_block)
    torch.testing.assert_close(sent, batch, rtol=0, atol=0)
    assert len({part.untyped_storage().data_ptr() for part in sent}) == 1


def test_validation_is_held_out_in_proportion():
    kept, held = hold_out(numbered(60), 0.2, seed=0)
    assert held.clouds.labels.bincount().tolist() == [4, 4, 4]
    assert sorted(numbers(kept.clouds) + numbers(held.clouds)) == list(range(60))
    assert numbers(held.clouds) != numbers(hold_out(numbered(60), 0.2, seed=1)[1].clouds)


@pytest.mark.parametrize(
    ("arrays", "named"),
    [
        ((np.zeros((2, 3, 5)), [0, 1]), r"\(clouds, points, 3\)"),
        ((np.zeros((2, 5, 3)), [0]), "labels must have shape"),
        ((np.zeros((2, 5, 3)), np.zeros((2, 4), int)), "labels must have shape"),
        ((np.zeros((2, 5, 3)), [0, 1], np.zeros((2, 4, 1))), "features must have shape"),
    ],
)
def test_cloud_set_checks_its_arrays(arrays, named):
    with pytest.raises(UserError, match=named):
        CloudSet(*arrays)


@pytest.fixture
def modelnet(tmp_path):
    folder = tmp_path / "modelnet40_ply_hdf5_2048"
    folder.mkdir()
    (folder / "shape_names.txt").write_text("airplane\r\nbed\r\n\r\n", encoding="utf-8-sig")
    for split, parts in (("train", 2), ("test", 1)):
        names = [f"ply_data_{split}{i}.h5" for i in range(parts)]
        (folder / f"{split}_files.txt").write_text("".join(f"data/stale/{n}\n" for n in names))
        for name in names:
            with h5py.File(folder / name, "w") as file:
                file["data"] = np.random.default_rng(0).random((6, 40, 3), dtype="f4")
                file["label"] = np.arange(6, dtype="u1")[:, None] % 2
    return folder


def test_modelnet40_in_its_usual_layout(modelnet, tmp_path):
    splits = load_modelnet40(str(modelnet.parent), num_points=32)
    assert splits.class_names == ["airplane", "bed"]
    with h5py.File(modelnet / "ply_data_train1.h5") as file:
        assert np.array_equal(splits.train.clouds.points[6:], file["data"][:, :32])
    (modelnet / "test_files.txt").unlink()
    data = "data=modelnet40", f"data.root={modelnet}", "data.num_points=32"
    assert train(tmp_path / "run", *data)["test"]["samples"] == 6


@pytest.mark.slow
def test_missing_or_damaged_modelnet40_is_explained(modelnet, tmp_path):
    def message(*overrides):
        return refusal("train", "data=modelnet40", f"output_dir={tmp_path / 'run'}", *overrides)

    for missing in (message(), message("data.root=nowhere")):
        assert "ply_data_train*.h5" in missing and "https://" in missing
    here = f"data.root={modelnet}", "data.num_points=8"
    assert "holds 40 points" in message(here[0])
    (modelnet / "ply_data_test0.h5").write_bytes(b"<html>")
    assert "ply_data_test0.h5 is not an HDF5 file" in message(*here)
    (modelnet / "ply_data_train1.h5").unlink()
    assert "ply_data_train1.h5" in message(*here)
    (modelnet / "train_files.txt").unlink()
    (modelnet / "shape_names.txt").write_text("airplane\n")
    assert "ply_data_train0.h5 has the label 1" in message(*here)


@pytest.mark.parametrize(
    ("name", "text", "named"),
    [
        ("shape_names.txt", "".join(f"{n}\n" for n in ["Things", *range(40)]), "41 names"),
        ("shape_names.txt", "", "shape_names.txt is empty"),
        ("test_files.txt", "ply_data_test0.h5\nother/ply_data_test0.h5\n", "twice"),
        ("test_files.txt", "ply_data_train0.h5\n", "train_files.txt and test_files.txt"),
    ],
)
def test_modelnet40_lists_that_would_falsify_the_scores(modelnet, name, text, named):
    (modelnet / name).write_text(text)
    with pytest.raises(UserError, match=named):
        load_modelnet40(str(modelnet), num_points=8)


@pytest.mark.parametrize("heading", ["Classes\n", "Our list:\n", "ModelNet40, 2024\n=====\n\n"])
def test_modelnet40_lists_may_have_a_heading(modelnet, heading):
    for path in modelnet.glob("*.txt"):
        path.write_text(heading + path.read_text("utf-8-sig"))
    splits = load_modelnet40(str(modelnet), num_points=8)
    assert (list(splits.class_names), len(splits.test)) == (["airplane", "bed"], 6)


def test_evaluation_needs_only_the_test_files_of_modelnet40(modelnet):
    for path in modelnet.glob("*train*"):
        path.unlink()
    (modelnet / "test_files.txt").write_text('"C:\\my data\\ply_data_test0.h5"\r\n')
    assert len(load_modelnet40(str(modelnet), num_points=8, test_only=True).test) == 6
