from unittest import mock

import pytest
import torch
from lightning.pytorch import Callback, Trainer
from support.cli import QUICK, TINY_SHAPES, refusal, run_cli, train
from support.own_lightning import Penalised
from support.runs import TINY, assert_same_weights, history, weights
from support.training_parts import load_blobs

from layerzoo.callbacks import EMA, CudaGraphs, cuda_graphs
from layerzoo.callbacks.capture import GraphedLoss
from layerzoo.data import CloudDataModule, Rotate
from layerzoo.tasks import Classification

pytestmark = pytest.mark.cuda
GPU = "trainer.accelerator=gpu"


@pytest.fixture
def capture():
    with mock.patch.object(cuda_graphs, "_capture", wraps=cuda_graphs._capture) as spy:
        yield spy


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
    graphed = GraphedLoss(
        lambda x: (((pair[0] + pair[1]) * x).sum(),),
        pair,
        torch.zeros(2, device="cuda"),
        differentiable=False,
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


@pytest.mark.parametrize("precision", ["16-mixed", "bf16-mixed", "auto-16 optimizer.fused=true"])
def test_mixed_precision_with_clipping_learns(tmp_path, precision):
    run = *TINY, GPU, "trainer=fast", *f"trainer.precision={precision}".split()
    run = *run, "trainer.max_epochs=4"
    run = *run, "trainer.gradient_clip_val=1", "optimizer.lr=0.03", "data.train_size=120"
    assert (
        train(tmp_path, *run, "data.streamed=true", "data.num_workers=1")["test"]["accuracy"] > 0.6
    )


def test_a_step_that_cannot_be_captured_names_the_switch(tmp_path, monkeypatch):
    monkeypatch.setenv("FAULT", "read_back@1")
    run = "train", *QUICK, *TINY, GPU, "trainer=fast", f"output_dir={tmp_path}"
    # As a sweep, for a process of its own: a failed capture leaves the CUDA generator unusable.
    assert "trainer.cuda_graphs=false" in refusal(*run, "--multirun")


class ForbidsWaiting(Callback):
    """From an epoch's second step to its fourth."""

    def on_train_batch_start(self, trainer, task, batch, index):
        torch.cuda.set_sync_debug_mode("error" if 1 <= index < 3 else "default")


def test_a_step_that_logs_nothing_does_not_wait_for_the_device(tmp_path):
    guard = f"callbacks.guard._target_={__name__}.ForbidsWaiting"
    try:
        train(tmp_path, *TINY_SHAPES, GPU, "trainer=fast", guard)
    finally:
        torch.cuda.set_sync_debug_mode("default")


class Outputs(Callback):
    def on_train_batch_end(self, trainer, task, outputs, batch, index):
        self.replayed = task.current_step != task.step
        self.matches = "sizes" not in outputs or torch.equal(
            outputs["sizes"], batch.points.norm(dim=2)
        )


class ReplacesAWeight(Callback):
    def on_train_epoch_start(self, trainer, task):
        task.model.head.weight.data = task.model.head.weight.data / 2


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_stock_trainer_replays_extra_outputs_and_follows_a_replaced_weight():
    models = []
    for graphs in ([], [CudaGraphs()]):
        torch.manual_seed(0)
        task, spy = Classification(Penalised()), Outputs()
        trainer = Trainer(
            callbacks=[*graphs, EMA(0.5), ReplacesAWeight(), spy],
            max_epochs=2,
            devices=1,
            logger=False,
            enable_checkpointing=False,
            gradient_clip_val=0.1,
        )
        trainer.fit(task, CloudDataModule(load_blobs(8), 8, transforms=[Rotate()]))
        assert (spy.replayed, spy.matches) == (bool(graphs), True)
        models.append(task.state_dict())
    torch.testing.assert_close(*models)


@pytest.mark.parametrize(
    ("run", "graphed"),
    [
        ((*TINY_SHAPES, "callbacks=[ema,early_stopping]", "trainer.max_epochs=2"), True),
        ((*TINY_SHAPES, "trainer.cuda_graphs=false"), False),
        (
            (*TINY_SHAPES, "callbacks.own._target_=lightning.pytorch.callbacks.LambdaCallback"),
            False,
        ),
        (TINY, False),
    ],
)
def test_only_known_models_get_a_graph_unasked(tmp_path, capture, run, graphed):
    train(tmp_path, *run, GPU)
    assert capture.call_count == graphed


@pytest.mark.parametrize(
    "choice",
    [
        "model=dgcnn",
        "model=pointnet2",
        "model=pointnext",
        "layer=edge_conv",
        "layer=neighbor_pool",
        "loss=quadratic",
        "task=regression",
        "task=reconstruction loss=chamfer",
        "task=reconstruction loss=sinkhorn",
    ],
)
def test_what_is_known_to_be_safe_trains_as_it_does_without_a_graph(tmp_path, capture, choice):
    run = *TINY_SHAPES, "data.num_points=128", GPU, "trainer.deterministic=true", *choice.split()
    run = *run, "optimizer=sgd", "optimizer.lr=0.001"
    for graphs in ("false", "auto"):
        train(tmp_path / graphs, *run, f"trainer.cuda_graphs={graphs}")
    assert capture.call_count == 1
    torch.testing.assert_close(weights(tmp_path / "false"), weights(tmp_path / "auto"))
