import errno
import importlib.util
import os
import signal
import sys
import threading

import filelock
import pytest
import torch
from support.cli import QUICK, TINY_SHAPES, refusal, run_cli, train
from support.runs import TINY, history, weights

from layerzoo import signals
from layerzoo.runner import display


@pytest.mark.parametrize(
    ("mistake", "named"),
    [
        ("sede=1", "Did you mean seed?"),
        ("batch_size=4", "Did you mean data.batch_size?"),
        ("+trainer.max_epoch=1", "Did you mean trainer.max_epochs?"),
        ("data.batchsize=4", "Did you mean data.batch_size?"),
        ("data.augment.jiter=0.1", "Did you mean data.augment.jitter?"),
        ("model.widht=4", "Did you mean model.width?"),
        ("optimizer.learning_rate=0.1", "Unknown key optimizer.learning_rate"),
        ("loss.label_smothing=0.1", "Did you mean loss.label_smoothing?"),
        ("scheduler=constant scheduler.min_lr=0", "Unknown key scheduler.min_lr"),
        ("optimizer=sdg", "Did you mean sgd?"),
        ("experiment=nothing", "There is no experiment=nothing"),
        ("task=clasification", "Did you mean classification?"),
        ("task=[regression]", "Unknown task ['regression']"),
        ("seed=one", "seed must be a whole number"),
        ("seed.x=1", "seed is a single value"),
        ("trainer.devices=two", "trainer.devices must be a positive number"),
        ("trainer.devices=0", "trainer.devices must be a positive number"),
        ("trainer.deterministic=no", "trainer.deterministic must be true or false"),
        ("trainer.max_epochs=1.5", "trainer.max_epochs must be a whole number"),
        ("trainer.max_epochs=0", "no step to train"),
        ("trainer.precision=half", "bf16-mixed"),
        ("trainer.compile=no", "trainer.compile must be"),
        ("trainer.sync_batchnorm=yes", "true or false"),
        ("trainer.num_nodes=2", "torchrun"),
        ("trainer.accumulate_grad_batches=0", "accumulate_grad_batches"),
        ("optimizer.lr=fast", "optimizer.lr must be a number"),
        ("optimizer.lr=-1", "learning rate"),
        ("data.batch_size=0", "data.batch_size must be 1 or more"),
        ("data.val_fraction=1", "data.val_fraction must be"),
        ("data.up_axis=up", "x or y or z"),
        ("data.augment.scale=2", "a list of 2"),
        ("data.augment.jitter=-1", "data.augment.jitter must be 0 or more"),
        ("data.augment.shift=-1", "data.augment.shift must be 0 or more"),
        ("data.augment.tilt=nan", "data.augment.tilt must be a number"),
        ("data.names=[a]", "two classes or more"),
        ("data.names=[a,b,a]", "two classes named a"),
        ("data.val_fraction=0.2 trainer.limit_val_batches=0.01", "limit_val_batches"),
        ("trainer.max_steps=-3", "trainer.max_steps must be"),
        ("trainer.max_steps=1 trainer.min_epochs=1", "would override trainer.max_steps"),
        ("scheduler=step scheduler.step_size=0", "step_size"),
        ("scheduler.epochs=0", "warmup_epochs not negative.\n"),
        ("scheduler=step scheduler.gamma=0", "scheduler.gamma"),
        ("model._target_=builtins.object", "must build a torch.nn.Module"),
        ("choices=1", "GROUP=NAME"),
        ("init_from=", "empty path"),
        ("-m seed=range(3,1)", "has no values"),
        ("-m seed=1,2 optimizer.lrr=1", "Did you mean optimizer.lr?"),
        ("loss.label_smoothing=2", "loss.label_smoothing must be between 0 and 1"),
        ("loss.weight=[1,-1,1]", "each 0 or more"),
        ("loss.weight=[1,2]", "2 numbers, for 3 classes"),
        ("loss.tasks=[reconstruction]", "loss=cross_entropy is for reconstruction"),
        ("layer=neighbor_conv", "takes no layer"),
        ("model._target_=nowhere.Net", "Can't import nowhere.Net"),
        ("seed=1,2", "--multirun"),
        ("seed", "key=value"),
        ("data.names=[a,b", "Write a list as"),
        ("optimizer.lr=${nothing}", "optimizer.lr"),
        ("init_from=absent.ckpt", "absent.ckpt"),
        ("data.labels=4", "has the label 3"),
        ("data.labels=4 data.streamed=true data.num_workers=1", "has the label 3"),
    ],
)
def test_a_mistake_gets_one_message_and_leaves_nothing(tmp_path, monkeypatch, mistake, named):
    monkeypatch.chdir(tmp_path)
    assert named in refusal("train", *QUICK, *TINY, *mistake.split())
    assert not list(tmp_path.glob("runs/*"))


@pytest.mark.slow
def test_mistakes_with_the_default_model(tmp_path):
    command = "train", *QUICK, *TINY_SHAPES, f"output_dir={tmp_path}"
    assert "Did you mean layer.axis_channels?" in refusal(*command, "layer.axis_chanels=1")
    assert "data.batch_size to 2" in refusal(*command, "data.batch_size=1")
    assert "model.num_classes=3, but this run needs 10" in refusal(*command, "model.num_classes=3")


def test_a_failed_import_inside_a_users_package_is_named(tmp_path, monkeypatch):
    (tmp_path / "my_package").mkdir()
    (tmp_path / "my_package/nets.py").write_text("import absent_dependency")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    assert "absent_dependency" in refusal("train", *TINY, "model._target_=my_package.nets.Net")


@pytest.mark.skipif(bool(importlib.util.find_spec("mlflow")), reason="mlflow is installed")
def test_a_logger_without_its_package_says_what_to_install(tmp_path):
    message = refusal("train", *QUICK, *TINY, "logger=mlflow", f"output_dir={tmp_path}")
    assert "pip install -U 'mlflow" in message


def test_resume_needs_a_run(tmp_path):
    assert "no config.yaml" in refusal("train", f"resume={tmp_path}")
    assert "output_dir" in refusal("train", "resume=auto")


@pytest.mark.parametrize(
    ("fault", "named"), [("nan", "optimizer.lr"), ("memory", "data.batch_size")]
)
def test_a_failing_epoch_leaves_the_last_good_checkpoint(
    tmp_path, monkeypatch, device, fault, named
):
    monkeypatch.setenv("FAULT", f"{fault}@6")
    longer = "trainer.max_epochs=3", f"trainer.accelerator={device.type}"
    message = refusal("train", f"output_dir={tmp_path}", *QUICK, *TINY, *longer)
    assert named in message and ("GPU ran out" in message) == (
        (fault, device.type) == ("memory", "cuda")
    )
    assert len(history(tmp_path)) == 1
    assert all(tensor.isfinite().all() for tensor in weights(tmp_path).values())


def test_nan_ends_a_long_epoch_early(tmp_path, monkeypatch):
    monkeypatch.setenv("FAULT", "nan@1")
    monkeypatch.setenv("BATCH_LOG", str(tmp_path / "log"))
    refusal("train", f"output_dir={tmp_path}", *QUICK, *TINY, "data.train_size=1600")
    assert len((tmp_path / "log0").read_text().splitlines()) == 50


@pytest.mark.slow
def test_a_full_disk_leaves_the_last_good_checkpoint(tmp_path, monkeypatch):
    train(tmp_path, *TINY)
    before, fsync = weights(tmp_path), os.fsync

    def fsync_small_files(descriptor):
        if os.fstat(descriptor).st_size > 4096:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", fsync_small_files)
    message = refusal("train", f"resume={tmp_path}", "trainer.max_epochs=2")
    assert "last.ckpt: No space left" in message and "Free some space" in message
    assert os.listdir(tmp_path / "checkpoints") == ["last.ckpt"]
    torch.testing.assert_close(weights(tmp_path), before, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("number", "status", "named"), [(errno.ENOSPC, 2, "No space left"), (errno.EPIPE, 1, "closed")]
)
def test_output_that_cannot_be_written_is_named(tmp_path, monkeypatch, number, status, named):
    def write(text, flush):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr(display, "print", write, raising=False)
    outcome = run_cli("train", f"output_dir={tmp_path}", *QUICK, *TINY)
    assert outcome.status == status and named in outcome.err and "Traceback" not in outcome.err


def test_an_unwritable_folder_is_refused_before_training(tmp_path):
    (tmp_path / "file").touch()
    outcome = run_cli("train", f"output_dir={tmp_path / 'file/run'}", *QUICK, *TINY)
    assert outcome.status == 2 and "another output_dir" in outcome.err and not outcome.out


def test_two_runs_cannot_share_a_folder(tmp_path):
    with filelock.FileLock(tmp_path / ".lock"):
        message = refusal("train", f"output_dir={tmp_path}", "resume=auto", *QUICK, *TINY)
    assert "Another run" in message


def test_a_thread_that_fails_is_reported_until_a_signal_comes(monkeypatch):
    def fail_in_a_thread():
        thread = threading.Thread(target=int, args=["no number"])
        thread.start()
        thread.join()

    reported = []
    monkeypatch.setattr(threading, "excepthook", reported.append)
    with signals.stop_on_signals():
        fail_in_a_thread()
        with pytest.raises(signals.Stopped):
            signal.raise_signal(signal.SIGTERM)
        fail_in_a_thread()
    assert len(reported) == 1
    fail_in_a_thread()
    assert len(reported) == 2
