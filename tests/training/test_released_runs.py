"""Run folders that the first release wrote: one epoch of two, for each of its tasks.

second_epochs.json holds what that release recorded when it resumed them.
"""

import json
import shutil
from pathlib import Path

import pytest
from support.cli import QUICK, TINY_SHAPES, refusal, run_cli
from support.runs import history
from support.scenes import write_villages

RUNS = Path(__file__).with_name("released_runs")
SECOND_EPOCHS = json.loads((RUNS / "second_epochs.json").read_text())


def flat(scores):
    return {name: value for name, value in scores.items() if not isinstance(value, dict)}


@pytest.mark.parametrize("task", SECOND_EPOCHS)
def test_they_evaluate_and_resume(tmp_path, task):
    run, places = shutil.copytree(RUNS / task, tmp_path / "run"), []
    if task == "segmentation":
        root = write_villages(tmp_path / "villages", train=1, val=1, test=1)
        places = [f"data.root={root}", f"data.cache_dir={tmp_path / 'cache'}"]
    outcome = run_cli("evaluate", run, "--trust=support", "--json", QUICK[0], *places)
    assert outcome.status == 0, outcome.err
    expected = flat(json.loads((run / "result.json").read_text())["test"])
    assert flat(json.loads(outcome.out)["test"]) == pytest.approx(expected, rel=5e-3)

    outcome = run_cli("train", f"resume={run}", "trainer.max_epochs=2", *places)
    assert outcome.status == 0, outcome.err
    first, second = history(run)
    assert first == history(RUNS / task)[0] | {"epoch_time_s": first["epoch_time_s"]}
    steady = ("epoch", "step", "lr", "train_loss", "val_loss")
    assert [second[key] for key in steady] == pytest.approx(
        [SECOND_EPOCHS[task][key] for key in steady], rel=5e-3
    )
    assert run_cli("compare", run, RUNS / task).status == 0


def test_the_same_command_goes_on_after_a_default_has_changed(tmp_path):
    run = shutil.copytree(RUNS / "classification", tmp_path / "run")
    (tmp_path / "optimizer").mkdir()
    (tmp_path / "optimizer/adamw.yaml").write_text("_target_: torch.optim.AdamW\nlr: 0.5\neps: 1")
    small = "data.val_fraction=0.25", "model.widths=[8]", "model.embedding=8", "model.k=4"
    command = "train", "-cd", tmp_path, *QUICK, *TINY_SHAPES, *small, "scheduler.epochs=2"
    command = *command, f"output_dir={run}", "resume=auto", "trainer.max_epochs=2"
    assert "optimizer.lr=0.002" in refusal(*command, "optimizer.lr=0.5")
    outcome = run_cli(*command)
    assert outcome.status == 0 and "keeps its own optimizer.lr" in outcome.err
    expected = SECOND_EPOCHS["classification"]["train_loss"]
    assert history(run)[1]["train_loss"] == pytest.approx(expected, rel=5e-3)


def test_a_changed_default_that_reaches_a_resumed_run_is_named(tmp_path):
    (tmp_path / "experiment").mkdir()
    command = "train", "-cd", tmp_path, "experiment=own", *QUICK, *TINY_SHAPES, "resume=auto"
    notes = []
    for epochs, jitter in enumerate((0.01, 0.02), start=1):
        recipe = f"# @package _global_\ndata: {{augment: {{jitter: {jitter}}}}}"
        (tmp_path / "experiment/own.yaml").write_text(recipe)
        outcome = run_cli(
            *command, f"output_dir={tmp_path / 'run'}", f"trainer.max_epochs={epochs}"
        )
        assert outcome.status == 0, outcome.err
        notes += [line for line in outcome.err.splitlines() if "config files" in line]
    assert notes == ["note: the run goes on with the config files' new data.augment.jitter"]
