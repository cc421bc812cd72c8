import csv
import json
import shutil

import numpy as np
import pytest
import torch
from matplotlib.image import imread
from support.cli import run_cli, train
from support.scenes import GROUND, HOUSE, NOISE, SMALL_SCENES, TREE

from layerzoo import Predictor, io, models
from layerzoo.models.base import Level
from layerzoo.models.segmentation import PropagationDecoder

MODELS = {
    "stack": (models.Stack, {"widths": [8, 8], "k": 4}),
    "dgcnn": (models.DGCNN, {"widths": [8, 8], "k": 4}),
    "pointnet2": (models.PointNet2, {"widths": [[8], [16]], "k": [4, 4]}),
    "pointnext": (models.PointNeXt, {"width": 8, "strides": [1, 4, 4], "k": 4}),
}


def result_of(run):
    return json.loads((run / "result.json").read_text())


@pytest.mark.parametrize("name", MODELS)
def test_every_model_gives_logits_for_each_point(name, device):
    kind, options = MODELS[name]
    model = kind(5, in_features=2, task="segmentation", **options).to(device)
    points, features = torch.rand(2, 67, 3, device=device), torch.rand(2, 67, 2, device=device)
    logits = model(points, features)
    assert logits.shape == (2, 67, 5)
    (logits * torch.randn_like(logits)).sum().backward()
    assert all(p.grad is not None and p.grad.any() for p in model.parameters())

    model.eval()
    torch.testing.assert_close(model(points[1:], features[1:]), model(points, features)[1:])


def test_levels_with_the_same_points_are_joined_as_interpolation_would(device):
    decoder = PropagationDecoder([4, 6], 3).to(device).eval()
    points, fine, coarse = torch.rand(2, 20, 13, device=device).split([3, 4, 6], dim=2)
    interpolated = decoder.classifier(decoder.stages[0](points, fine, points, coarse))
    torch.testing.assert_close(decoder([Level(points, fine), Level(points, coarse)]), interpolated)


def test_it_learns_and_the_best_epoch_has_the_highest_mean_iou(segmenter):
    result = result_of(segmenter)
    assert result["test"]["mean_iou"] > 0.8
    with open(segmenter / "metrics.csv") as table:
        rows = list(csv.DictReader(table))
    [column] = [name for name in rows[0] if "mean_iou" in name]
    best = max(float(row[column]) for row in rows)
    assert result["checkpoint"].endswith("best.ckpt")
    assert result["val"]["mean_iou"] == pytest.approx(best, abs=1e-4)
    assert imread(segmenter / "confusion.png").std() > 0


def test_scores_are_those_of_every_labelled_point_as_predicted(segmenter, villages):
    predictor = Predictor(segmenter, device="cpu")
    paths = sorted((villages / "test").iterdir())
    truth = np.concatenate([io.read(path).fields["classification"] for path in paths])
    codes = np.concatenate([predictor(path).codes for path in paths])
    truth, codes = truth[truth != NOISE], codes[truth != NOISE]
    iou = {
        name: ((truth == code) & (codes == code)).sum() / ((truth == code) | (codes == code)).sum()
        for name, code in (("ground", GROUND), ("tree", TREE), ("house", HOUSE))
    }
    scores = result_of(segmenter)["test"]
    assert scores["samples"] == len(truth)
    assert scores["accuracy"] == pytest.approx((truth == codes).mean())
    assert scores["iou"] == pytest.approx(iou)
    assert scores["mean_iou"] == pytest.approx(np.mean(list(iou.values())))


def test_evaluate_needs_only_the_checkpoint_and_a_test_folder(segmenter, villages, tmp_path):
    shutil.copytree(villages / "test", tmp_path / "test")
    options = f"data.root={tmp_path}", "trainer.accelerator=cpu", "--json"
    outcome = run_cli("evaluate", segmenter / "checkpoints" / "best.ckpt", *options)
    assert outcome.status == 0, outcome.err
    scores, expected = json.loads(outcome.out)["test"], result_of(segmenter)["test"]
    assert scores["iou"] == expected["iou"] and scores["loss"] == pytest.approx(expected["loss"])


@pytest.mark.slow
def test_the_default_model_trains_on_bare_coordinates_in_workers(villages, tmp_path):
    places = f"data.root={villages}", f"data.cache_dir={tmp_path / 'cache'}"
    bare = "data.features=[]", "data.heights=false", "data.num_workers=1", "model.widths=[8]"
    result = train(tmp_path / "run", *SMALL_SCENES, *places, *bare, "loss=quadratic")
    assert result["test"]["samples"] == 2 * (1800 - 5)
    assert np.isfinite(result["test"]["loss"])


@pytest.mark.slow
def test_the_lidar_experiment_runs_as_it_is(villages, tmp_path):
    for split in ("train", "test"):
        cloud = io.read(villages / split / "0.laz")
        io.write(tmp_path / "data" / split / "0.laz", cloud)
    places = f"data.root={tmp_path / 'data'}", f"data.cache_dir={tmp_path / 'cache'}"
    small = "data.num_points=256", "data.samples_per_epoch=8", "data.num_workers=0", "model.width=8"
    result = train(tmp_path / "run", "experiment=lidar_segmentation", *places, *small)
    assert {"ground", "high_vegetation", "building"} <= result["test"]["iou"].keys()
