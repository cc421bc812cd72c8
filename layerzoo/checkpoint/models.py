"""A bare model into a checkpoint, and out of one."""

import os
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from layerzoo.checkpoint.format import Description, read_checkpoint, write_checkpoint


def load_model(
    checkpoint: str | os.PathLike[str],
    *,
    trust: Collection[str] = (),
    model: nn.Module | None = None,
) -> nn.Module:
    """The bare model of a checkpoint, on the CPU and in eval mode.

    Only layerzoo's and torch.nn's module classes are built. Name the packages or modules that
    hold classes of your own in `trust`, or hand in a `model` to receive the weights.
    """
    stored = read_checkpoint(checkpoint)
    if model is None:
        return stored.model(trust)
    stored.restore(unwrapped(model))
    return model.eval()


def save_model(
    model: nn.Module,
    path: str | os.PathLike[str],
    *,
    class_names: Sequence[str] = (),
    preprocessing: Mapping[str, Any] | None = None,
) -> None:
    """Write a checkpoint that `load_model`, `evaluate` and `predict` take, from any loop.

    `preprocessing` is that of the `Splits` or the `CloudDataModule` that the model was trained on.
    """
    model = unwrapped(model)
    description = describe_model(model, class_names=class_names, preprocessing=preprocessing)
    weights = {f"model.{name}": value for name, value in model.state_dict().items()}
    contents = {"state_dict": weights, "layerzoo": description.stored()}
    write_checkpoint(Path(path).expanduser(), contents)


def describe_model(
    model: nn.Module,
    *,
    task: str | None = None,
    class_names: Sequence[str] = (),
    preprocessing: Mapping[str, Any] | None = None,
) -> Description:
    """From the arguments that the model has recorded, if it is one of layerzoo's."""
    spec = dict(getattr(unwrapped(model), "recorded_arguments", None) or {})
    layer = spec.pop("layer", None)
    names = [str(name) for name in class_names]
    task = task or spec.get("task", "classification")
    if task in ("classification", "segmentation"):
        names = names or [str(number) for number in range(spec.get("num_classes", 0))]
        classes = spec.get("num_classes", len(names))
        if classes != len(names):
            raise ValueError(f"class_names has {len(names)} names, for {classes} classes")
    return Description(
        task=task,
        model=spec or None,
        layer=layer and {key: value for key, value in layer.items() if key != "_partial_"},
        loss=None,
        class_names=names,
        in_features=spec.get("in_features", 0),
        preprocessing=dict(preprocessing or {}),
        config={},
    )


def unwrapped(model: nn.Module) -> nn.Module:
    """The module inside DDP and `torch.compile`, whose wrappers prefix the weights' names."""
    while True:
        if isinstance(model, DistributedDataParallel | nn.DataParallel):
            model = model.module
        elif (inner := dict(model.named_children()).get("_orig_mod")) is not None:
            model = inner
        else:
            return model
