import csv
import os
import shutil

import laspy
import numpy as np
import pytest
import torch
from matplotlib.image import imread
from support.cli import refusal, run_cli
from support.scenes import GROUND, HOUSE, NOISE, TREE, small_tiles, village

from layerzoo import Predictor, io, save_model
from layerzoo.errors import UserError
from layerzoo.inference import labelling
from layerzoo.models import Stack
from layerzoo.nn import EdgeConv


def predict(*arguments):
    outcome = run_cli("predict", *arguments, "--device", "cpu")
    assert outcome.status == 0, outcome.err
    return outcome


def edited(run, path, **changes):
    """A copy of a run's checkpoint with other preprocessing."""
    contents = torch.load(run / "checkpoints" / "last.ckpt", weights_only=True)
    contents["layerzoo"]["preprocessing"].update(changes)
    torch.save(contents, path)
    return path


@pytest.fixture
def cloud():
    return village(20, side=16)


@pytest.fixture
def scan(tmp_path, cloud):
    """A LAZ of an old point format, with its own scale and a coordinate system."""
    header = laspy.LasHeader(point_format=1, version="1.2")
    header.scales, header.offsets = [0.01, 0.005, 0.002], cloud.points[0].round()
    header.vlrs.append(laspy.vlrs.known.WktCoordinateSystemVlr('PROJCS["Lambert-93"]'))
    las = laspy.LasData(header)
    las.x, las.y, las.z = cloud.points.T
    las.intensity, las.gps_time = cloud.fields["intensity"], 3e8 + np.arange(len(cloud)) / 7
    las.classification = np.where(cloud.fields["classification"] == NOISE, NOISE, 1)
    las.withheld = np.arange(len(cloud)) % 2
    (tmp_path / "in").mkdir()
    las.write(tmp_path / "in" / "scan.laz")
    return tmp_path / "in" / "scan.laz"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def test_a_las_file_changes_in_nothing_but_its_labels(segmenter, scan, cloud, out):
    predict(segmenter, scan, "--out", out)
    before, after = laspy.read(scan), laspy.read(out / "scan.laz")
    assert after.header.version == before.header.version
    assert after.header.point_format == before.header.point_format
    assert list(after.header.scales) == [0.01, 0.005, 0.002]
    assert after.header.vlrs[0].string == 'PROJCS["Lambert-93"]'
    for name in set(before.point_format.dimension_names) - {"classification"}:
        assert np.array_equal(after[name], before[name]), name
    assert set(after.classification) <= {GROUND, TREE, HOUSE}
    assert (np.array(after.classification) == cloud.fields["classification"]).mean() > 0.85
    assert len(np.unique(imread(out / "scan.laz.png").reshape(-1, 4)[::7], axis=0)) > 10


def test_field_confidence_and_kept_classes(segmenter, scan, out):
    options = "--field", "guess", "--confidence", "--keep-classes", "7,18"
    predict(segmenter, scan, "--out", out, *options)
    before, after = io.read(scan).fields, io.read(out / "scan.laz").fields
    plain, noise = Predictor(segmenter, device="cpu")(scan), before["classification"] == NOISE
    assert np.array_equal(after["classification"], before["classification"])
    assert np.array_equal(after["guess"], np.where(noise, NOISE, plain.codes))
    assert np.array_equal(after["confidence"], np.where(noise, 0, plain.confidence))
    assert plain.confidence.min() >= 1 / 3 and plain.confidence.max() <= 1


def test_labels_follow_the_order_of_the_file(segmenter, cloud, device):
    predictor = Predictor(segmenter, device=device)
    order = np.random.default_rng(0).permutation(len(cloud))
    shuffled = io.PointCloud(cloud.points[order], {k: v[order] for k, v in cloud.fields.items()})
    assert (predictor(shuffled).codes == cloud.fields["classification"][order]).mean() > 0.85


def test_a_feature_in_another_unit_gets_a_note(segmenter, cloud, capsys):
    predictor = Predictor(segmenter, device="cpu")
    predictor(cloud)
    assert not capsys.readouterr().err
    predictor(cloud.with_field("intensity", cloud.fields["intensity"] * 16))
    assert "intensity is far outside" in capsys.readouterr().err


def test_a_scan_in_another_unit_gets_a_note(segmenter, cloud, capsys):
    fields = {name: values[:30] for name, values in cloud.fields.items()}
    Predictor(segmenter, device="cpu")(io.PointCloud(cloud.points[:30] * 1000, fields))
    assert "holds about 1 of this scan's points" in capsys.readouterr().err


def test_no_field_is_replaced_without_a_word(segmenter, cloud, tmp_path, out):
    words = cloud.with_field("classification", ["oak"] * len(cloud))
    io.write(tmp_path / "a.csv", words.with_field("confidence", np.ones(len(cloud))))
    arguments = segmenter, tmp_path / "a.csv", "--out", out, "--confidence"
    assert "holds words" in refusal("predict", *arguments)
    assert "--confidence replaces" in predict(*arguments, "--field", "guess").err
    assert set(io.read(out / "a.csv").fields["classification"]) == {"oak"}


def test_unlabelled_files_unwritable_formats_and_points_without_a_position(
    segmenter, cloud, tmp_path, out
):
    folder = tmp_path / "in"
    cloud.points[3] = np.nan
    io.write(folder / "deep" / "old.CSV", cloud.with_field("classification", [9] * len(cloud)))
    columns = np.column_stack([cloud.points, cloud.fields["intensity"], cloud.fields["user_data"]])
    header = (
        "VERSION .7\nFIELDS x y z intensity user_data\nSIZE 8 8 8 4 4\nTYPE F F F F F\n"
        f"COUNT 1 1 1 1 1\nWIDTH {len(cloud)}\nHEIGHT 1\nPOINTS {len(cloud)}\nDATA ascii"
    )
    np.savetxt(folder / "new.pcd", columns, "%.2f", header=header, comments="")
    outcome = predict(segmenter, folder, "--out", out, "--keep-classes", "18")
    assert "new has no labels yet" in outcome.err and "old has no" not in outcome.err
    old, new = io.read(out / "deep" / "old.CSV"), io.read(out / "new.ply")
    np.testing.assert_allclose(new.points, cloud.points, rtol=0, atol=1e-6)
    assert (old.fields["classification"][3], new.fields["classification"][3]) == (9, 0)
    assert set(np.delete(new.fields["classification"], 3)) <= {GROUND, TREE, HOUSE}


def test_a_code_that_the_format_cannot_hold_is_refused_before_inference(
    segmenter, scan, tmp_path, out, monkeypatch
):
    classes = {"ground": [64], "tree": [5], "house": [6]}
    checkpoint = edited(segmenter, tmp_path / "codes.ckpt", classes=classes)
    with monkeypatch.context() as patch:
        patch.setattr(labelling, "Scan", None)
        message = refusal("predict", checkpoint, scan, "--out", out)
    assert "64" in message and "--field" in message and not list(out.iterdir())
    predict(checkpoint, scan, "--out", out, "--field", "label")
    assert 64 in io.read(out / "scan.laz").fields["label"]


ROUTES = (
    *("same folder", "linked folder", "through a new folder", "link through a new folder"),
    *("symbolic link", "hard link", "link to the picture"),
)


@pytest.mark.parametrize("route", ROUTES)
def test_an_input_is_never_overwritten(segmenter, scan, out, route):
    original = scan.read_bytes()
    if route == "same folder":
        out = scan.parent / ".." / "in"
    elif route == "linked folder":
        out.symlink_to(scan.parent)
    elif route == "through a new folder":
        out = out / "deeper" / ".." / ".." / "in"
    elif route == "link through a new folder":
        out.with_name("link").symlink_to(scan.parent)
        out = out / ".." / "link"
    else:
        out.mkdir()
        stored = scan.rename(out / ("scan.laz.png" if "picture" in route else scan.name))
        (os.link if route == "hard link" else os.symlink)(stored, scan)
    assert "another --out" in refusal("predict", segmenter, scan, "--out", out)
    assert scan.read_bytes() == original


def test_bad_files_set_the_status_and_stop_no_other(segmenter, scan, cloud, tmp_path, out):
    cut, bare, twin = scan.with_name("cut.laz"), scan.with_name("bare.ply"), tmp_path / "scan.laz"
    cut.write_bytes(scan.read_bytes()[:-999])
    io.write(bare, io.PointCloud(cloud.points))
    shutil.copy(scan, twin)
    outcome = run_cli("predict", segmenter, cut, bare, "missing.las", scan, twin, "--out", out)
    assert outcome.status == 2
    for words in ("cut.laz", "no field 'intensity'", "missing.las", "would replace", "4 of 5"):
        assert words in outcome.err
    assert sorted(os.listdir(out)) == ["scan.laz", "scan.laz.png"]


def test_skip_existing_resumes_a_batch(segmenter, scan):
    out = scan.parent / "labelled"
    shutil.copy(scan, scan.with_name("next.laz"))
    out.mkdir()
    (out / "scan.laz").write_bytes(b"done")
    predict(segmenter, scan.parent, "--out", out, "--skip-existing")
    assert (out / "scan.laz").read_bytes() == b"done"
    assert sorted(os.listdir(out)) == ["next.laz", "next.laz.png", "scan.laz"]


@pytest.mark.parametrize(
    "options, message",
    [
        (["--field", "Z"], "can't go into"),
        (["--field", "confidence", "--confidence"], "can't go into"),
        (["--keep-classes", "noise"], "whole numbers"),
        (["--device", "abacus"], "Can't use the device"),
        (["--device", "hpu"], "Can't use the device"),
        (["--device", "meta"], "Can't use the device"),
        (["--devices", "0"], "a number from 1"),
        (["--devices", "100000000"], "a number from 1"),
        (["--devices", "98,99"], "Can't use the device cuda:98"),
        (["--devices", "0,1", "--device", "cpu"], "contradicts"),
        (["--scratch", "nowhere"], "not a folder"),
    ],
)
def test_wrong_options(segmenter, scan, out, options, message):
    assert message in refusal("predict", segmenter, scan, "--out", out, *options)


def test_predictor_refuses_what_it_cannot_prepare(segmenter, tmp_path):
    with pytest.raises(TypeError, match="an array or a tensor, got int"):
        Predictor(segmenter)(5)
    contents = torch.load(segmenter / "checkpoints" / "last.ckpt", weights_only=True)
    contents["layerzoo"]["preprocessing"] = {"num_points": 8, "up_axis": "z"}
    torch.save(contents, tmp_path / "own.ckpt")
    with pytest.raises(UserError, match="load_model"):
        Predictor(tmp_path / "own.ckpt")


def test_predictor_takes_arrays_and_tensors(segmenter, cloud, device):
    predictor = Predictor(segmenter, device=device)
    expected = predictor(cloud)
    assert predictor.feature_names == ["intensity", "user_data"]
    table = np.column_stack([cloud.fields[name] for name in predictor.feature_names])
    wide = np.hstack([cloud.points, table])
    tensor = torch.from_numpy(wide).to(device).requires_grad_()
    for arguments in (
        (wide,),
        (cloud.points, table),
        (cloud.points, cloud.fields),
        (tensor,),
        (tensor[:, :3], {"USER_DATA": tensor[:, 4].bfloat16(), "intensity": tensor[:, 3]}),
    ):
        np.testing.assert_allclose(predictor(*arguments).confidence, expected.confidence, atol=1e-5)
    assert np.array_equal(wide, np.hstack([cloud.points, table]))
    assert predictor(wide[:0]).labels.shape == (0,)
    for arguments, message in (
        ((cloud.points,), "intensity, user_data, got None"),
        ((cloud.points, table[1:]), r"features must have shape \(512, 2\)"),
        ((wide[None],), r"points must have shape \(N, 3\), or \(N, 5\)"),
        ((cloud.points, {"intensity": table[:, 0]}), "no field 'user_data'"),
    ):
        with pytest.raises(ValueError, match=message):
            predictor(*arguments)


@pytest.mark.parametrize("task", ["segmentation", "classification"])
def test_without_preprocessing_the_model_gets_the_points_as_they_are(task, tmp_path, out):
    model = Stack(3, layer=EdgeConv, task=task, widths=[8], k=4).eval()
    save_model(model, tmp_path / "bare.ckpt")
    points = torch.randn(40, 3)
    io.write(tmp_path / "a.ply", io.PointCloud(points.numpy()))
    assert "as they are" in predict(tmp_path / "bare.ckpt", tmp_path / "a.ply", "--out", out).err
    expected = model(points[None])[0].softmax(dim=-1).detach().max(dim=-1)
    result = Predictor(tmp_path / "bare.ckpt", device="cpu")(points)
    np.testing.assert_allclose(result.confidence, expected.values, atol=1e-6)
    if task == "segmentation":
        assert np.array_equal(io.read(out / "a.ply").fields["label"], expected.indices)


@pytest.mark.parametrize("field", ["classification", "guess"])
def test_many_chunks_and_tiles_come_out_in_the_files_order(
    segmenter, field, tmp_path, out, monkeypatch, device
):
    cloud = village(21, side=36)
    cloud.points[600:900] = np.nan  # a whole chunk
    io.write(tmp_path / "a.ply", cloud)
    small_tiles(monkeypatch, chunk=300, tile=10**6)
    whole = Predictor(segmenter, device=device)(cloud)
    small_tiles(monkeypatch, chunk=300, tile=600)
    options = "--confidence", "--keep-classes", NOISE, "--field", field, "--device", device
    assert run_cli("predict", segmenter, tmp_path / "a.ply", "--out", out, *options).status == 0
    after, before = io.read(out / "a.ply").fields, cloud.fields["classification"]
    stays = (before == NOISE) | (whole.labels < 0) & (field == "classification")
    assert np.array_equal(after[field], np.where(stays, before, whole.codes))
    np.testing.assert_allclose(after["confidence"], np.where(stays, 0, whole.confidence), atol=1e-5)
    assert sorted(os.listdir(out)) == ["a.ply", "a.ply.png"]


def test_a_narrow_confidence_field_is_widened_and_an_empty_file_copied(segmenter, cloud, out):
    folder = out.with_name("in")
    io.write(folder / "a.las", cloud.with_field("confidence", np.full(len(cloud), 7, np.uint8)))
    laspy.LasData(laspy.LasHeader()).write(folder / "empty.las")
    assert "becomes float32" in predict(segmenter, folder, "--out", out, "--confidence").err
    confidence = io.read(out / "a.las").fields["confidence"]
    assert confidence.min() >= 1 / 3 and confidence.max() <= 1
    assert len(io.read(out / "empty.las")) == 0


def test_a_classifier_prints_and_saves_a_table(classifier, objects, out):
    rod, plate = objects / "=rod()" / "test" / "0.npz", objects / "plate" / "test" / "0.npz"
    assert "=rod() (" in predict(classifier, rod, "--out", out).out
    resumed = predict(classifier, rod, plate, "--out", out, "--skip-existing")
    assert "already done" in resumed.out
    with open(out / "predictions.csv", newline="") as table:
        rows = list(csv.DictReader(table))
    assert [(row["file"], row["class"]) for row in rows] == [
        (str(rod), "'=rod()"),
        (str(plate), "plate"),
    ]
    result = Predictor(classifier, device="cpu")(plate)
    assert float(rows[1]["confidence"]) == pytest.approx(result.confidence, abs=1e-4)
    assert sum(result.probabilities.values()) == pytest.approx(1)


def test_a_classifier_spares_an_input_named_like_its_table(classifier, cloud, out):
    io.write(out / "predictions.csv", cloud)
    assert "overwrite" in refusal("predict", classifier, out / "predictions.csv", "--out", out)
    roundabout = out / "new" / ".."
    assert "overwrite" in refusal("predict", classifier, out, "--out", roundabout)
    assert "classifier" in refusal("predict", classifier, "a.ply", "--out", out, "--field", "f")
