"""The models in a loop of the user's own: each way to run a training step, and one cloud's labels.

A step is timed beside the same step as one CUDA graph, which leaves only the GPU's own time.
"""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor, nn

from benchmarks.case import EAGER, Call, Case, Setup
from benchmarks.cases.training_step import MODELS, Step, check_against_plain, matmul_precision
from tests.support.plain_layers import as_plain

WAYS = {
    "eager": "eager",
    "make_graphed_callables": "callables",
    "compiled, reduce-overhead": "reduce-overhead",
}


def classify(model: nn.Module, points: Tensor) -> Call:
    model.eval()
    return matmul_precision("high")(torch.no_grad()(lambda: model(points)))


def cases(setup: Setup) -> Iterator[Case]:
    if setup.device.type != "cuda":
        return
    points = setup.clouds("objects")
    for model_class in MODELS:
        name, model = model_class.__name__, model_class(40).to(setup.device)
        check = partial(check_against_plain, model, points)
        step = partial(Step, model, points, plain=False, bfloat16=True)
        for way, mode in WAYS.items():
            graph = {"one CUDA graph": step(mode="graph")}
            yield Case(f"{name} step, {way}", "objects", step(mode=mode), check, {}, graph, True)
        rivals = {EAGER: partial(classify, as_plain(model), points[:1])}
        yield Case(f"{name} in eval mode", "1 object", classify(model, points[:1]), check, rivals)
