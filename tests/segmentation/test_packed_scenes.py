"""Packed scenes, from the files through training to the labels that predict writes."""

import json
import shutil

import numpy as np
import pytest
import torch
from lightning.pytorch import Trainer
from support import benchmarks
from support.benchmarks import NARROW_MODELS
from support.cli import QUICK, refusal, run_cli, train
from support.runs import assert_same_weights, history, weights
from support.scenes import SMALL_SCENES, village, write_villages

import layerzoo
from layerzoo import io
from layerzoo.checkpoint import read_checkpoint
from layerzoo.data import IGNORE, CloudDataModule, Rotate, load_scenes, load_semantic_kitti
from layerzoo.models import SpUNet
from layerzoo.nn import CrossEntropyLoss
from layerzoo.tasks import AllClassSegmentation, Segmentation

THREE_EPOCHS = "trainer.max_epochs=3", "data.batch_size=2"


@pytest.fixture(scope="module")
def villages(tmp_path_factory):
    return write_villages(tmp_path_factory.mktemp("villages"), ".ply", train=1, test=1)


@pytest.fixture(scope="module")
def kitti(tmp_path_factory):
    return benchmarks.write_kitti(tmp_path_factory.mktemp("kitti"))


def crops(root, **options):
    options = {"heights": False, "features": ["intensity"], "cache_dir": root / ".cache", **options}
    samples = load_scenes(str(root), packed=True, **options).train
    return [samples.sample(0, np.random.default_rng(seed)) for seed in range(5)]


def test_a_packed_crop_is_its_whole_square_in_file_units(villages):
    scan = village(0)
    for points, labels, features in crops(villages, crop_size=100):
        assert len(points) == len(features) == len(scan)
        assert np.allclose(np.ptp(points, axis=0), np.ptp(scan.points, axis=0), atol=1e-4)
        assert IGNORE not in labels
    sizes = {len(points) for points, _, _ in crops(villages, crop_size=12)}
    assert len(sizes) > 1
    assert 240 < min(sizes) <= max(sizes) < 340  # two points a square metre


def test_a_crop_over_the_limit_shrinks_and_keeps_its_density(villages):
    for points, _, _ in crops(villages, crop_size=100, max_points=50):
        assert len(np.unique(points, axis=0)) == len(points) == 50
        assert np.median(np.linalg.norm(points - np.median(points, axis=0), axis=1)) < 8
    thinned = [len(crop[0]) for crop in crops(villages, crop_size=100, point_dropout=0.5)]
    assert 850 < min(thinned) < max(thinned) < 1800


@pytest.mark.slow
def test_evaluate_and_predict_agree_on_packed_scenes(villages, tmp_path):
    network = ("model=spunet", *NARROW_MODELS["spunet"], "model.voxel_size=1", "data.max_points=99")
    data = (*SMALL_SCENES, f"data.root={villages}", f"data.cache_dir={tmp_path / 'cache'}")
    scores = train(tmp_path / "run", *data, *network)["test"]
    file = villages / "test/0.ply"
    assert run_cli("predict", tmp_path / "run", file, "--out", tmp_path / "out").status == 0
    true, found = (io.read(f).fields["classification"] for f in (file, tmp_path / "out/0.ply"))
    assert (found == true)[true != 7].mean() == pytest.approx(scores["accuracy"])


@pytest.mark.slow
def test_the_airborne_recipe_trains(tmp_path):
    root = write_villages(tmp_path / "data", train=1, test=1)
    data = f"data.root={root}", f"data.cache_dir={tmp_path / 'cache'}", "data.samples_per_epoch=8"
    result = train(tmp_path / "run", "experiment=airborne_lidar", *data, *NARROW_MODELS["spunet"])
    assert {"ground", "high_vegetation", "building"} <= result["test"]["iou"].keys()
    voted = run_cli("evaluate", tmp_path / "run", "votes=2", "--json")  # builds its transforms
    assert voted.status == 0, voted.err
    assert json.loads(voted.out)["test"]["loss"] != result["test"]["loss"]


def on_kitti(root, name="spunet"):
    narrow = NARROW_MODELS[name.removeprefix("small_")]
    return (f"experiment={name}_semantic_kitti", f"data.root={root}", *narrow)


@pytest.fixture(scope="module")
def kitti_run(kitti, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    train(folder, *on_kitti(kitti), *THREE_EPOCHS)
    return folder


@pytest.mark.slow
def test_predict_writes_the_label_files_that_were_scored(kitti, kitti_run, tmp_path):
    scores = json.loads((kitti_run / "result.json").read_text())["test"]
    assert scores["all_class_iou"] == pytest.approx(sum(scores["iou"].values()) / 19)
    assert run_cli("predict", kitti_run, kitti / "dataset", "--out", tmp_path).status == 0
    true, found = (
        np.concatenate([np.fromfile(folder / f"00000{n}.label", "<u2") for n in (0, 1)]).reshape(
            -1, 2
        )
        for folder in (kitti / "dataset/sequences/08/labels", tmp_path / "sequences/08/predictions")
    )
    assert np.array_equal(found[:, 1], true[:, 1])
    submitted = np.where(true[:, 0] == 252, 10, true[:, 0])
    assert (found[:, 0] == submitted)[submitted > 0].mean() == pytest.approx(scores["accuracy"])

    sweep = load_semantic_kitti(str(kitti), bounds=[[-35.2, -35.2, -4], [35.2, 35.2, 2]]).test[0]
    ((_, logits, _),) = sweep.predictions(layerzoo.load_model(kitti_run), torch.device("cpu"))
    confidence = layerzoo.Predictor(kitti_run, device="cpu")(sweep.path).confidence
    expected = logits[0].softmax(dim=1).amax(dim=1).detach().numpy()
    assert np.allclose(confidence[true[:300, 0] > 0], expected, atol=1e-6)

    labels = sweep.path.parents[1] / "labels"
    assert "holds the labels of" in refusal("predict", kitti_run, sweep.path, "--out", labels)


@pytest.mark.slow
def test_chosen_sequences_give_a_submission_and_nothing_else(kitti, kitti_run, tmp_path):
    sequences = [kitti / "dataset/sequences" / name for name in ("07", "08")]
    assert run_cli("predict", kitti_run, *sequences, "--out", tmp_path).status == 0
    assert {path for path in tmp_path.rglob("*") if path.is_file()} == {
        tmp_path / f"sequences/{name}/predictions/00000{frame}.label"
        for name in ("07", "08")
        for frame in (0, 1)
    }


def evaluated(*arguments):
    outcome = run_cli("evaluate", *arguments, "--json")
    assert outcome.status == 0, outcome.err
    return json.loads(outcome.out)["test"]


@pytest.mark.slow
def test_other_scenes_reach_the_model_in_the_frame_of_its_training(kitti, kitti_run, tmp_path):
    shutil.copytree(kitti / "dataset/sequences/08", tmp_path / "test")
    scenes = "data=scenes", f"data.root={tmp_path}", f"data.cache_dir={tmp_path / 'cache'}"
    scenes += "data.features=[intensity]", "data.heights=false"
    own, other = evaluated(kitti_run), evaluated(kitti_run, *scenes)
    assert other["loss"] == pytest.approx(own["loss"], rel=1e-5)
    message = refusal("evaluate", kitti_run, *scenes, "data.packed=false")
    assert "trained with data.packed=True" in message


def test_votes_turn_a_sweep_before_it_is_clamped_as_training_does(kitti):
    sizes = {"widths": [4, 4], "depths": [1], "decoder_widths": [4], "decoder_depths": [1]}
    trainer = Trainer(accelerator="cpu", logger=False, limit_test_batches=1)

    def views(bounds):
        model, seen = SpUNet(19, in_features=1, **sizes), []
        model.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
        splits = load_semantic_kitti(str(kitti), bounds=bounds)
        module = CloudDataModule(splits, transforms=[Rotate()], votes=3, packed=True)
        trainer.test(Segmentation(model), module, verbose=False)
        return torch.stack(seen)

    torch.testing.assert_close(views([[-2] * 3, [2] * 3]), views(None).clamp(-2, 2))


def resumed_after_a_failure(folder, overrides, monkeypatch):
    """The run fails in its third epoch. Returns what it says as it goes on."""
    step = Segmentation.training_step

    def fail(task, *arguments):
        if task.current_epoch == 2:
            raise MemoryError
        return step(task, *arguments)

    with monkeypatch.context() as patch:
        patch.setattr(Segmentation, "training_step", fail)
        refusal("train", f"output_dir={folder}", *QUICK, *overrides)
    outcome = run_cli("train", f"resume={folder}")
    assert outcome.status == 0, outcome.err
    return outcome.out


@pytest.mark.slow
def test_resuming_from_the_last_saved_epoch_repeats_an_unbroken_run(
    kitti, kitti_run, tmp_path, monkeypatch
):
    overrides = *on_kitti(kitti), *THREE_EPOCHS, "trainer.checkpoint_seconds=1e6"
    assert "Resuming after epoch 1." in resumed_after_a_failure(tmp_path, overrides, monkeypatch)
    assert [int(row["epoch"]) for row in history(tmp_path)] == [1, 2, 3]
    assert read_checkpoint(tmp_path / "checkpoints/last.ckpt").contents["epoch"] == 2
    assert_same_weights(tmp_path, kitti_run)


@pytest.mark.slow
def test_resuming_repeats_the_random_draws_on_the_device(kitti, device, tmp_path, monkeypatch):
    overrides = (
        *on_kitti(kitti, "ptv3"),
        *THREE_EPOCHS,
        f"trainer.accelerator={device.type}",
        "trainer.deterministic=true",
        "trainer.checkpoint_seconds=0",
    )
    train(tmp_path / "whole", *overrides)
    said = resumed_after_a_failure(tmp_path / "broken", overrides, monkeypatch)
    assert "Resuming after epoch 2." in said
    assert_same_weights(tmp_path / "broken", tmp_path / "whole")


@pytest.mark.slow
@pytest.mark.parametrize("name", [*NARROW_MODELS, "small_spunet"])
def test_single_points_empty_clouds_and_batches_without_labels_train(name, tmp_path):
    for sequence, frame, count in [
        (8, 0, 50),
        (8, 1, 1),
        (0, 0, 1),
        (0, 1, 50),
        (0, 2, 50),
        (0, 3, 50),
    ]:
        sweep = benchmarks.write_sweep(tmp_path, sequence, frame, count)
    np.full((50, 4), np.nan, "<f4").tofile(sweep)
    np.zeros(50, "<u4").tofile(sweep.parents[1] / "labels/000002.label")
    result = train(tmp_path / "run", *on_kitti(tmp_path, name), "data.batch_size=1")
    assert np.isfinite(result["test"]["loss"])
    assert all(tensor.isfinite().all() for tensor in weights(tmp_path / "run").values())


@pytest.mark.slow
def test_running_out_of_memory_names_the_keys_that_help(villages, kitti, tmp_path, monkeypatch):
    def forward(*arguments, **options):
        raise torch.OutOfMemoryError("CUDA out of memory")

    monkeypatch.setattr(SpUNet, "forward", forward)
    scenes = (*SMALL_SCENES, f"data.root={villages}", f"data.cache_dir={tmp_path}", "model=spunet")
    padded = (*scenes, "data.packed=false")
    for number, (data, key) in enumerate(
        [
            (scenes, "data.max_points"),
            (padded, "data.num_points"),
            (on_kitti(kitti), "model.voxel_size"),
        ]
    ):
        output = f"output_dir={tmp_path / str(number)}"
        message = refusal("train", output, *QUICK, *data, *NARROW_MODELS["spunet"])
        assert "data.batch_size" in message
        assert key in message
        assert message.count("(now ") == 2


@pytest.mark.slow
def test_a_stock_trainers_checkpoint_keeps_the_benchmarks_score(kitti, tmp_path):
    sizes = {"widths": [4, 4], "depths": [1], "decoder_widths": [4], "decoder_depths": [1]}

    class OwnLoss(CrossEntropyLoss):
        pass

    loss = OwnLoss(weight=torch.ones(19))
    task = AllClassSegmentation(SpUNet(19, in_features=1, **sizes), loss=loss)
    trainer = Trainer(accelerator="cpu", max_epochs=1, logger=False, enable_checkpointing=False)
    trainer.fit(task, CloudDataModule(load_semantic_kitti(str(kitti)), 2, packed=True))
    trainer.save_checkpoint(tmp_path / "own.ckpt")
    assert "all_class_iou" in evaluated(tmp_path / "own.ckpt")


@pytest.mark.slow
def test_a_model_of_rooms_scores_them_alike_as_scenes(tmp_path):
    root, run = benchmarks.write_s3dis(tmp_path / "rooms"), tmp_path / "run"
    cache = f"data.cache_dir={tmp_path / 'cache'}"
    sizes = "data.samples_per_epoch=8", "data.voxel_size=0.5", "data.max_points=8"
    train(
        run, "experiment=spunet_s3dis", f"data.root={root}", cache, *sizes, *NARROW_MODELS["spunet"]
    )
    (tmp_path / "test").mkdir()
    for room in (tmp_path / "cache").rglob("Area_5*.ply"):
        shutil.copy(room, tmp_path / "test")
    assert evaluated(run, "data=scenes", f"data.root={tmp_path}", cache) == evaluated(run)


@pytest.mark.slow
def test_a_scene_network_classifies_scanned_objects(tmp_path):
    root = benchmarks.write_scanobjectnn(tmp_path / "data")
    data = "data=scanobjectnn", f"data.root={root}", "data.num_points=64"
    result = train(tmp_path / "run", *data, "model=spunet", *NARROW_MODELS["spunet"])
    assert result["test"]["samples"] == 3


@pytest.mark.slow
@pytest.mark.parametrize(
    ("experiment", "score", "overrides"),
    [
        ("spunet_s3dis", "all_class_iou", (*NARROW_MODELS["spunet"], "data.samples_per_epoch=8")),
        ("ptv3_s3dis", "all_class_iou", (*NARROW_MODELS["ptv3"], "data.samples_per_epoch=8")),
        ("pointnext_scanobjectnn", "mean_class_accuracy", ("model.width=8", "data.num_points=64")),
        (
            "dgcnn_shapenet_part",
            "category_iou",
            ("model.widths=[8]", "data.num_points=60", "data.num_workers=0"),
        ),
    ],
)
def test_the_other_benchmarks_train(experiment, score, overrides, tmp_path):
    name = experiment.partition("_")[2]
    root = getattr(benchmarks, f"write_{name}")(tmp_path / "data")
    cache = [] if name == "scanobjectnn" else [f"data.cache_dir={tmp_path / 'cache'}"]
    result = train(
        tmp_path / "run", f"experiment={experiment}", f"data.root={root}", *cache, *overrides
    )
    assert 0 <= result["test"][score] <= 1
    assert np.isfinite(result["test"]["loss"])


@pytest.mark.parametrize("precision", ["bf16-true", "64-true"])
def test_a_precision_that_casts_the_inputs_is_refused_before_training(kitti, tmp_path, precision):
    command = "train", *QUICK, *on_kitti(kitti), f"output_dir={tmp_path}", "data.batch_size=2"
    assert f"precision={precision} can't" in refusal(*command, f"trainer.precision={precision}")
    assert not list(tmp_path.rglob("*.ckpt"))
