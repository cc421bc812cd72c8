"""Builds examples/libtorch with the guide's commands, and repeats its training in Python."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from filelock import FileLock
from support.cmake import skip_unless_cmake_finds_libtorch, with_own_tools
from support.guide import ROOT, blocks
from torch.nn.utils import parameters_to_vector, vector_to_parameters
from torch.testing import assert_close

from layerzoo.ops import neighbor_fill, quadratic_loss

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not shutil.which("cmake"), reason="needs CMake")]


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    if torch.version.cuda:
        skip_unless_cmake_finds_libtorch(tmp_path_factory.mktemp("bare"))
    # pytest-xdist's workers share one build, in the folder above their own.
    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "libtorch"
    with FileLock(folder.with_suffix(".lock")):
        if not folder.exists():
            shutil.copytree(ROOT / "examples" / "libtorch", folder / "examples" / "libtorch")
            (folder / "csrc").symlink_to(ROOT / "csrc")
            subprocess.run(
                ["sh", "-ec", blocks("sh")[-1]], cwd=folder, env=with_own_tools(), check=True
            )
    return folder / "build"


def train_in_python(run):
    points, neighbors, target = run["points"], run["neighbors"], run["target"]
    embed, mix = torch.nn.Linear(3, 8), torch.nn.Linear(57, 3)
    parameters = list(torch.nn.ModuleList([embed, mix]).to(points.device).parameters())
    vector_to_parameters(run["start"].clone(), parameters)
    optimizer = torch.optim.SGD(parameters, lr=0.05, momentum=0.5)
    losses = []
    for _ in range(200):
        features = embed(points.mT).mT
        filled = neighbor_fill(points, features.tanh(), features.sigmoid(), neighbors)
        loss = quadratic_loss(mix(torch.cat(filled, 1).mT.reshape(*target.shape[:2], -1)), target)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return parameters_to_vector(parameters), losses


def test_both_ways_and_python_reach_the_same_weights(build, device, tmp_path):
    subprocess.run([build / "train", device.type, tmp_path / "run.pt"], check=True)
    run = torch.load(tmp_path / "run.pt", weights_only=False)
    assert run["start"].device.type == device.type
    assert torch.equal(run["through_the_loss"], run["from_the_gradient"])
    weights, losses = train_in_python(run)
    assert_close(run["through_the_loss"], weights, atol=1e-6, rtol=0)
    assert losses[-1] < losses[0] / 100


def test_first_and_second_derivatives(build, device):
    script = Path(__file__).with_name("libtorch_checks.py")
    library = build / "layerzoo" / "liblayerzoo.so"
    subprocess.run([sys.executable, script, library, device.type], check=True)


def test_the_program_does_not_link_python(build):
    linked = subprocess.run(["ldd", build / "train"], capture_output=True, text=True).stdout
    assert "liblayerzoo" in linked and "libpython" not in linked and "torch_python" not in linked


def test_mixed_types_are_promoted_and_wrong_arguments_are_named(build):
    source, installed = (
        Path(__file__).with_name("libtorch_arguments.cpp"),
        Path(torch.__file__).parent,
    )
    includes = [ROOT / "csrc" / "libtorch" / "include", installed / "include"]
    command = [
        "c++",
        "-std=c++20",
        source,
        "-o",
        build / "arguments",
        *(f"-I{i}" for i in includes),
    ]
    for folder in (build / "layerzoo", installed / "lib"):
        command += [f"-L{folder}", f"-Wl,-rpath,{folder}"]
    subprocess.run([*command, "-llayerzoo", "-ltorch_cpu", "-lc10"], check=True)
    assert subprocess.check_output([build / "arguments"], text=True).splitlines() == [
        "Double 8",
        "y must have shape (1, C, 3), got [1, 3, 2]",
        "neighbors must be int32 or int64, got CPUFloatType",
        "neighbors (1-based) must be between 0 and 3, got 4",
        "Float 2",
        "Float 24",
        "input must be a floating tensor, got CPUIntType",
        "target must have shape [1, 2, 3], got [1, 3, 2]",
        "reduction must be mean, sum or none, got max",
    ]
