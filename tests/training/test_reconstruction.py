from unittest import mock

import matplotlib.image
import pytest
import torch
from support.cli import TINY_SHAPES, refusal, train

from layerzoo import load_model
from layerzoo.callbacks import Previews, previews
from layerzoo.models import DGCNN, PointNet2, PointNeXt, Stack
from layerzoo.tasks import Reconstruction
from layerzoo.tasks.reconstruction import f_score

TINY = ("experiment=autoencoder", *TINY_SHAPES, "model.widths=[8]", "model.embedding=16")


@pytest.mark.slow
@pytest.mark.parametrize("loss", ["chamfer", "sinkhorn"])
def test_an_autoencoder_learns(tmp_path, loss):
    options = (*TINY, f"loss={loss}", "model.num_points=48", "trainer.max_epochs=16")
    untrained = train(tmp_path / "untrained", *options, "optimizer.lr=0", "trainer.max_epochs=1")
    scores = train(tmp_path / "run", *options)["test"]
    assert scores["samples"] == 11
    assert scores["loss"] < 0.8 * untrained["test"]["loss"]
    assert scores["chamfer"] < 0.8 * untrained["test"]["chamfer"]
    assert 0 <= scores["f_score"] <= 1
    assert (scores["loss"] == pytest.approx(scores["chamfer"])) == (loss == "chamfer")

    red, _, blue, _ = matplotlib.image.imread(tmp_path / "run/reconstructions.png").T
    assert (blue > red + 0.2).sum() > 11 * 32 and (red > blue + 0.2).sum() > 11 * 48
    model = load_model(tmp_path / "run/checkpoints/last.ckpt")
    assert model(torch.rand(2, 32, 3)).shape == (2, 48, 3)


@pytest.mark.parametrize(
    ("overrides", "loss", "task"),
    [
        (("experiment=autoencoder", "loss=cross_entropy"), "cross_entropy", "reconstruction"),
        (("experiment=autoencoder", "loss=quadratic"), "quadratic", "reconstruction"),
        (("loss=chamfer",), "chamfer", "classification"),
        (("loss=sinkhorn",), "sinkhorn", "classification"),
    ],
)
def test_a_loss_for_another_task_is_refused_by_name(tmp_path, overrides, loss, task):
    message = refusal("train", f"output_dir={tmp_path / 'run'}", *TINY_SHAPES, *overrides)
    assert loss in message and task in message
    assert not (tmp_path / "run/metrics.csv").exists()


@pytest.mark.parametrize("model_class", [Stack, DGCNN, PointNet2, PointNeXt])
def test_every_encoder_takes_the_point_decoder(device, model_class):
    model = model_class(task="reconstruction", num_points=20).to(device)
    with torch.autocast(device.type, torch.bfloat16):
        points = model(torch.rand(2, 32, 3, device=device))
    assert (points.shape, points.dtype) == ((2, 20, 3), torch.float32)
    points.square().sum().backward()
    assert all(parameter.grad is not None for parameter in model.parameters())


def test_f_score(device):
    # The target's diagonal is 100, so points match within 2.
    target = torch.tensor([0.0, 30, 60, 100], device=device).expand(3, 4)
    predicted = torch.tensor([[1.9, 32.1], [10, 20], [0, 100]], device=device)
    on_a_line = torch.tensor([0.6, 0.8, 0], device=device)
    scores = f_score(predicted[..., None] * on_a_line, target[..., None] * on_a_line)
    assert scores.tolist() == pytest.approx([1 / 3, 0, 2 / 3])


@pytest.mark.parametrize("count", [1, 16, 31, 2468])
def test_the_gallery_spreads_over_the_whole_pass(tmp_path, count):
    callback, trainer, task = Previews(tmp_path), mock.Mock(), Reconstruction(torch.nn.Identity())
    callback.on_test_start(trainer, task)
    for batch in torch.arange(count)[:, None, None].split(7):
        callback.on_test_batch_end(trainer, task, {"output": -batch}, batch)
    with mock.patch.object(previews, "_picture", return_value=b"") as picture:
        callback.on_test_end(trainer, task)
    shown = torch.tensor(picture.call_args.args[0])
    assert len(shown) == min(count, 16) and torch.equal(shown[:, 1], -shown[:, 0])
    gaps = shown[:, 0].diff(append=torch.tensor([count]))
    assert 0 < gaps.min() <= gaps.max() <= 1 + count / 8


def test_a_skipped_test_pass_leaves_no_picture(tmp_path):
    assert train(tmp_path, *TINY, "trainer.limit_test_batches=0")["test"] == {}
    assert not (tmp_path / "reconstructions.png").exists()
