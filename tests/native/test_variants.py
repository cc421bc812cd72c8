"""What the convolution's first use compiles, in processes that find no library in their cache."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from layerzoo.native import build, recipe, sources, targets, variants

START = """
import os, sys, torch
from layerzoo import cli, ops
from layerzoo.native import build

def convolve(dtype):
    features = torch.tensor([[1.0], [2.0]], dtype=dtype, device=sys.argv[1])
    weight = features.new_tensor([[[3.0]], [[5.0]]]).requires_grad_()
    out = ops.convolve_neighbors(features, torch.tensor([[0, 1]], device=sys.argv[1]), weight)
    assert out.item() == 13
    return out, weight

def variants():
    paths = (build.cache_folder() / "libraries").glob("convolve_neighbors.*")
    return {path.name.split("-")[0].removeprefix("convolve_neighbors.") for path in paths}
"""

ONE_BY_ONE = """
forward, backward = ("forward", "weight_gradient") if sys.argv[1] == "cuda" else ("cpu", "cpu")
out, weight = convolve(torch.float16)
assert variants() == {f"{forward}.float16"}
out.backward()
assert weight.grad.flatten().tolist() == [1, 2]
assert variants() == {f"{forward}.float16", f"{backward}.float16"}

cache, os.environ["LAYERZOO_CACHE"] = os.environ["LAYERZOO_CACHE"], sys.executable
try:
    convolve(torch.float64)
    raise SystemExit("float64 ran on another dtype's kernel")
except RuntimeError as error:
    assert "set LAYERZOO_CACHE to a writable folder" in str(error)
os.environ["LAYERZOO_CACHE"] = cache
convolve(torch.float64)
assert variants() == {f"{forward}.float16", f"{backward}.float16", f"{forward}.float64"}
"""

BUILT_AHEAD = """
assert cli.main(["build", "convolve_neighbors", "--device", sys.argv[1]]) == 0
for dtype in (torch.float16, torch.float64):
    convolve(dtype)[0].backward()
assert not variants()
"""


def run(code, device):
    """Shares the real cache's objects, which must lie on the same file system, to save time."""
    (objects := build.cache_folder() / "objects").mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=objects.parent) as cache:
        Path(cache, "objects").symlink_to(objects)
        environment = os.environ | {"LAYERZOO_CACHE": cache, "LAYERZOO_PREBUILT": ""}
        command = [sys.executable, "-c", START + code, device.type]
        result = subprocess.run(command, env=environment, stderr=subprocess.PIPE, text=True)
    assert result.returncode == 0, result.stderr


@pytest.mark.slow
def test_a_first_use_builds_its_own_kernel_and_dtype_and_survives_a_failure(device):
    run(ONE_BY_ONE, device)


@pytest.mark.slow
def test_a_library_that_was_built_ahead_needs_nothing_more(device):
    run(BUILT_AHEAD, device)


def test_the_linear_maps_link_none_of_the_convolutions_kernels():
    assert {unit.path.split("/")[0] for unit in sources.units_of("linear", "cuda")} == {"linear"}


def test_a_residual_pair_shares_the_convolutions_objects():
    target = targets.runnable_cpu_targets()[0]
    wholes = [recipe.make_recipe(name, target) for name in ("residual_pair", "convolve_neighbors")]
    for kernel in ("convolve_neighbors", "weight_gradient"):
        ours, theirs = (variants.variant_of(whole, kernel, 0).compilations for whole in wholes)
        assert [part.file_name for part in ours] == [part.file_name for part in theirs]
