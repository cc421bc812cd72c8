"""Hydra's own keys, flags and plugins."""

import csv
import json
import os

import pytest
import yaml
from support.cli import QUICK, refusal, run_cli, train
from support.runs import TESTS, TINY, assert_same_weights

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(map(str, (TESTS, TESTS.parent))))


def sweep(*arguments):
    outcome = run_cli("train", "-m", *QUICK, *TINY, "output_dir=sweep", *arguments)
    assert outcome.status == 0, outcome.err
    with open("sweep/comparison.csv") as file:
        return list(csv.DictReader(file))


def test_hydras_keys_and_flags(tmp_path, monkeypatch):
    place = (
        "hydra.run.dir=here/${seed}",
        "hydra.job.chdir=true",
        "notes.at=${hydra:runtime.output_dir}",
    )
    assert run_cli("train", *QUICK, *TINY, "seed=7", *place).status == 0
    stored = yaml.safe_load((tmp_path / "here/7/config.yaml").read_text())
    assert stored["notes"]["at"] == stored["output_dir"] == str(tmp_path / "here/7")
    assert "model: mlp" in run_cli("train", "--info", "defaults-tree", *TINY).out
    assert "launcher:" in run_cli("train", "--cfg", "hydra").out
    monkeypatch.setenv("COMP_LINE", "layerzoo train optimizer=ad")
    assert run_cli("-sc", "query=bash").out.split() == ["optimizer=adam", "optimizer=adamw"]


@pytest.mark.slow
def test_optuna_maximises_the_validation_score(tmp_path):
    pytest.importorskip("optuna")
    search = "hydra/sweeper=optuna", "optimizer.lr=0,0.1", "hydra.sweeper.n_trials=3"
    search = *search, "hydra.sweeper.sampler.seed=1"
    sweep(*search, "data.val_fraction=0.4", "data.train_size=80")
    results = [json.loads(path.read_text()) for path in tmp_path.glob("sweep/*/result.json")]
    scores = [result["val"]["accuracy"] for result in results]
    best = yaml.safe_load((tmp_path / "sweep/optimization_results.yaml").read_text())
    assert len(scores) == 3 and best["best_value"] == max(scores) > min(scores)
    assert "needs a validation set" in refusal("train", "-m", *QUICK, *TINY, *search)


@pytest.mark.slow
def test_two_ranks_under_submitit_and_joblib(tmp_path):
    pytest.importorskip("submitit")
    pytest.importorskip("hydra_plugins.hydra_joblib_launcher")
    [row] = sweep("hydra/launcher=submitit_local", "hydra.launcher.tasks_per_node=2")
    assert "2 × cpu" in "".join(path.read_text() for path in tmp_path.rglob("*.out"))
    (tmp_path / "sweep").rename("submitted")
    joblib = "hydra/launcher=joblib", "hydra.launcher.n_jobs=2", "trainer.devices=2"
    assert sweep(*joblib)[0]["test_accuracy"] == row["test_accuracy"]
    assert_same_weights(tmp_path / "submitted/run", tmp_path / "sweep/run")


@pytest.mark.slow
def test_a_job_that_submitit_requeues_goes_on(tmp_path, monkeypatch):
    pytest.importorskip("submitit")
    train(tmp_path / "unbroken", *TINY, "trainer.max_epochs=2")
    monkeypatch.setenv("FAULT", "preempt@6")  # of eight steps, so only in the first attempt
    assert len(sweep("hydra/launcher=submitit_local", "trainer.max_epochs=2")) == 1
    assert "Resuming after epoch 1" in "".join(path.read_text() for path in tmp_path.rglob("*.out"))
    assert_same_weights(tmp_path / "unbroken", tmp_path / "sweep/run")
