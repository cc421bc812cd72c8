import json
import shutil

import pytest
import torch
import yaml
from support.cli import QUICK, TINY_SHAPES, refusal, run_cli, train
from support.runs import TINY, assert_same_weights, history, weights

import layerzoo
from layerzoo.checkpoint import read_checkpoint
from layerzoo.data.shapes import load_shapes


@pytest.mark.slow
def test_default_run_learns_and_fills_its_folder(tmp_path, monkeypatch, pictures):
    monkeypatch.chdir(tmp_path)
    small = "data.train_size=320", "data.test_size=50", "data.num_points=64", "data.batch_size=16"
    outcome = run_cli("train", "trainer.accelerator=cpu", "trainer.max_epochs=3", *small)
    assert outcome.status == 0, outcome.err
    [folder] = (tmp_path / "runs").iterdir()
    assert [path.name for path in tmp_path.iterdir()] == ["runs"]
    files = {p.relative_to(folder).as_posix() for p in folder.rglob("[!.]*") if p.is_file()}
    assert files == {
        "config.yaml",
        "metrics.csv",
        "curves.png",
        "result.json",
        "checkpoints/last.ckpt",
        "test_predictions.csv",
        "confusion.csv",
        "confusion.png",
    }

    result = json.loads((folder / "result.json").read_text())
    assert result["test"]["samples"] == 50 and result["test"]["accuracy"] > 0.4
    assert (result["backend"], result["checkpoint"]) == ("cpu", "checkpoints/last.ckpt")
    assert result["step_time_ms"] > 0 and result["peak_memory_mb"] > 0
    assert f"{result['test']['accuracy']:.4f}" in outcome.out and str(folder) in outcome.out
    assert [(row["epoch"], row["step"]) for row in history(folder)] == [(1, 20), (2, 40), (3, 60)]

    model = layerzoo.load_model(folder / "checkpoints/last.ckpt")
    points, labels, _ = load_shapes(64, 1, 50).test.clouds
    correct = model(points).argmax(dim=1) == labels
    assert result["test"]["accuracy"] == pytest.approx(correct.double().mean().item())
    loss = torch.nn.functional.cross_entropy(model(points), labels)
    assert result["test"]["loss"] == pytest.approx(loss.item(), rel=1e-4)
    assert result["parameters"] == sum(p.numel() for p in model.parameters())


@pytest.mark.parametrize(
    "choices",
    [
        "loss=quadratic optimizer=sgd scheduler=constant",
        "loss=focal loss.weight=balanced optimizer=adam optimizer.lr=0.03 scheduler=step",
        "optimizer.lr=0.03 trainer.precision=bf16-mixed trainer.gradient_clip_val=1",
        "optimizer.lr=0.03 trainer=fast data.streamed=true scheduler.warmup_epochs=1",
    ],
)
def test_each_option_learns(tmp_path, choices):
    longer = "trainer.max_epochs=4", "data.train_size=120"
    assert train(tmp_path, *TINY, *longer, *choices.split())["test"]["accuracy"] > 0.6


def test_accumulation_equals_a_larger_batch(tmp_path):
    plain = *TINY, "model.norm=false", "model.dropout=0", "optimizer=sgd"
    train(tmp_path / "one", *plain, "data.batch_size=16")
    train(tmp_path / "two", *plain, "trainer.accumulate_grad_batches=2")
    torch.testing.assert_close(weights(tmp_path / "one"), weights(tmp_path / "two"))


def test_clipping_bounds_the_step(tmp_path):
    step = *TINY, "optimizer=sgd", "optimizer.weight_decay=0", "trainer.max_steps=1"
    train(tmp_path / "start", *step, "optimizer.lr=0")
    train(tmp_path / "moved", *step, "optimizer.lr=1", "trainer.gradient_clip_val=0.01")
    start, moved = weights(tmp_path / "start"), weights(tmp_path / "moved")
    change = torch.cat([(moved[name] - start[name]).flatten() for name in start])
    assert change.norm().item() == pytest.approx(0.01, rel=1e-3)


def test_validation_picks_the_checkpoint_that_is_tested(tmp_path):
    # The rate grows a hundredfold each epoch, so the last epoch is not the best.
    ruin = "scheduler=step", "scheduler.step_size=1", "scheduler.gamma=100", "optimizer.lr=0.05"
    run = *TINY, *ruin, "data.val_fraction=0.25", "data.train_size=160", "model.norm=false"
    result = train(tmp_path / "run", *run, "trainer.max_epochs=2")
    scores = [row["val_accuracy"] for row in history(tmp_path / "run")]
    assert scores[0] > scores[1]
    assert (result["checkpoint"], result["best_epoch"]) == ("checkpoints/best.ckpt", 1)
    assert (result["val"]["samples"], result["val"]["accuracy"]) == (40, scores[0])
    again = run_cli("evaluate", tmp_path / "run", "--trust", "support", "--json", QUICK[0])
    assert json.loads(again.out)["test"] == result["test"]

    moved = shutil.move(tmp_path / "run", tmp_path / "moved")
    brief = "trainer.max_epochs=3", "trainer.limit_train_batches=1"
    assert run_cli("train", f"resume={moved}", *brief).status == 0
    assert read_checkpoint(moved).contents["epoch"] == 0
    assert read_checkpoint(moved / "checkpoints/last.ckpt").contents["epoch"] == 2
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    "data", ["data.val_fraction=0.25", "data.streamed=true data.num_workers=2"]
)
def test_a_stopped_run_resumes_bit_for_bit(tmp_path, monkeypatch, data):
    run = *TINY, "trainer.max_epochs=4", "trainer.deterministic=true", *data.split()
    train(tmp_path / "whole", *run)
    with monkeypatch.context() as patch:
        patch.setenv("FAULT", "interrupt@9")
        outcome = run_cli("train", f"output_dir={tmp_path / 'cut'}", *QUICK, *run)
    assert outcome.status == 130 and f"resume={tmp_path / 'cut'}" in outcome.err
    assert len(history(tmp_path / "cut")) == 2

    moved = shutil.move(tmp_path / "cut", tmp_path / "é, epoch=1")
    assert run_cli("train", f"resume={moved}").status == 0
    assert_same_weights(tmp_path / "whole", moved)
    losses = ([row["train_loss"] for row in history(f)] for f in (tmp_path / "whole", moved))
    assert next(losses) == next(losses)
    assert not torch.are_deterministic_algorithms_enabled()


@pytest.mark.slow
def test_a_finished_run_can_be_extended(tmp_path):
    train(tmp_path / "whole", *TINY, "trainer.max_epochs=4")
    train(tmp_path / "same", *TINY, "trainer.max_epochs=2", "scheduler.epochs=4")
    train(tmp_path / "stretched", *TINY, "trainer.max_epochs=2")
    for name in ("same", "stretched"):
        assert run_cli("train", f"resume={tmp_path / name}", "trainer.max_epochs=4").status == 0
    assert_same_weights(tmp_path / "whole", tmp_path / "same")
    rates = [row["lr"] for row in history(tmp_path / "stretched")]
    assert rates[2:] == [row["lr"] for row in history(tmp_path / "whole")][2:]
    assert "has done 4" in refusal("train", f"resume={tmp_path / 'same'}", "trainer.max_epochs=3")


@pytest.mark.slow
def test_a_run_cut_by_max_steps_goes_on_with_the_next_epoch(tmp_path):
    schedule = "scheduler=step", "scheduler.step_size=1", "scheduler.gamma=0.5", "optimizer.lr=0.04"
    train(tmp_path, *TINY, *schedule, "trainer.max_epochs=9", "trainer.max_steps=6")
    for more in ("trainer.max_steps=6", "trainer.max_steps=10", "trainer.max_steps=11"):
        assert run_cli("train", f"resume={tmp_path}", more).status == 0
    rows = [(row["epoch"], row["step"], row["lr"]) for row in history(tmp_path)]
    assert rows == [(1, 4, 0.04), (2, 6, 0.02), (3, 10, 0.01), (4, 11, 0.005)]


@pytest.mark.slow
def test_a_run_is_never_overwritten(tmp_path):
    first = train(tmp_path, *TINY, "resume=auto")
    stored = {
        path: path.read_bytes()
        for path in (tmp_path / "config.yaml", tmp_path / "checkpoints/last.ckpt")
    }
    command = "train", f"output_dir={tmp_path}", *QUICK, *TINY
    assert "already holds a run" in refusal(*command)
    assert "optimizer.lr" in refusal(*command, "resume=auto", "optimizer.lr=0.5")
    assert "model.width" in refusal("train", f"resume={tmp_path}", "model.width=4")
    assert "init_from" in refusal("train", f"resume={tmp_path}", "data.names=[x,y,z]")
    assert train(tmp_path, *TINY, "resume=auto")["test"] == first["test"]
    assert all(path.read_bytes() == content for path, content in stored.items())


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def test_a_resumed_run_refuses_what_its_checkpoint_would_override(tmp_path):
    train(tmp_path, *TINY, "scheduler=step")
    resume = "train", f"resume={tmp_path}", "trainer.max_epochs=2"
    assert "scheduler.gamma=0.7" in refusal(*resume, "scheduler.gamma=0.1")
    edit(tmp_path / "config.yaml", "lr: 0.002", "lr: 0.5")
    assert "optimizer.lr=0.002" in refusal(*resume)
    edit(tmp_path / "config.yaml", "lr: 0.5", "lr: 2e-3")
    assert run_cli(*resume).status == 0
    edit(tmp_path / "config.yaml", "\nseed: 0\n", "\nseed: 0\nseed: 1\n")
    assert "seed a second time" in refusal(*resume)


@pytest.mark.parametrize(
    ("schedule", "change", "named"),
    [
        ("scheduler=polynomial", "trainer.max_epochs=3", "total_iters=8"),
        ("scheduler=one_cycle", "data.batch_size=4", "total_steps=8"),
        ("scheduler.interval=step", "data.batch_size=16", "steps_per_epoch=4"),
    ],
)
def test_a_schedule_keeps_the_length_that_it_began_with(
    tmp_path, monkeypatch, schedule, change, named
):
    with monkeypatch.context() as patch:
        patch.setenv("FAULT", "interrupt@5")
        run_cli("train", f"output_dir={tmp_path}", *QUICK, *TINY, schedule, "trainer.max_epochs=2")
    stored = (tmp_path / "config.yaml").read_text()
    assert named in refusal("train", f"resume={tmp_path}", change)
    assert (tmp_path / "config.yaml").read_text() == stored
    as_many_steps = "data.batch_size=4", "trainer.accumulate_grad_batches=2"
    assert run_cli("train", f"resume={tmp_path}", *as_many_steps).status == 0
    assert history(tmp_path)[-1]["step"] == 8


@pytest.mark.parametrize("length", [(), ("scheduler.total_steps=4",)])
def test_one_cycle_is_refused_more_epochs_before_anything_is_written(tmp_path, length):
    train(tmp_path, *TINY, "scheduler=one_cycle", *length, "callbacks=lr_monitor")
    stored = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    assert "trainer.max_epochs=1" in refusal("train", f"resume={tmp_path}", "trainer.max_epochs=2")
    assert stored == {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}


def test_a_resumed_cosine_takes_new_settings(tmp_path):
    train(tmp_path, *TINY)
    longer = "trainer.max_epochs=2", "scheduler.min_lr=0.001"
    assert run_cli("train", f"resume={tmp_path}", *longer).status == 0
    assert history(tmp_path)[1]["lr"] == pytest.approx(0.0015)


def test_resuming_without_the_last_checkpoint_keeps_the_best(tmp_path):
    train(tmp_path, *TINY, "data.val_fraction=0.25")
    best = (tmp_path / "checkpoints/best.ckpt").read_bytes()
    (tmp_path / "checkpoints/last.ckpt").unlink()
    assert "no checkpoints/last.ckpt" in refusal("train", f"resume={tmp_path}")
    assert (tmp_path / "checkpoints/best.ckpt").read_bytes() == best


def test_the_result_describes_the_best_checkpoint_that_is_there(tmp_path):
    run = *TINY, "data.val_fraction=0.25", "data.train_size=80", "optimizer.lr=0.03"
    last, best = (tmp_path / f"checkpoints/{name}.ckpt" for name in ("last", "best"))
    train(tmp_path, *run)
    behind = last.read_bytes()
    ahead = train(tmp_path, *run, "resume=auto", "trainer.max_epochs=3")
    assert ahead["best_epoch"] > 1
    last.write_bytes(behind)  # as after a kill between the two saves
    result = train(tmp_path, *run, "resume=auto")
    assert (result["best_epoch"], result["val"]) == (ahead["best_epoch"], ahead["val"])

    best.unlink()
    outcome = run_cli("train", f"resume={tmp_path}")
    assert "best.ckpt is gone" in outcome.out and "checkpoints/last.ckpt" in outcome.out


@pytest.mark.parametrize(
    ("names", "new_head"), [("[a,b,c]", False), ("[x,y,z]", True), ("[a,b,c,d]", True)]
)
def test_fine_tuning_keeps_what_matches(tmp_path, names, new_head):
    train(tmp_path / "base", *TINY)
    source = f"init_from={tmp_path / 'base/checkpoints/last.ckpt'}"
    frozen = "optimizer.lr=0", "seed=1", f"data.names={names}", f"output_dir={tmp_path / 'tuned'}"
    outcome = run_cli("train", *QUICK, *TINY, source, *frozen)
    base, tuned = weights(tmp_path / "base"), weights(tmp_path / "tuned")
    assert torch.equal(base["model.lift.weight"], tuned["model.lift.weight"])
    assert torch.equal(base["model.head.weight"], tuned["model.head.weight"]) != new_head
    assert ("classes differ): head" in outcome.out) == new_head


def test_fine_tuning_refuses_another_architecture(tmp_path):
    train(tmp_path / "base", *TINY)
    message = refusal(
        "train", *TINY_SHAPES, f"init_from={tmp_path / 'base'}", f"output_dir={tmp_path / 'new'}"
    )
    assert "model=mlp" in message


def test_a_compiled_run_equals_an_eager_one(tmp_path):
    train(tmp_path / "eager", *TINY, "model.dropout=0")
    train(tmp_path / "compiled", *TINY, "model.dropout=0", "trainer.compile=aot_eager")
    torch.testing.assert_close(weights(tmp_path / "eager"), weights(tmp_path / "compiled"))
    assert not layerzoo.load_model(tmp_path / "compiled", trust=["support"]).training


def test_tensorboard_is_written_beside_the_csv(tmp_path):
    pytest.importorskip("tensorboard")
    train(tmp_path, *TINY, "logger=tensorboard")
    [events] = (tmp_path / "tensorboard").glob("events.*")
    assert b"train_loss" in events.read_bytes() and len(history(tmp_path)) == 1
    typo = "logger=tensorboard", "logger.nmae=x", f"output_dir={tmp_path / 'other'}"
    assert "nmae" in refusal("train", *QUICK, *TINY, *typo)


def test_a_terminal_gets_a_progress_bar(tmp_path, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    outcome = run_cli("train", f"output_dir={tmp_path}", *QUICK, *TINY)
    assert "━" in outcome.out and "0/4" in outcome.out
    assert yaml.safe_load((tmp_path / "config.yaml").read_text())["choices"]["model"] == "mlp"
