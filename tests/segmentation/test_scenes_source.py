import shutil

import numpy as np
import pytest
import torch
from support.scenes import GROUND, HOUSE, NOISE, TREE, small_tiles, village, write_villages

from layerzoo import io
from layerzoo.data import IGNORE
from layerzoo.data.scenes import load_scenes
from layerzoo.errors import UserError

CLASSES = {"ground": [GROUND], "tree": [TREE, 4], "house": HOUSE}


@pytest.fixture
def root(tmp_path):
    return write_villages(tmp_path / "data", ".ply", train=3, test=1)


@pytest.fixture
def load(root, tmp_path):
    def load(**settings):
        usual = {"classes": CLASSES, "crop_size": 12.0, "num_points": 256}
        return load_scenes(str(root), cache_dir=str(tmp_path / "cache"), **{**usual, **settings})

    return load


@pytest.fixture
def reads(monkeypatch):
    names, read = [], io.read_chunks
    monkeypatch.setattr(
        io, "read_chunks", lambda path, **more: names.append(path.name) or read(path, **more)
    )
    return names


def crops(splits, count=20):
    return [splits.train.sample(i, np.random.default_rng(i)) for i in range(count)]


def test_crops_pair_each_point_with_its_label_and_features(load, root):
    for path in root.glob("*/*"):
        cloud = io.read(path)
        io.write(path, cloud.with_field("copy", cloud.fields["classification"]))
    splits = load(features=["COPY"], point_dropout=0.5)
    mean, gain = (splits.preprocessing[key][0] for key in ("feature_mean", "feature_gain"))
    for points, labels, features in crops(splits):
        assert points.shape == (256, 3) and features.shape == (256, 7)
        codes = np.round(features[:, 0] / gain + mean)
        real = np.arange(256) < len(np.unique(points, axis=0))
        expected = np.select([codes == GROUND, codes == TREE, codes == HOUSE], [0, 1, 2], IGNORE)
        assert np.array_equal(labels, np.where(real, expected, IGNORE))


def test_a_crop_follows_from_its_generator(load):
    first = crops(load(feature_noise=0.3, features=["intensity"]), 2)
    again = crops(load(feature_noise=0.3, features=["intensity"]), 2)
    assert all(map(np.array_equal, first[0], again[0]))
    assert not np.array_equal(first[0][0], first[1][0])


def test_every_crop_holds_a_label_where_labels_are_sparse(load):
    splits = load(classes={"noise": NOISE, "absent": 99}, num_points=8)
    assert splits.class_counts == [15, 0]
    assert all((labels == 0).any() for _, labels, _ in crops(splits))


def test_unset_settings_are_found_and_stored(load, capsys):
    splits = load(classes=None, crop_size=None, num_points=200, heights=False)
    assert splits.class_names == ["2", "5", "6", "7"]
    assert splits.preprocessing["label_field"] == "classification"
    assert splits.preprocessing["crop_size"] == pytest.approx(10, rel=0.15)
    assert "using data.crop_size" in capsys.readouterr().err
    assert crops(splits, 1)[0][2] is None


def test_notes_on_what_goes_unused(load, root, capsys):
    (root / "train" / "photo.jpg").write_bytes(b"")
    load(classes={**CLASSES, "water": [9]}, features=["user_data"])
    notes = capsys.readouterr().err
    for words in ("photo.jpg", "in no class: 7", "class water", "user_data is the same"):
        assert words in notes


def test_validation_takes_whole_files_and_stays_out_of_the_statistics(load, root):
    everything, split = load(), load(val_fraction=0.3)
    assert everything.val is None and len(split.val) == 1
    held = np.asarray(split.val[0].labels.record_codes)
    assert everything.class_counts[0] - split.class_counts[0] == (held == GROUND).sum()
    assert everything.preprocessing["feature_mean"] != split.preprocessing["feature_mean"]

    write_villages(root, ".ply", val=2)
    given = load(val_fraction=0.3)
    assert len(given.val) == 2 and given.class_counts == everything.class_counts


def test_only_changed_or_damaged_scenes_are_prepared_again(load, root, reads, tmp_path):
    def files_read(**settings):
        reads.clear()
        load(label_field="classification", **settings)
        return list(reads)

    assert len(files_read()) == 4
    assert files_read(classes={"a": 2, "b": 5}, num_points=9) == []
    io.write(root / "train" / "1.ply", village(9))
    assert files_read() == ["1.ply"]
    stored = list((tmp_path / "cache").rglob("points.npy"))
    assert len(stored) == 4
    stored[0].write_bytes(stored[0].read_bytes()[:500])
    assert len(files_read()) == 1
    assert len(files_read(voxel_size=0.5)) == 4


def test_scenes_are_mapped_and_not_loaded(load):
    assert all(isinstance(array.base, np.memmap) for array in load().test[0].labels)


def test_evaluation_keeps_the_scaling_and_needs_no_training_files(load, root):
    trained = load(features=["intensity"]).preprocessing
    shutil.rmtree(root / "train")
    stored = {"preprocessing": trained, "test_only": True, "classes": None, "crop_size": None}
    assert load(features=["intensity"], **stored).preprocessing == trained
    with pytest.raises(UserError, match=r"trained with data\.features"):
        load(**stored)
    with pytest.raises(UserError, match=r"trained with data\.height_steps=\[\]"):
        load(features=["intensity"], height_steps=[0, 1], **stored)


@pytest.mark.parametrize(
    "settings, message",
    [
        ({"classes": {"a": [2], "b": [5, 2]}}, "code 2 is in a and in b"),
        ({"height_steps": [1]}, "height_steps must be two or more rising numbers"),
        ({"height_steps": [0, 1, 1]}, "height_steps must be two or more rising numbers"),
        ({"height_steps": [0, float("inf")]}, "height_steps must be two or more rising numbers"),
        ({"height_steps": [0, 1], "heights": False}, "needs data.heights=true"),
        ({"classes": {"a": [2]}}, "two classes or more"),
        ({"classes": {"a": ["2"], "b": [5]}}, "a needs whole numbers"),
        ({"classes": {"a": [40], "b": [41]}}, "has the codes 2, 5, 6, 7"),
        ({"classes": None, "label_field": "user_data"}, "1 different codes"),
        ({"label_field": "kind"}, "0.ply: it has no field 'kind'; it has: classification"),
        ({"features": ["red"]}, "no field 'red'"),
        ({"features": ["Classification"]}, "must not see"),
        ({"voxel_size": 0}, "voxel_size must be greater than 0"),
        ({"voxel_size": 12}, "far smaller"),
        ({"val_fraction": 0.9}, "leaves none"),
        ({"point_dropout": 1}, "point_dropout"),
    ],
)
def test_wrong_settings(load, settings, message):
    with pytest.raises(UserError, match=message):
        load(**settings)


def test_all_bad_files_are_listed_at_once(load, root):
    cloud = village(0)
    io.write(
        root / "train" / "half.ply", cloud.with_field("classification", np.full(len(cloud), 0.5))
    )
    (root / "test" / "cut.ply").write_bytes((root / "test" / "0.ply").read_bytes()[:900])
    with pytest.raises(UserError, match=r"(?s)2 of 6 .*half.ply: labels must be whole.*cut.ply"):
        load()


def test_a_missing_folder_is_named(load, root):
    shutil.rmtree(root / "test")
    with pytest.raises(UserError, match=r"no point-cloud files in .*test"):
        load()


def test_a_file_in_many_tiles_gives_the_statistics_and_scores_of_one(load, root, monkeypatch):
    def facts(tile):
        small_tiles(monkeypatch, chunk=500, tile=tile)
        splits = load(features=["intensity"], voxel_size=1.0, crop_size=6.0, num_points=32)
        parts = [
            part
            for scene in splits.test
            for part in scene.predictions(lambda _, seen: seen[..., -3:], torch.device("cpu"))
        ]
        logits, labels = (torch.cat([part[i][0] for part in parts]) for i in (1, 2))
        assert all((labels != IGNORE).any() for _, labels, _ in crops(splits, 5))
        loss = torch.nn.functional.cross_entropy(logits, labels).item()
        numbers = [*splits.class_counts, *splits.preprocessing["feature_mean"], loss]
        return len(splits.test), labels.bincount().tolist(), numbers

    whole, tiled = facts(10**6), facts(500)
    codes = io.read(root / "test" / "0.ply").fields["classification"]
    assert (whole[0], tiled[0]) == (1, 4)
    assert whole[1] == tiled[1] == [(codes == code).sum() for code in (GROUND, TREE, HOUSE)]
    assert tiled[2] == pytest.approx(whole[2], rel=1e-5)


def test_a_run_goes_on_with_the_version_that_it_started_with(load):
    stored = load().preprocessing
    assert stored.pop("version") == 2
    assert load(preprocessing=stored).preprocessing["version"] == 1


def test_empty_files_and_beams_without_an_echo_are_left_out(load, root, capsys):
    expected = load(crop_size=None, num_points=200)
    cloud = io.read(root / "train" / "0.ply")
    doubled = {name: np.tile(values, 2) for name, values in cloud.fields.items()}
    points = np.vstack([cloud.points, np.zeros_like(cloud.points)])
    io.write(root / "train" / "0.ply", io.PointCloud(points, doubled))
    for split in ("train", "test"):
        io.write(root / split / "-.las", io.PointCloud(np.empty((0, 3))))
    splits = load(crop_size=None, num_points=200)
    assert splits.preprocessing == expected.preprocessing and len(splits.test) == 1
    notes = capsys.readouterr().err
    assert "-.las and 1 more: left out" in notes and "0.ply: its many points at (0, 0, 0)" in notes
    (root / "test" / "0.ply").unlink()
    with pytest.raises(UserError, match="None of the test files has any points"):
        load()


@pytest.mark.parametrize("mark", [np.nan, -1, "void"])
def test_points_without_a_label_are_in_no_class(load, root, mark):
    cloud = village(0)
    codes = [mark if code == NOISE else code for code in cloud.fields["classification"].tolist()]
    for path in list(root.glob("*/*")):
        path.unlink()
    for split in ("train", "test"):
        io.write(root / split / "0.npz", io.PointCloud(cloud.points, {"label": codes}))
    splits = load(classes=None)
    assert splits.class_names == ["2", "5", "6"] and sum(splits.class_counts) == len(cloud) - 5


def test_the_components_of_a_vector_are_not_standardised(load):
    stored = load(features=["intensity"], vector_fields=[["Intensity", "b", "c"]]).preprocessing
    assert (stored["feature_mean"][0], stored["feature_gain"][0]) == (0, 1)
