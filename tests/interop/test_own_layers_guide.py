"""Runs the code of docs/own-layers.md, and the examples that it points to."""

import os
import runpy
import shlex
import shutil
import subprocess
import sys

import pytest
import torch
from support.cli import train
from support.guide import ROOT, blocks

import layerzoo
from layerzoo.interop import check_gradient
from layerzoo.native.sources import CSRC


@pytest.mark.slow
def test_the_python_blocks_and_the_native_op(device, tmp_path):
    shutil.copytree(CSRC / "common", tmp_path / "csrc" / "common")
    (tmp_path / "csrc" / "cube").mkdir()
    for block in blocks("cpp"):
        if block.startswith("// csrc/"):
            (tmp_path / block.split()[1]).write_text(block)
    script = [
        "import pathlib, layerzoo.native.sources",
        f"layerzoo.native.sources.CSRC = pathlib.Path({str(tmp_path / 'csrc')!r})",
        *(b for b in blocks("python") if device.type == "cuda" or "# Needs a GPU" not in b),
        f"assert device == layerzoo.native.backend(device) == {device.type!r}",
    ]
    hidden = {"CUDA_VISIBLE_DEVICES": ""} if device.type == "cpu" else {}
    # A process of its own, since an op can't be undefined.
    command = [sys.executable, "-c", "\n".join(script)]
    subprocess.run(command, env=os.environ | hidden, check=True)


@pytest.mark.slow
def test_training_with_a_layer_a_loss_and_data_of_ones_own(device, tmp_path, monkeypatch):
    enter, command = map(shlex.split, blocks("sh")[0].splitlines())
    monkeypatch.chdir(ROOT / enter[1])
    monkeypatch.setattr(sys, "path", list(sys.path))
    smaller = ["data.size=96", "data.num_points=64", "trainer.max_epochs=4", "layer.hidden=8"]
    result = train(tmp_path / "run", *command[2:], *smaller, f"trainer.accelerator={device.type}")
    assert result["test"]["samples"] == 24 and result["test"]["accuracy"] > 0.6

    model = layerzoo.load_model(tmp_path / "run" / "checkpoints" / "last.ckpt", trust=["my_layer"])
    layers = [module for module in model.modules() if type(module).__name__ == "AttentivePool"]
    assert layers and all(layer.score[0].out_features == 8 for layer in layers)


def test_the_example_loss_has_the_right_gradient():
    loss = runpy.run_path(str(ROOT / "examples/own_parts/my_loss.py"))["SquaredHingeLoss"]()
    assert check_gradient(loss, torch.randn(4, 3), torch.tensor([0, 2, 1, 2]))


def test_the_cpp_excerpts_are_lines_of_the_example():
    example = ROOT / "examples" / "libtorch"
    assert blocks("cmake")[0] in (example / "CMakeLists.txt").read_text()
    for line in blocks("cpp")[-1].splitlines():
        assert line in (example / "train.cpp").read_text()
