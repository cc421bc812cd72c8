"""Runs the manual's code. The guide to writing a layer has its own tests, beside interop's."""

import ast
import re
import shlex
import sys

import numpy as np
import pytest
import torch
import yaml
from support.cli import TINY_SHAPES, run_cli, train
from support.guide import ROOT, blocks
from support.runs import history
from support.scenes import write_villages

from layerzoo import io

PAGES = sorted(
    str(path.relative_to(ROOT)) for path in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]
)
NEED_A_SET_UP = [
    "docs/deployment.md",
    "docs/own-layers.md",
    "docs/prediction.md",
    "docs/training.md",
]


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))


def run_python(*code):
    names = {}
    exec("\n".join(code), names)
    return names


def commands(page, start):
    text = (ROOT / page).read_text().replace("\\\n", " ")
    lines = re.findall(rf"(?:^|`)(?:{start}) ([^`\n]*)", text, re.MULTILINE)
    return [shlex.split(line, comments=True) for line in lines]


def is_filled(gradient):
    return gradient is not None and gradient.isfinite().all() and gradient.any()


def check_readme(task, down, **_):
    assert task.trainer.global_step == 2 and is_filled(task.trainer.callback_metrics["train/loss"])
    assert all(is_filled(weight.grad) for weight in down.parameters())


def check_file_formats(points, **_):
    for labelled in map(io.read, ["labelled.laz", "streamed.laz"]):
        np.testing.assert_allclose(labelled.points, points, rtol=0, atol=1e-3)
        assert labelled.fields["intensity"].tolist() == [310, 95]
        assert labelled.fields["classification"].tolist() == [2, 6]


def check_losses(x, **_):
    assert all(map(is_filled, x.grad))


def check_migration(xyz, centres, features, dists, idx, edges, **_):
    assert features.shape == (2, 32, 64)
    nearest = (centres[:, :, None] - xyz[:, None]).square().sum(3).topk(8, largest=False)
    torch.testing.assert_close((dists, idx), tuple(nearest))
    assert edges.shape == (2, 512 * 8) and torch.equal(*(edges // 256))


def check_scenes(UNet, points, colours, offsets, **_):
    network = UNet(classes=20)
    network(points, colours, offsets).square().sum().backward()
    assert all(is_filled(weight.grad) for weight in network.parameters())
    together = network.eval()(points, colours, offsets)
    assert together.shape == (500, 20)
    torch.testing.assert_close(together[:200], network(points[:200], colours[:200], offsets[:2]))


# What must hold after a page's code has run. Each takes the page's variables.
OUTCOMES = {
    "README.md": check_readme,
    "docs/file-formats.md": check_file_formats,
    "docs/migration.md": check_migration,
    "docs/point-set-losses.md": check_losses,
    "docs/scenes.md": check_scenes,
}


@pytest.mark.parametrize(
    "page", [p for p in PAGES if blocks("python", p) and p not in NEED_A_SET_UP]
)
def test_python_blocks_run(page):
    code = "\n".join(blocks("python", page))
    names = run_python(code)
    for targets, shape in re.findall(r"^([\w, ]+) = .*  # (\(\d[\d, ]*\))", code, re.MULTILINE):
        for target in targets.split(", "):
            assert names[target].shape == ast.literal_eval(shape), target
    if page in OUTCOMES:
        OUTCOMES[page](**names)


def test_the_training_page(tmp_path):
    source, loading = blocks("python", "docs/training.md")
    (tmp_path / "page_data.py").write_text(source)
    (tmp_path / "mine/data").mkdir(parents=True)
    (tmp_path / "mine/data/parts.yaml").write_text("_target_: page_data.load\n")
    for split in ("train", "test"):
        np.savez(split, points=np.random.default_rng(0).random((8, 40, 3)), labels=np.arange(8) % 2)
    result = train("RUN_DIR", "--config-dir", "mine", "data=parts", "data.root=.")
    assert result["test"]["samples"] == 8
    model = run_python("import layerzoo", loading)["model"]
    assert not model.training
    stored = torch.load("RUN_DIR/checkpoints/last.ckpt", weights_only=True)["state_dict"]
    for name, weight in model.state_dict().items():
        assert torch.equal(weight, stored[f"model.{name}"]), name
    assert model(torch.rand(3, 40, 3)).shape == (3, 2)


def test_a_task_of_ones_own(tmp_path):
    page = "docs/lightning.md"
    (tmp_path / "my_task.py").write_text(blocks("python", page)[1])
    small = *TINY_SHAPES, "model.widths=[8]", "trainer.max_epochs=3"
    result = train("run", *commands(page, "python train.py")[0], *small)
    assert result["score"] == min(row["val_error"] for row in history(tmp_path / "run"))
    assert result["test"]["error"] == pytest.approx(result["test"]["loss"])


@pytest.mark.slow
def test_from_a_folder_of_scans_to_labelled_output(tmp_path):
    page = "docs/own-data.md"
    write_villages(tmp_path / "survey", train=1, test=1)
    (tmp_path / "village.laz").write_bytes(next(tmp_path.glob("survey/test/*")).read_bytes())
    shorter = "data.samples_per_epoch=8", "data.num_points=256", f"data.cache_dir={tmp_path}"
    train("runs/survey", *commands(page, "layerzoo train")[0], *shorter)
    assert run_cli("predict", *commands(page, "layerzoo predict")[0]).status == 0
    scan, labelled = io.read("village.laz"), io.read("labelled/village.laz")
    np.testing.assert_array_equal(labelled.points, scan.points)
    np.testing.assert_array_equal(labelled.fields["intensity"], scan.fields["intensity"])
    names = run_python(*blocks("python", "docs/prediction.md"))
    assert list(names["predictor"].class_names) == ["ground", "tree", "building"]
    result = names["result"]
    np.testing.assert_array_equal(result.codes, np.array([2, 5, 6])[result.labels])
    np.testing.assert_array_equal(labelled.fields["classification"], result.codes)


@pytest.mark.parametrize("page", PAGES)
def test_training_commands_compose(page):
    for arguments in commands(page, "python train.py|layerzoo train"):
        needs_more = ("-m", "--config-dir", "resume=", "...", "[")
        if not any(argument.startswith(needs_more) for argument in arguments):
            outcome = run_cli("train", *arguments, "--cfg", "job")
            assert outcome.status == 0, (arguments, outcome.err)
            config = yaml.safe_load(outcome.out)
            for group, key, number in re.findall(
                r"\b(\w+)\.(\w+)=(\d+)(?= |$)", " ".join(arguments)
            ):
                assert config[group][key] == int(number), arguments


def test_the_pages_are_found_with_their_code():
    assert all(page in PAGES and blocks("python", page) for page in [*OUTCOMES, *NEED_A_SET_UP])
    assert commands("README.md", "python train.py") and commands(
        "docs/training.md", "python train.py"
    )


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    prose = re.sub(r"(?s)```.*?```", "", (ROOT / page).read_text())
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        target = (ROOT / page).parent / path if path else ROOT / page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
