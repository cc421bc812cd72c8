import csv
import io
import json

import pytest
import yaml
from support.cli import TINY_SHAPES, refusal, run_cli, train
from support.runs import TRAIN_PY, finish, start

from layerzoo.checkpoint.components import locate
from layerzoo.runner.catalog import GROUPS, Catalog
from layerzoo.runner.yaml_files import read_yaml, to_yaml

EVERY_OPTION = [(group, name) for group in GROUPS for name in Catalog().options(group)]


def config_of(*arguments):
    outcome = run_cli("train", "--cfg", "job", *arguments)
    assert outcome.status == 0, outcome.err
    return yaml.safe_load(outcome.out)


def test_help_lists_the_options_without_importing_torch(tmp_path):
    out, err = finish(start("-X", "importtime", TRAIN_PY, "--help", cwd=tmp_path))
    assert all(f"{group}=" in out and name in out for group, name in EVERY_OPTION)
    imported = {line.split("|")[-1].strip() for line in err.splitlines()}
    assert "hydra" in imported and not {"torch", "lightning", "numpy"} & imported


def test_the_other_commands_give_help_without_importing_torch(tmp_path):
    code = (
        "import sys; from layerzoo.cli import main\n"
        "for name in 'evaluate predict export compare build doctor'.split():\n"
        "    assert main([name, '--help']) == 0\n"
        "assert 'torch' not in sys.modules"
    )
    assert finish(start("-c", code, cwd=tmp_path))[0].count("usage: layerzoo ") == 6


def test_a_signal_during_a_commands_imports_gets_one_message(tmp_path):
    (tmp_path / "torch.py").write_text("import signal; signal.raise_signal(signal.SIGTERM)")
    process = start("-m", "layerzoo", "predict", "run", "scan.las", "--out=out", cwd=tmp_path)
    assert finish(process, 143)[1] == "Stopped by SIGTERM.\n"


@pytest.mark.parametrize(("group", "name"), EVERY_OPTION)
def test_every_built_in_config_composes(group, name):
    config = config_of(f"{group}={name}")
    assert config["choices"][group] == name
    for section in ("data", "model", "layer", "loss", "optimizer", "scheduler"):
        if config[section] and config[section]["_target_"]:
            assert callable(locate(section, config[section]))


@pytest.mark.parametrize(
    ("arguments", "smoothing"),
    [
        ("data=modelnet40", 0.2),
        ("data=modelnet40 loss.label_smoothing=0", 0),
        ("data=modelnet40 loss=focal", 0),
        ("data=modelnet40 loss=quadratic", None),
        ("data=modelnet40 experiment=autoencoder", None),
        ("data=shapes", 0),
        ("experiment=dgcnn_modelnet40", 0.2051),
    ],
)
def test_a_pairing_applies_to_its_own_data_and_loss(arguments, smoothing):
    assert config_of(*arguments.split())["loss"].get("label_smoothing") == smoothing


@pytest.mark.parametrize(
    ("name", "text", "arguments", "smoothing"),
    [
        ("pairing/shapes_cross_entropy", "loss: {label_smoothing: 0.3}", "", 0.3),
        ("pairing/modelnet40_cross_entropy", "", "data=modelnet40", 0),
        ("top", "defaults: [config, _self_]\nseed: 4", "-cn top data=modelnet40", 0.2),
        ("loss/0", "defaults: [cross_entropy, _self_]\nlabel_smoothing: 0.4", "loss=0", 0.4),
    ],
)
def test_own_files_change_the_smoothing(tmp_path, name, text, arguments, smoothing):
    path = tmp_path / f"{name}.yaml"
    path.parent.mkdir(exist_ok=True)
    path.write_text(text)
    assert config_of("-cd", tmp_path, *arguments.split())["loss"]["label_smoothing"] == smoothing


def test_a_key_left_by_an_experiment_comes_with_its_remedy(tmp_path):
    swapped = "experiment=dgcnn_modelnet40", "data=shapes", "loss=quadratic", *TINY_SHAPES
    message = refusal("train", f"output_dir={tmp_path / 'refused'}", *swapped)
    assert "'~loss.label_smoothing'" in message
    assert train(tmp_path / "run", *swapped, "~loss.label_smoothing")["test"]["samples"] == 11


def test_commands():
    assert "evaluate" in run_cli().out
    assert "Did you mean train?" in refusal("trian")


@pytest.mark.parametrize(
    "path", ["a/epoch=1-step=4.ckpt", "données", "1e3", "two words", "a,b", "x(1)", "true"]
)
def test_paths_are_taken_as_typed(tmp_path, monkeypatch, path):
    monkeypatch.chdir(tmp_path)
    config = config_of(f"init_from={path}", f"output_dir='{path}'")
    assert config["init_from"] == config["output_dir"] == str(tmp_path / path)


def test_values_replace_and_interpolate():
    config = config_of(
        "data.augment={jitter:0.5}",
        "seed=3",
        "data.split_seed=${seed}",
        "~data.noise",
        "+model.name=é",
    )
    assert config["data"]["augment"] == {"jitter": 0.5} and config["data"]["split_seed"] == 3
    assert "noise" not in config["data"] and config["model"]["name"] == "é"


@pytest.mark.slow
def test_sweeps_expand_as_in_hydra():
    sweep = "-m", "seed=range(1,3)", "model.widths=[8,8],[16]", "data.root=/a,/b"
    *others, last = yaml.safe_load_all(run_cli("train", "--cfg", "job", *sweep).out)
    assert len(others) == 7
    assert (last["seed"], last["model"]["widths"], last["data"]["root"]) == (2, [16], "/b")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_a_users_files_come_first_however_they_were_saved(tmp_path, encoding):
    files = {
        "optimizer/adamw.yml": "_target_: torch.optim.AdamW\nlr: 1e-5  # réglé\n",
        "data/mine.yaml": "# Mine\n# @package _global_\ndata:\n  _target_: my.data\nseed: 5\n",
        "experiment/mine.yaml": "defaults:\n  - override /data: mine\ntrainer:\n  max_epochs: 3\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_text(text, encoding=encoding, newline="\r\n")
    config = config_of("experiment=mine", "--config-dir", tmp_path)
    assert (config["optimizer"]["lr"], config["seed"], config["trainer"]["max_epochs"]) == (
        1e-5,
        5,
        3,
    )


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("trainr:\n  max_epochs: 3\n", "Did you mean trainer?"),
        ("trainer:\n  max_epoch: 3\n", "Did you mean trainer.max_epochs?"),
        ("optimizer: sgd\n", "override /optimizer"),
        ("trainer:\n\tmax_epochs: 3\n", "mine.yaml"),
        ("", "mine.yaml is empty"),
        ("defaults:\n  - override /model: dgcnn\nlayer:\n  k: 3\n", "takes no layer"),
        ("defaults:\n  - override /model: nothing\n", "model/nothing"),
    ],
)
def test_a_mistake_in_an_experiment_file_is_named(tmp_path, text, named):
    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment/mine.yaml").write_text(text)
    assert named in refusal("train", "-cd", tmp_path, "experiment=mine", f"output_dir={tmp_path}")


def test_an_experiment_can_give_the_default_layer_to_another_model(tmp_path):
    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment/mine.yaml").write_text(
        "defaults:\n  - override /layer: neighbor_conv\nmodel:\n  _target_: my.Net\n"
    )
    assert config_of("-cd", tmp_path, "experiment=mine")["layer"] == config_of()["layer"]
    assert config_of("model=dgcnn")["layer"] is None


def test_a_stored_config_reads_back_as_written(tmp_path):
    config = {"name": "1e3", "lr": 1e-5, "root": "/a/${b}", "flag": "no"}
    (tmp_path / "config.yaml").write_text(to_yaml(config))
    assert read_yaml(tmp_path / "config.yaml") == config


@pytest.fixture
def runs(tmp_path):
    for name, settings, accuracy in [
        ("a1", "seed=1", 0.5),
        ("a2", "seed=2", 0.7),
        ("b", "loss=focal", 0.8),
        ("c", "loss=focal loss.focal_gamma=1", 0.9),
        ("unfinished", "seed=3", None),
    ]:
        (tmp_path / name).mkdir()
        (tmp_path / name / "config.yaml").write_text(yaml.safe_dump(config_of(*settings.split())))
        costs = {"parameters": 1200, "step_time_ms": 4.0, "peak_memory_mb": 100.0}
        if accuracy:
            result = {"test": {"samples": 10, "accuracy": accuracy}, **costs}
            (tmp_path / name / "result.json").write_text(json.dumps(result))
    return tmp_path


def test_compare_averages_over_seeds_and_names_what_differs(runs):
    outcome = run_cli("compare", runs, runs / "a1")
    assert [line.split() for line in outcome.out.splitlines()[1:]] == [
        ["cross_entropy", "-", "2", "0.6000", "±", "0.1414", "1,200", "4.00", "100"],
        ["focal", "2.0", "1", "0.8000", "1,200", "4.00", "100"],
        ["focal", "1", "1", "0.9000", "1,200", "4.00", "100"],
    ]
    assert outcome.out.split()[:2] == ["loss", "loss.focal_gamma"] and "unfinished" in outcome.err

    [first, *_] = csv.DictReader(io.StringIO(run_cli("compare", runs, "--format", "csv").out))
    assert float(first["test_accuracy_std"]) == pytest.approx(0.02**0.5)
    assert run_cli("compare", runs, "--format", "markdown").out.count("\n| ") == 4
    latex = run_cli("compare", runs, "--format", "latex").out
    assert r"cross\_entropy & - & 2 & 0.6000 $\pm$ 0.1414" in latex and "{llrrrrr}" in latex


def test_compare_names_what_it_cannot_read(runs):
    assert "holds no run" in refusal("compare", runs / "absent")
    assert "has finished" in refusal("compare", runs / "unfinished")
    assert "takes run folders" in refusal("compare", runs / "b/result.json")
    (runs / "b/result.json").write_text("{")
    assert "result.json is not valid JSON" in refusal("compare", runs)
