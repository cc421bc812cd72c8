import json
import os
import sys
import types
from pathlib import Path

import numpy as np
import pytest
import torch
from support.cli import QUICK, TINY_SHAPES, refusal, run_cli, train
from support.runs import CONFIGS, TINY, finish, start

import layerzoo
from layerzoo.checkpoint.components import locate
from layerzoo.checkpoint.format import plain, read_checkpoint
from layerzoo.errors import UserError

FORMAT_1 = Path(__file__).with_name("format_1.ckpt")
PROBE = torch.sin(torch.arange(2 * 24 * 3.0) ** 1.5).view(2, 24, 3)


def altered(folder, change):
    contents = torch.load(FORMAT_1, weights_only=True)
    change(contents["layerzoo"])
    torch.save(contents, folder / "altered.ckpt")
    return folder / "altered.ckpt"


def test_format_1_still_gives_its_results(device):
    expected = json.loads(FORMAT_1.with_suffix(".json").read_text())
    model = layerzoo.load_model(FORMAT_1).to(device)
    assert type(model) is layerzoo.models.Stack and not model.training
    logits = model(PROBE.to(device)).cpu()
    torch.testing.assert_close(logits, torch.tensor(expected["logits"]), rtol=1e-3, atol=1e-3)
    description = read_checkpoint(FORMAT_1).description
    assert description.class_names[:2] == ["sphere", "box"]
    assert description.preprocessing == {
        "num_points": 32,
        "up_axis": "z",
        "normalize": "unit_sphere",
    }
    outcome = run_cli("evaluate", FORMAT_1, "--json", f"trainer.accelerator={device.type}")
    assert json.loads(outcome.out)["test"]["accuracy"] == expected["accuracy"]


def test_a_checkpoint_holds_only_tensors_and_plain_values(tmp_path):
    extras = "data.val_fraction=0.2", "loss.weight=balanced", "+trainer.max_time=00:01:00:00"
    train(tmp_path, *TINY_SHAPES, *extras)

    def kinds(value):
        if isinstance(value, dict):
            return {type(value)}.union(*map(kinds, [*value, *value.values()]))
        return {type(value)}.union(*map(kinds, value if isinstance(value, list | tuple) else []))

    for name in ("best", "last"):
        contents = torch.load(tmp_path / f"checkpoints/{name}.ckpt", weights_only=True)
        assert contents["layerzoo"]["format"] == 1
        allowed = {dict, list, tuple, str, int, float, bool, type(None), torch.Tensor}
        assert kinds(contents) <= allowed


def test_plain_converts_what_weights_only_would_refuse():
    converted = plain({"path": Path("a"), "number": np.float32(2), "version": torch.__version__})
    assert [type(value) for value in converted.values()] == [str, float, str]
    with pytest.raises(UserError, match="not a function"):
        plain({"hook": lambda: None})


@pytest.mark.slow
def test_loading_needs_neither_lightning_nor_hydra(tmp_path):
    code = f"import layerzoo, sys; layerzoo.load_model({str(FORMAT_1)!r}); print(*sys.modules)"
    modules = finish(start("-c", code, cwd=tmp_path))[0].split()
    assert "torch" in modules and not {"lightning", "hydra", "omegaconf"} & set(modules)


def test_a_users_own_classes_need_trust(tmp_path):
    result = train(tmp_path, *TINY)
    with pytest.raises(UserError, match=r"trust=\['support'\]"):
        layerzoo.load_model(tmp_path, trust=["supp"])
    assert (
        type(layerzoo.load_model(tmp_path, trust="support.training_parts")).__name__ == "PointMlp"
    )
    assert "--trust support" in refusal("evaluate", tmp_path)
    outcome = run_cli("evaluate", tmp_path, "--trust", "support", "--json", QUICK[0])
    assert json.loads(outcome.out)["test"] == result["test"]


@pytest.mark.parametrize(
    "target",
    [
        "bystander.Net",
        "os.getcwd",
        "layerzoo.cli.main",
        "layerzoo.runner.config.os.getcwd",
        "torch.nn.init.torch.get_num_threads",
        "layerzoo.__main__.main",
    ],
)
@pytest.mark.parametrize("place", ["model", "layer", "option", "loss", "data"])
def test_loading_runs_no_code_that_the_file_names(tmp_path, monkeypatch, target, place):
    (tmp_path / "bystander.py").write_text("class Net: ...")
    monkeypatch.syspath_prepend(tmp_path)

    def change(stored):
        sections = {**stored, "data": stored["config"]["data"]}
        if place == "option":
            stored["model"] = {"_target_": "torch.nn.Identity", "anything": [{"_target_": target}]}
            stored["layer"] = None
        else:
            sections[place]["_target_"] = target

    assert f"asks for {target}" in refusal("evaluate", altered(tmp_path, change), QUICK[0])
    assert "bystander" not in sys.modules


def test_loading_does_not_import_through_a_package_that_layerzoo_uses(tmp_path, monkeypatch):
    (tmp_path / "part.py").write_text("raise AssertionError('imported')")
    package = types.ModuleType("dependency")
    package.__path__ = [str(tmp_path)]
    monkeypatch.setitem(sys.modules, "dependency", package)
    monkeypatch.setattr(layerzoo, "dependency", package, raising=False)
    target = "layerzoo.dependency.part.Net"
    with pytest.raises(UserError, match="asks for"):
        layerzoo.load_model(altered(tmp_path, lambda d: d["model"].update(_target_=target)))


def test_a_trusted_transform_is_no_way_to_other_code():
    target = "layerzoo.data.Rotate.__init__.__globals__.copy"
    with pytest.raises(UserError, match="asks for"):
        locate("data.transforms.0", {"_target_": target}, ["layerzoo.data.Rotate"])


def test_stored_text_is_never_interpolated(tmp_path, monkeypatch):
    monkeypatch.setenv("STORED_SIZE", "7")
    path = altered(
        tmp_path, lambda stored: stored["config"]["data"].update(test_size="${oc.env:STORED_SIZE}")
    )
    assert "got '${oc.env:STORED_SIZE}'" in refusal("evaluate", path, QUICK[0])


def test_damaged_and_foreign_files_are_named(tmp_path):
    good = FORMAT_1.read_bytes()
    weight = read_checkpoint(FORMAT_1).weights()["encoder.layers.0.mix.weight"].numpy().tobytes()
    for content, named in [
        (b"", "truncated"),
        (good[: len(good) // 2], "truncated"),
        (good[:-5], "truncated"),
        (good.replace(weight, weight[::-1]), "damaged"),
        (b"epoch,loss\n", "not a layerzoo checkpoint"),
    ]:
        (tmp_path / "file.ckpt").write_bytes(content)
        assert named in refusal("evaluate", tmp_path / "file.ckpt")
    for foreign in ({"state_dict": {}}, torch.ones(3), torch.nn.Linear(1, 1), {"hook": os.getcwd}):
        torch.save(foreign, tmp_path / "file.ckpt")
        assert "not a layerzoo checkpoint" in refusal("evaluate", tmp_path / "file.ckpt")
    assert "Upgrade" in refusal(
        "evaluate", altered(tmp_path, lambda stored: stored.update(format=2))
    )
    assert "incomplete" in refusal("evaluate", altered(tmp_path, lambda stored: stored.pop("task")))
    wider = altered(tmp_path, lambda stored: stored["model"].update(embedding=9))
    assert "don't fit the model" in refusal("evaluate", wider)


@pytest.mark.slow
def test_evaluation_on_other_data_matches_classes_by_name():
    def evaluate(names, *more):
        other = "--config-dir", CONFIGS, "data=blobs", f"data.names={names}", QUICK[0], *more
        return run_cli("evaluate", FORMAT_1, "--json", *other)

    result = json.loads(evaluate("[helix,box]").out)["test"]
    assert list(result["class_accuracy"]) == ["box", "helix"]
    as_trained, fewer = (evaluate("[helix,box]", f"data.num_points={n}").out for n in (32, 8))
    assert json.loads(as_trained)["test"] == result != json.loads(fewer)["test"]
    assert "(teapot) are not the model's" in evaluate("[box,teapot]").err
    assert "fixes model.k" in refusal("evaluate", FORMAT_1, "model.k=3")
