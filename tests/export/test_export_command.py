"""`layerzoo export`, and the manual's ways to run what it writes."""

import json
import os
import shutil
import subprocess
from functools import partial

import numpy as np
import pytest
import torch
from support.cli import refusal, run_cli
from support.cmake import skip_unless_cmake_finds_libtorch, with_own_tools
from support.guide import ROOT, blocks
from support.scene_networks import NARROW, packed_batch
from support.twins import unsettle
from torch.testing import assert_close

from layerzoo import models, nn, save_model
from layerzoo.errors import UserError
from layerzoo.inference.export import Inputs, export_model

PAGE = "docs/deployment.md"
NAMES = ["cup", 'stühle "2"', "a\\b"]
ZOO = {
    "stack": partial(models.Stack, 3, widths=[8], embedding=8),
    "neighbor_pool": partial(models.Stack, 3, widths=[8], embedding=8, layer=nn.NeighborPool),
    "cupy_pool": partial(models.Stack, 3, widths=[8], embedding=8, layer=nn.CupyPool),
    "dgcnn": partial(models.DGCNN, 3, widths=[12, 8], embedding=8, k=6),
    "pointnet2": partial(models.PointNet2, 3, widths=[[8, 8], [8]], global_widths=[8]),
    "pointnext": partial(models.PointNeXt, 3, width=8, strides=[2, 2]),
    **NARROW,
}
FORMS = {"onnx": ["model.onnx"], "program": ["model.pt2"], "aoti": ["model.pt2", "--aoti"]}


def saved(folder, name, **options):
    model = unsettle(ZOO[name](**options)).eval()
    save_model(model, folder / "model.ckpt", class_names=NAMES, preprocessing={"num_points": 64})
    return model


def export(folder, form, *options):
    if form == "onnx":
        pytest.importorskip("onnxruntime", reason='needs the "onnx" extra')
    name, *flags = FORMS[form]
    outcome = run_cli("export", folder / "model.ckpt", "--out", folder / name, *flags, *options)
    assert outcome.status == 0, outcome.err
    return outcome.out


@pytest.mark.slow
def test_the_manual_runs_an_onnx_file_and_a_program(tmp_path, monkeypatch):
    model = saved(tmp_path, "stack")
    assert "takes points (B, N, 3)" in export(tmp_path, "onnx")
    export(tmp_path, "program")
    monkeypatch.chdir(tmp_path)
    exec("\n".join(blocks("python", PAGE)), found := {})
    expected = model(torch.from_numpy(found["points"])).detach()
    assert_close((torch.from_numpy(found["logits"]), found["scores"]), (expected, expected))
    assert found["names"] == json.loads(found["metadata"]["layerzoo.class_names"]) == NAMES
    assert found["session"].get_inputs()[0].shape == ["B", "N", 3]
    assert sorted(os.listdir()) == ["model.ckpt", "model.onnx", "model.pt2"]
    assert str(ROOT).encode() not in (tmp_path / "model.onnx").read_bytes()
    onnx = pytest.importorskip("onnx")
    stored = onnx.load("model.onnx")
    onnx.checker.check_model(stored)
    assert [opset.domain for opset in stored.opset_import] == [""] and not stored.functions


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("cmake"), reason="needs CMake")
def test_a_program_without_python_runs_a_package(tmp_path, device):
    if torch.version.cuda:
        (tmp_path / "bare").mkdir()
        skip_unless_cmake_finds_libtorch(tmp_path / "bare")
    model = saved(tmp_path, "pointnext", in_features=2)
    export(tmp_path, "aoti", "--device", device.type)
    cloud = torch.rand(150, 5)
    np.savetxt(tmp_path / "cloud.txt", cloud)
    for name in ("examples", "csrc"):
        (tmp_path / name).symlink_to(ROOT / name)
    run = partial(
        subprocess.run, cwd=tmp_path, env=with_own_tools(), capture_output=True, text=True
    )
    done = run(["sh", "-ec", blocks("sh", PAGE)[-1]])
    assert done.returncode == 0, done.stdout + done.stderr
    logits = torch.tensor([float(word) for word in done.stdout.splitlines()[-1].split()])
    assert_close(logits, model(*cloud[None].split([3, 2], dim=2))[0], rtol=1e-4, atol=1e-5)

    assert "python" not in [word[3:9] for word in run(["ldd", "build/predict"]).stdout.split()]
    assert "lines of 5 numbers" in run(["build/predict", "model.pt2"], input="1,2,3,4,5").stderr
    shutil.rmtree(tmp_path / "layerzoo-kernels")
    assert "Copy the folder" in run(["build/predict", "model.pt2"], input="").stderr


@pytest.mark.slow
def test_a_scene_network_takes_packed_clouds(tmp_path):
    model = saved(tmp_path, "litept")
    assert "points (P, 3), features (P, 2), offsets (B + 1)" in export(tmp_path, "program")
    points, features, offsets = packed_batch([70, 0, 1, 200])
    found = torch.export.load(tmp_path / "model.pt2").module()(points, features.float(), offsets)
    assert_close(found, model(points, features.float(), offsets))


@pytest.mark.slow
@pytest.mark.parametrize("branch", [{}, {"point_width": 4}, {"point_width": 4, "late_features": 1}])
def test_sparse_convolutions_of_every_kind_run_in_onnx(tmp_path, branch):
    one_stage = {"widths": [6, 12], "depths": [1], "decoder_widths": [6], "decoder_depths": [1]}
    model = saved(tmp_path, "spunet", **branch, **one_stage)
    export(tmp_path, "onnx")
    points, features, offsets = packed_batch([70, 0, 1, 200])
    given = {"points": points, "features": features.float(), "offsets": offsets}
    session = pytest.importorskip("onnxruntime").InferenceSession(tmp_path / "model.onnx")
    (found,) = session.run(None, {name: tensor.numpy() for name, tensor in given.items()})
    assert_close(torch.from_numpy(found), model(**given))


@pytest.mark.slow
def test_a_point_network_takes_padded_clouds_however_it_was_trained(tmp_path):
    save_model(ZOO["dgcnn"](), tmp_path / "model.ckpt", preprocessing={"packed": True})
    assert "takes points (B, N, 3)" in export(tmp_path, "program")


@pytest.mark.slow
def test_onnx_says_why_it_takes_no_packed_search(tmp_path):
    pytest.importorskip("onnxruntime", reason='needs the "onnx" extra')
    with pytest.raises(UserError, match="search_rows, which has no form in ONNX"):
        export_model(ZOO["stack"](), Inputs(0, 16, True), tmp_path / "a.onnx", "onnx_file", {})


@pytest.mark.exhaustive
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("task", ["classification", "segmentation"])
@pytest.mark.parametrize("name", ZOO)
def test_every_network_passes_the_check_in_every_form(tmp_path, name, task, form):
    saved(tmp_path, name, task=task, in_features=2)
    assert "matches the model" in export(tmp_path, form)


class Formula(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, points):
        return {"output": self.function(points)}


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x + torch.rand_like(x), "differs from the checkpoint's by"),
        (lambda x: x / 0, "not finite"),
        (lambda x: x if x.shape[1] < 5000 else -x, "holds only while N < 5000"),
        (lambda x: x if x.shape[0] != 1 else -x, r"shape \(1, 33, 3\), the exported model fails"),
        (lambda x: x if x.sum() > 0 else -x, "can't trace the model"),
    ],
)
def test_a_model_that_a_trace_would_change_leaves_the_old_file(tmp_path, function, message):
    out = tmp_path / "model.pt2"
    out.write_text("old")
    with pytest.raises(UserError, match=message):
        export_model(Formula(function), Inputs(0, 16), out, "program", {})
    assert out.read_text() == "old" and os.listdir(tmp_path) == ["model.pt2"]


def test_a_lower_limit_on_the_points_is_reported(tmp_path):
    model = Formula(lambda x: x if x.shape[1] > 300 else -x)
    exported = export_model(model, Inputs(0, 16), tmp_path / "model.pt2", "program", {})
    assert exported.fewest_points == 301


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--out", "model.pt"], "ends in .onnx or .pt2"),
        (["--out", "model.onnx", "--aoti"], "--aoti writes a .pt2"),
        (["--out", "model.pt2", "--device", "gpu"], "--device must be"),
        (["--out", "model.pt2", "--device", "cuda:99"], "There is no cuda:99"),
        (["--out", "link.pt2"], "is the checkpoint itself"),
        (["--out", "model.ckpt/model.pt2"], "Can't write model.ckpt/model.pt2"),
    ],
)
def test_mistakes_are_named(tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    saved(tmp_path, "stack")
    os.symlink("model.ckpt", "link.pt2")
    assert message in refusal("export", "model.ckpt", *arguments)
