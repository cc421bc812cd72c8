"""Several ranks, as real processes that meet on the loopback interface."""

import contextlib
import csv
import json
import os
import signal
import socket
import statistics
import subprocess
import time
from unittest import mock

import pytest
import torch
from support.cli import QUICK, TINY_SHAPES, refusal, run_cli, train
from support.runs import TINY, TRAIN_PY, assert_same_weights, finish, history, start, weights
from support.training_parts import load_blobs

import layerzoo
from layerzoo.data.holdout import hold_out
from layerzoo.errors import UserError
from layerzoo.runner.world import World, local_ranks

NO_AUGMENTATION = "data.augment.jitter=0", "data.augment.shuffle=false"
# With SGD, equal weights after each step mean equal gradients.
JOINT = *TINY, *NO_AUGMENTATION, "model.dropout=0", "optimizer=sgd", "trainer.max_epochs=2"
PLAIN = *JOINT, "model.norm=false"

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def one_rank(tmp_path_factory):
    folder = tmp_path_factory.mktemp("one_rank")
    train(folder, *PLAIN, "data.batch_size=16")
    return folder


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return str(probe.getsockname()[1])


def wait_until(process, reached):
    deadline = time.monotonic() + 300
    while not reached():
        if process.poll() is not None or time.monotonic() > deadline:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            pytest.fail("".join(process.communicate()))
        time.sleep(0.05)


def assert_one_joint_run(cwd, one_rank):
    [folder] = (cwd / "runs").iterdir()
    torch.testing.assert_close(weights(folder), weights(one_rank))
    assert history(folder)[-1]["train_loss"] == pytest.approx(history(one_rank)[-1]["train_loss"])
    assert json.loads((folder / "result.json").read_text())["test"]["samples"] == 23


@pytest.mark.parametrize(
    "split", ["data.batch_size=8", "data.batch_size=4 trainer.accumulate_grad_batches=2"]
)
def test_two_ranks_give_the_gradients_of_the_joint_batch(tmp_path, monkeypatch, one_rank, split):
    monkeypatch.chdir(tmp_path)
    assert run_cli("train", *QUICK, "trainer.devices=2", *PLAIN, *split.split()).status == 0
    assert_one_joint_run(tmp_path, one_rank)


def test_two_torchrun_nodes(tmp_path, one_rank):
    torchrun = "-m", "torch.distributed.run", "--nnodes=2", "--master-addr=127.0.0.1"
    port = f"--master-port={free_port()}"
    nodes = [
        start(*torchrun, port, f"--node-rank={node}", TRAIN_PY, *QUICK, *PLAIN, cwd=tmp_path)
        for node in range(2)
    ]
    outputs = [finish(node)[0] for node in nodes]
    assert "test accuracy" in outputs[0] and not outputs[1]
    assert_one_joint_run(tmp_path, one_rank)


def test_two_slurm_tasks(tmp_path, one_rank):
    job = {"SLURM_NTASKS": "2", "SLURM_NNODES": "1", "SLURM_NODELIST": "127.0.0.1"}
    job["MASTER_PORT"] = free_port()
    tasks = [
        start(TRAIN_PY, *QUICK, *PLAIN, cwd=tmp_path, SLURM_PROCID=i, SLURM_LOCALID=i, **job)
        for i in "01"
    ]
    for task in tasks:
        finish(task)
    assert_one_joint_run(tmp_path, one_rank)


def test_one_slurm_task_survives_a_requeue(tmp_path, monkeypatch):
    for name, value in {"NTASKS": "1", "PROCID": "0", "LOCALID": "0", "JOB_ID": "7"}.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    run = *TINY, "trainer.devices=2", "trainer.max_epochs=4", "trainer.deterministic=true"
    run = *run, "data.val_fraction=0.1", "data.train_size=40", "resume=auto"
    train(tmp_path / "whole", *run)
    with monkeypatch.context() as patch:
        patch.setenv("FAULT", "terminate_last_rank@6")
        outcome = run_cli("train", f"output_dir={tmp_path / 'cut'}", *QUICK, *run)
    assert outcome.status == 143 and len(history(tmp_path / "cut")) == 2
    train(tmp_path / "cut", *run)
    assert_same_weights(tmp_path / "whole", tmp_path / "cut")


@pytest.mark.parametrize("streamed", ["false", "true"])
def test_ranks_get_different_samples_and_augmentation(tmp_path, monkeypatch, streamed):
    def seen(name, *overrides):
        monkeypatch.setenv("BATCH_LOG", str(tmp_path / f"{name}_"))
        train(
            tmp_path / name,
            *TINY,
            *NO_AUGMENTATION,
            "trainer.devices=2",
            f"data.streamed={streamed}",
            *overrides,
        )
        logs = ((tmp_path / f"{name}_{rank}").read_text().splitlines() for rank in range(2))
        return torch.tensor([[json.loads(line) for line in log] for log in logs])

    plain = seen("plain")
    assert len(plain.reshape(-1, 3).unique(dim=0)) == 32
    shifts = seen("shifted", "data.augment.shift=1") - plain
    assert torch.pdist(shifts.reshape(-1, 3)).min() > 1e-3


@pytest.mark.parametrize("batch_size", [5, 16])  # 16 leaves the third rank with nothing
def test_metrics_are_the_same_on_any_number_of_ranks(tmp_path, one_rank, batch_size):
    results = []
    for ranks in (1, 2, 3):
        folder = tmp_path / str(ranks)
        settings = f"trainer.devices={ranks}", f"data.batch_size={batch_size}", QUICK[0]
        outcome = run_cli(
            "evaluate", one_rank, "--trust=support", f"output_dir={folder}", *settings
        )
        assert outcome.status == 0, outcome.err
        results.append(json.loads((folder / "result.json").read_text())["test"])
    losses = [result.pop("loss") for result in results]
    assert results[0]["samples"] == 23 and results[0] == results[1] == results[2]
    assert losses == pytest.approx([losses[0]] * 3, rel=1e-12)


def test_all_ranks_score_the_model_that_is_saved(tmp_path):
    # Ranks have BatchNorm statistics of their own, and only rank 0 reads best.ckpt.
    run = *TINY, "data.val_fraction=0.4", "data.train_size=80", "trainer.max_epochs=2"
    ruin = "scheduler=step", "scheduler.step_size=1", "scheduler.gamma=1000", "optimizer.lr=0.2"
    result = train(tmp_path, *run, *ruin, "trainer.devices=2")
    assert result["best_epoch"] == 1
    model, splits = layerzoo.load_model(tmp_path, trust=["support"]), load_blobs(8, train_size=80)
    for part, samples in (("val", hold_out(splits.train, 0.4, 0)[1]), ("test", splits.test)):
        points, labels, _ = samples.clouds
        loss = torch.nn.functional.cross_entropy(model(points), labels)
        assert result[part]["loss"] == pytest.approx(loss.item(), rel=1e-5)


def test_ranks_on_an_empty_cache_share_one_build(tmp_path):
    cache = {"LAYERZOO_CACHE": str(tmp_path / "cache"), "LAYERZOO_PREBUILT": ""}
    run = *QUICK, *TINY, "loss=quadratic", "trainer.devices=2"
    out, err = finish(start(TRAIN_PY, *run, "--config-name", "config", cwd=tmp_path, **cache))
    assert err.count("layerzoo: building") == 1
    assert out.count("test accuracy") == 1


def test_the_default_model_trains_on_two_ranks(tmp_path):
    result = train(tmp_path, *TINY_SHAPES, "trainer.devices=2", "trainer.precision=bf16-mixed")
    assert (result["backend"], result["test"]["samples"]) == ("cpu", 11)
    assert layerzoo.load_model(tmp_path)(torch.randn(2, 32, 3)).shape == (2, 10)


def test_a_sweep_under_ddp(tmp_path):
    sweep = "-m", "optimizer=adam,sgd", "seed=1,2", "trainer.devices=2", f"output_dir={tmp_path}"
    outcome = run_cli("train", *QUICK, *TINY, *sweep)
    assert outcome.status == 0 and "±" in outcome.out
    with open(tmp_path / "comparison.csv") as file:
        rows = list(csv.DictReader(file))
    assert [(row["optimizer"], row["runs"]) for row in rows] == [("adam", "2"), ("sgd", "2")]
    for row in rows:
        jobs = [tmp_path / f"optimizer-{row['optimizer']}_seed-{seed}" for seed in (1, 2)]
        scores = [json.loads((job / "result.json").read_text())["test"]["accuracy"] for job in jobs]
        assert float(row["test_accuracy"]) == statistics.mean(scores)
        assert float(row["test_accuracy_std"]) == statistics.stdev(scores)
    train(tmp_path / "alone", *TINY, "optimizer=sgd", "seed=2", "trainer.devices=2")
    assert_same_weights(tmp_path / "alone", tmp_path / "optimizer-sgd_seed-2")


def test_a_failed_job_does_not_lose_the_others(tmp_path):
    sweep = "train", *QUICK, *TINY, "-m", "optimizer.lr=-1,0.1", f"output_dir={tmp_path}"
    outcome = run_cli(*sweep)
    assert outcome.status == 2 and "1 of 2 jobs failed: optimizer.lr--1" in outcome.err
    assert len((tmp_path / "comparison.csv").read_text().splitlines()) == 2
    assert "already holds a run" in refusal(*sweep)


def test_a_mistake_is_reported_once_for_all_ranks(tmp_path):
    command = "train", *QUICK, *TINY, "trainer.devices=2", f"output_dir={tmp_path}"
    assert "on GPUs only" in refusal(*command, "trainer.sync_batchnorm=true")


def test_an_unused_parameter_names_the_setting_that_allows_it(tmp_path, monkeypatch):
    monkeypatch.setenv("FAULT", "unused_parameter")
    run, fix = (*TINY, "trainer.devices=2"), "trainer.strategy=ddp_find_unused_parameters_true"
    assert fix in refusal("train", *QUICK, *run, f"output_dir={tmp_path}")
    assert train(tmp_path, *run, fix)["test"]["samples"] == 23


def test_a_port_in_use_is_named(tmp_path, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = str(taken.getsockname()[1])
        place = {"NODE_RANK": "0", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
        for name, value in place.items():
            monkeypatch.setenv(name, value)
        message = refusal("train", *QUICK, *TINY, "trainer.num_nodes=2", f"output_dir={tmp_path}")
    assert f"can't meet at 127.0.0.1:{port}" in message


def test_a_killed_rank_ends_the_run(tmp_path, monkeypatch):
    monkeypatch.setenv("FAULT", "kill_last_rank@3")
    run = *TINY, "trainer.devices=2", "trainer.max_epochs=2", f"output_dir={tmp_path}"
    outcome = run_cli("train", *QUICK, *run)
    assert outcome.status == 1 and "Rank 1 was killed by SIGKILL" in outcome.err
    assert f"resume={tmp_path}" in outcome.err


def test_kill_during_a_save_then_resume(tmp_path):
    run = *TINY, "trainer.max_epochs=3"
    cut = tmp_path / "cut"
    # With this process's threads, since torch's sums depend on their number.
    env = {"FAULT": "kill_in_save@6", "OMP_NUM_THREADS": str(torch.get_num_threads())}
    process = start(TRAIN_PY, *QUICK, *run, f"output_dir={cut}", cwd=tmp_path, **env)
    finish(process, -signal.SIGKILL)
    assert sorted(os.listdir(cut / "checkpoints")) == [".last.ckpt.partial", "last.ckpt"]
    assert run_cli("train", f"resume={cut}").status == 0
    assert os.listdir(cut / "checkpoints") == ["last.ckpt"]
    train(tmp_path / "whole", *run)
    assert_same_weights(tmp_path / "whole", cut)


@pytest.mark.parametrize(
    ("send", "number"),
    [
        (os.killpg, signal.SIGINT),
        (os.killpg, signal.SIGTERM),
        (os.kill, signal.SIGTERM),
        (os.kill, signal.SIGKILL),
    ],
)
def test_a_signal_stops_every_rank(tmp_path, send, number):
    run = *TINY, "trainer.devices=2", "trainer.max_epochs=2", f"output_dir={tmp_path / 'run'}"
    faults = {"FAULT": "linger@3", "PID_FILE": str(tmp_path / "pid")}
    workers = "data.streamed=true", "data.num_workers=1"
    process = start(TRAIN_PY, *QUICK, *run, *workers, cwd=tmp_path, **faults)
    wait_until(process, lambda: len(list(tmp_path.glob("pid?"))) == 2)
    send(process.pid, number)
    # The output ends only when every process that shares it has gone.
    _, err = finish(process, -number if number == signal.SIGKILL else 128 + number)
    assert len(history(tmp_path / "run")) == 1
    if number != signal.SIGKILL:
        assert err.count("Stopped by") == 1 and "Traceback" not in err
        assert f"resume={tmp_path / 'run'}" in err


def test_an_interrupt_during_the_imports_gets_one_message(tmp_path):
    # The ranks' server finds this file first, and stays in it while the launcher lives.
    (tmp_path / "torch.py").write_text(
        "import os, time\n"
        "launcher = os.getppid()\n"
        "open('importing', 'w').close()\n"
        "while os.getppid() == launcher: time.sleep(0.02)\n"
        "os._exit(0)\n"
    )
    process = start(TRAIN_PY, *QUICK, *TINY, "trainer.devices=2", cwd=tmp_path)
    wait_until(process, (tmp_path / "importing").exists)
    os.killpg(process.pid, signal.SIGINT)
    try:
        process.wait(20)
    except subprocess.TimeoutExpired:  # the launcher is deaf for the moment of the server's start
        os.killpg(process.pid, signal.SIGINT)
    assert finish(process, 130)[1] == "Stopped by SIGINT.\nNo epoch had finished.\n"


def ranks_under(trainer, env):
    with mock.patch.dict(os.environ, env):
        return local_ranks(trainer)


def test_ranks_follow_the_launchers_variables():
    trainer = {"devices": 2, "num_nodes": 1, "accelerator": "cpu"}
    slurm = {"SLURM_NTASKS": "2", "SLURM_NNODES": "2", "SLURM_PROCID": "1", "SLURM_JOB_ID": "42"}
    slurm |= {"SLURM_NODELIST": "gpu[03-05,09],other", "SLURM_LOCALID": "0"}
    assert ranks_under(trainer, slurm) == [World(2 + i, 4, i, 2, "gpu03", 15042) for i in (0, 1)]
    assert [w.size for w in ranks_under(trainer, {**slurm, "SLURM_JOB_NAME": "bash"})] == [2, 2]
    in_salloc = {"SLURM_JOB_NAME": "interactive", "SLURM_STEP_NUM_TASKS": "4", "SLURM_STEP_ID": "1"}
    assert ranks_under(trainer, slurm | in_salloc) == [World(1, 4, 0, 2, "gpu03", 16039)]
    with pytest.raises(UserError, match="spread evenly"):
        ranks_under(trainer, slurm | in_salloc | {"SLURM_STEP_TASKS_PER_NODE": "3,1"})

    torchrun = {"RANK": "5", "WORLD_SIZE": "8", "LOCAL_RANK": "1", "LOCAL_WORLD_SIZE": "4"}
    torchrun |= {"MASTER_ADDR": "first", "MASTER_PORT": "1234"}
    assert ranks_under({**trainer, "devices": 1}, torchrun) == [World(5, 8, 1, 4, "first", 1234)]
    with pytest.raises(UserError, match="torchrun started 4"):
        ranks_under(trainer, torchrun)


@pytest.mark.cuda
def test_nccl_with_one_rank(tmp_path, one_rank):
    gpu = "trainer.accelerator=gpu", "trainer.strategy=ddp", "trainer.cuda_graphs=true"
    train(tmp_path, *PLAIN, "data.batch_size=16", *gpu)
    torch.testing.assert_close(weights(tmp_path), weights(one_rank))


@pytest.mark.cuda
@pytest.mark.parametrize(
    "settings", ["trainer.sync_batchnorm=true", "model.norm=false trainer.cuda_graphs=true"]
)
def test_two_ranks_sharing_a_gpu_equal_one(tmp_path, settings):
    run = *JOINT, "trainer.accelerator=gpu", *settings.split()
    one = train(tmp_path / "one", *run, "data.batch_size=16")
    two = train(tmp_path / "two", *run, "trainer.devices=[0,0]")
    torch.testing.assert_close(weights(tmp_path / "one"), weights(tmp_path / "two"))
    assert one["test"]["accuracy"] == two["test"]["accuracy"]
