import pytest
import torch
from support.cli import QUICK, TINY_SHAPES, refusal, run_cli, train
from support.runs import TINY, assert_same_weights, history, weights

from layerzoo.callbacks.capture import GraphedGradients, GraphedLoss

pytestmark = pytest.mark.cuda
GPU = "trainer.accelerator=gpu"


def test_replay_gives_eager_gradients_and_other_shapes_run_eagerly():
    module = torch.nn.ModuleList([torch.nn.Linear(4, 3), torch.nn.Linear(1, 1)]).cuda()

    def function(x):
        return (module[0](x).square().mean(),)

    graphed = GraphedLoss(function, module, torch.zeros(5, 4, device="cuda"))
    inputs = [torch.randn(rows, 4, device="cuda") for rows in (5, 5, 2)]
    for x in inputs:
        (graphed(x)[0] / 3).backward()
    total = sum(function(x)[0] for x in inputs) / 3
    for parameter in module[0].parameters():
        [expected] = torch.autograd.grad(total, parameter, retain_graph=True)
        torch.testing.assert_close(parameter.grad, expected)
    assert module[1].weight.grad is None


def test_a_gradient_that_two_parameters_share_is_clipped_once():
    pair = torch.nn.ParameterList([torch.zeros(2), torch.zeros(2)]).cuda()
    graphed = GraphedGradients(
        lambda x: (((pair[0] + pair[1]) * x).sum(),),
        pair,
        torch.zeros(2, device="cuda"),
        clip=lambda parameters: torch.nn.utils.clip_grad_norm_(parameters, 50**0.5 / 10),
    )
    graphed(torch.tensor([3.0, 4.0], device="cuda"))
    graphed.hand_over()
    for parameter in pair:
        torch.testing.assert_close(parameter.grad.cpu(), torch.tensor([0.3, 0.4]))


@pytest.mark.parametrize("batches", [1, 2])
@pytest.mark.parametrize("model", [TINY, TINY_SHAPES], ids=["mlp", "stack"])
def test_graphs_change_no_weight(tmp_path, model, batches):
    run = *model, GPU, "trainer.max_epochs=2", "trainer.deterministic=true", "optimizer=sgd"
    run = *run, f"trainer.accumulate_grad_batches={batches}", "data.val_fraction=0.2"
    run = *run, "trainer.gradient_clip_val=0.5"
    train(tmp_path / "eager", *run, "trainer.cuda_graphs=false")
    train(tmp_path / "graphed", *run, "trainer.cuda_graphs=true")
    torch.testing.assert_close(weights(tmp_path / "eager"), weights(tmp_path / "graphed"))


def test_fast_settings_resume_bit_for_bit(tmp_path):
    run = *TINY_SHAPES, GPU, "trainer=fast", "trainer.deterministic=true", "scheduler.epochs=4"
    run = *run, "trainer.gradient_clip_val=1"
    assert train(tmp_path / "whole", *run, "trainer.max_epochs=4")["backend"] == "cuda"
    train(tmp_path / "cut", *run, "trainer.max_epochs=2")
    assert run_cli("train", f"resume={tmp_path / 'cut'}", "trainer.max_epochs=4").status == 0
    assert_same_weights(tmp_path / "whole", tmp_path / "cut")
    on_cpu = f"resume={tmp_path / 'cut'}", "trainer.max_epochs=5", "trainer.accelerator=cpu"
    assert run_cli("train", *on_cpu).status == 0 and len(history(tmp_path / "cut")) == 5


@pytest.mark.parametrize("precision", ["16-mixed", "bf16-mixed"])
def test_mixed_precision_with_clipping_learns(tmp_path, precision):
    run = *TINY, GPU, "trainer=fast", f"trainer.precision={precision}", "trainer.max_epochs=4"
    run = *run, "trainer.gradient_clip_val=1", "optimizer.lr=0.03", "data.train_size=120"
    assert (
        train(tmp_path, *run, "data.streamed=true", "data.num_workers=1")["test"]["accuracy"] > 0.6
    )


def test_a_step_that_cannot_be_captured_names_the_switch(tmp_path, monkeypatch):
    monkeypatch.setenv("FAULT", "read_back@1")
    run = "train", *QUICK, *TINY, GPU, "trainer=fast", f"output_dir={tmp_path}"
    # As a sweep, for a process of its own: a failed capture leaves the CUDA generator unusable.
    assert "trainer.cuda_graphs=false" in refusal(*run, "--multirun")
