"""Runs the manual's code. The guide to writing a layer has its own tests, beside interop's."""

import re
import shlex
import sys

import numpy as np
import pytest
from support.cli import run_cli, train
from support.guide import ROOT, blocks
from support.scenes import write_villages

PAGES = sorted(
    str(path.relative_to(ROOT)) for path in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]
)
NEED_A_SET_UP = ["docs/own-data.md", "docs/own-layers.md", "docs/prediction.md", "docs/training.md"]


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


@pytest.mark.parametrize(
    "page", [p for p in PAGES if blocks("python", p) and p not in NEED_A_SET_UP]
)
def test_python_blocks_run(page):
    run_python(*blocks("python", page))


def test_the_training_page(tmp_path):
    source, loading = blocks("python", "docs/training.md")
    (tmp_path / "page_data.py").write_text(source)
    (tmp_path / "mine/data").mkdir(parents=True)
    (tmp_path / "mine/data/parts.yaml").write_text("_target_: page_data.load\n")
    for split in ("train", "test"):
        np.savez(split, points=np.random.default_rng(0).random((8, 40, 3)), labels=np.arange(8) % 2)
    result = train("RUN_DIR", "--config-dir", "mine", "data=parts", "data.root=.")
    assert result["test"]["samples"] == 8
    assert not run_python("import layerzoo", loading)["model"].training


def test_from_a_folder_of_scans_to_labelled_output(tmp_path):
    page = "docs/own-data.md"
    write_villages(tmp_path / "survey", train=1, test=1)
    (tmp_path / "village.laz").write_bytes(next(tmp_path.glob("survey/test/*")).read_bytes())
    shorter = "data.samples_per_epoch=8", "data.num_points=256", f"data.cache_dir={tmp_path}"
    train("runs/survey", *commands(page, "layerzoo train")[0], *shorter)
    assert run_cli("predict", *commands(page, "layerzoo predict")[0]).status == 0
    assert (tmp_path / "labelled/village.laz").is_file()
    assert set(run_python(*blocks("python", "docs/prediction.md"))["result"].codes) <= {2, 5, 6}


@pytest.mark.parametrize("page", PAGES)
def test_training_commands_compose(page):
    for arguments in commands(page, "python train.py|layerzoo train"):
        needs_more = ("-m", "--config-dir", "resume=", "...", "[")
        if not any(argument.startswith(needs_more) for argument in arguments):
            outcome = run_cli("train", *arguments, "--cfg", "job")
            assert outcome.status == 0, (arguments, outcome.err)


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    prose = re.sub(r"(?s)```.*?```", "", (ROOT / page).read_text())
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        target = (ROOT / page).parent / path if path else ROOT / page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
