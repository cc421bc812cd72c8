"""A scan that differs from the training files gets the right inputs, or a note."""

import numpy as np
import pytest
import torch
from support.scenes import village

from layerzoo import io
from layerzoo.data.scenes import load_scenes
from layerzoo.data.scenes.preprocessing import Preprocessing
from layerzoo.data.scenes.shelf import Shelf
from layerzoo.inference.labelling import Segmenter

COLORS = ["red", "green", "blue"]
CPU = torch.device("cpu")


def colored(seed, white=65535, side=40):
    cloud = village(seed, side)
    shades = np.random.default_rng(seed).integers(20, 256, (3, len(cloud))) * (white / 255)
    return io.PointCloud(cloud.points, cloud.fields | dict(zip(COLORS, shades, strict=True)))


def load(root, clouds):
    for name, cloud in clouds.items():
        io.write(root / f"{name}.ply", cloud)
    settings = {"features": [*COLORS, "intensity"], "crop_size": 12.0, "num_points": 64}
    return load_scenes(str(root), classes={"a": 2, "b": 6}, cache_dir=str(root / ".c"), **settings)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    splits = load(tmp_path_factory.mktemp("colored"), {"train/0": colored(0), "test/0": colored(1)})
    return Preprocessing.from_dict(splits.preprocessing)


def by_color(points, features):
    return features[..., :2]


def confidence_and_notes(trained, cloud):
    segmenter = Segmenter(by_color, CPU, trained, trained.layout.features, [[2], [6]])
    labelling, notes = segmenter.read([cloud], Shelf()), []
    (chunk,) = labelling.run(notes.append, lambda done, total: None)
    return labelling.answers(chunk)[1], notes


@pytest.mark.parametrize("seed, side", [(2, 40), (3, 16), (4, 4)])
def test_a_like_scan_gets_no_note(trained, seed, side):
    assert confidence_and_notes(trained, colored(seed, side=side))[1] == []


@pytest.mark.parametrize("white, words", [(255, "of 8 bits"), (1, "from 0 to 1")])
def test_colors_of_another_depth_are_converted(trained, white, words):
    confidence, (note,) = confidence_and_notes(trained, colored(2, white))
    np.testing.assert_allclose(confidence, confidence_and_notes(trained, colored(2))[0], atol=1e-5)
    assert f"colours {words} are read as colours of 16 bits" in note


def test_scoring_converts_colors_too_and_a_mix_in_training_is_named(tmp_path, capsys):
    clouds = {"train/0": colored(0), "test/0": colored(1), "test/1": colored(1, 255)}
    deep, shallow = (next(s.predictions(by_color, CPU))[1] for s in load(tmp_path, clouds).test)
    np.testing.assert_allclose(shallow, deep, atol=1e-5)
    load(tmp_path, {"train/1": colored(2, 255)})
    assert "1.ply: red is far outside" in capsys.readouterr().err


def moved(cloud, points):
    return io.PointCloud(points, cloud.fields)


def with_low_noise(cloud):
    return moved(cloud, cloud.points - np.outer(np.arange(len(cloud)) % 50 == 0, [0, 0, 30]))


def intensity_times(factor):
    return lambda cloud: cloud.with_field("intensity", cloud.fields["intensity"] * factor)


CHANGES = {
    "coarser unit": (intensity_times(1 / 16), "intensity is far outside"),
    "left at zero": (intensity_times(0), "intensity is far outside"),
    "left blank": (intensity_times(np.nan), "intensity has no values"),
    "feet": (lambda cloud: moved(cloud, cloud.points / 0.3048), "the units"),
    "kilometres": (lambda cloud: moved(cloud, cloud.points / 1000), "the units"),
    "another axis up": (lambda cloud: moved(cloud, cloud.points[:, [0, 2, 1]]), "z points up"),
    "low noise": (with_low_noise, "noise below the ground"),
}


@pytest.mark.parametrize("change, words", CHANGES.values(), ids=CHANGES)
def test_what_cannot_be_put_right_is_named(trained, change, words):
    assert words in " ".join(confidence_and_notes(trained, change(colored(2)))[1])
