"""Forward, backward and fused AdamW for each model, on a batch of 32 objects.

Ours runs as the experiment files train: bfloat16, TF32 and a CUDA graph. A graph's replay allocates
nothing, so the same step without one shows the memory. The plain models use our searches too.
"""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.case import COMPILED, EAGER, Call, Case, Setup
from layerzoo.callbacks.capture import GraphedLoss, LossFunction
from layerzoo.models import DGCNN, PointNet2, PointNeXt, Stack
from layerzoo.ops import cross_entropy
from tests.support.plain_layers import as_plain

MODELS = Stack, DGCNN, PointNet2, PointNeXt


@contextmanager
def matmul_precision(name: str) -> Iterator[None]:
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision(name)
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(before)


class Step:
    """Trains its own copy of a model.

    `mode` is eager, graph, callables (`make_graphed_callables`), compile or reduce-overhead.
    """

    def __init__(
        self, model: nn.Module, points: Tensor, *, plain: bool, bfloat16: bool, mode: str = "eager"
    ) -> None:
        self.model = as_plain(model) if plain else copy.deepcopy(model)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), fused=True)
        self.batch = points, torch.randint(40, points.shape[:1], device=points.device)
        self.autocast = partial(
            torch.autocast, points.device.type, torch.bfloat16, bfloat16, cache_enabled=False
        )
        criterion = F.cross_entropy if plain else cross_entropy
        self.loss: LossFunction = lambda x, labels: (criterion(self.model(x), labels),)
        self.needs_graph = mode == "graph"
        self.needs_callables = mode == "callables"
        if mode in ("compile", "reduce-overhead"):
            torch.compiler.reset()
            self.model.compile(dynamic=False, mode=None if mode == "compile" else mode)

    @matmul_precision("high")
    def __call__(self) -> None:
        with self.autocast():
            if self.needs_callables:
                torch.cuda.make_graphed_callables(self.model, self.batch[:1])
                self.needs_callables = False
            if self.needs_graph:
                self.loss = GraphedLoss(self.loss, self.model, *self.batch, differentiable=False)
                self.needs_graph = False
            (loss,) = self.loss(*self.batch)
        self.optimizer.zero_grad()
        if isinstance(self.loss, GraphedLoss):
            self.loss.hand_over()
        else:
            loss.backward()
        self.optimizer.step()


def check_against_plain(model: nn.Module, points: Tensor) -> None:
    """Compares the encoders, which have no dropout. Rounding may swap a few far neighbours.

    TF32 would swap many in DGCNN's graphs of features, and each graph depends on those before it.
    """
    ours, plain = copy.deepcopy(model), as_plain(model)
    with torch.no_grad(), matmul_precision("highest"):
        found, expected = (
            m.get_submodule("encoder")(points[:4])[-1].features for m in (ours, plain)
        )
    error = (found - expected).norm() / expected.norm()
    assert error < 0.02, f"the features differ by {error:.1%}"


def cases(setup: Setup) -> Iterator[Case]:
    on_gpu = setup.device.type == "cuda"
    points = setup.clouds("objects")[: 32 if on_gpu else 4]
    for model_class in MODELS:
        model = model_class(40).to(setup.device)
        ours, plain = (partial(Step, model, points, plain=plain) for plain in (False, True))
        rivals: dict[str, Callable[[], Call]] = {EAGER: partial(plain, bfloat16=False)}
        if on_gpu:
            rivals[f"{EAGER} bf16"] = partial(plain, bfloat16=True)
            rivals[COMPILED] = partial(plain, bfloat16=True, mode="compile")
        yield Case(
            f"{model_class.__name__} training step",
            f"{len(points)} objects",
            ours(bfloat16=on_gpu, mode="graph" if on_gpu else "eager"),
            partial(check_against_plain, model, points),
            rivals,
            {"ours without a graph": ours(bfloat16=True)} if on_gpu else {},
        )
