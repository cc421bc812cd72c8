"""From a config and its data to a task with a model and a loss."""

import torch
from torch import nn

from layerzoo.checkpoint import Checkpoint, Description
from layerzoo.checkpoint.components import Spec, Trust, build_model, factory, locate
from layerzoo.checkpoint.options import check_type, named_parameters
from layerzoo.data.sets import Batch, Splits
from layerzoo.errors import UserError
from layerzoo.training.run_folder import Config
from layerzoo.training.task import Task, task_class

_BALANCING_POWERS = {"balanced": 1.0, "balanced_sqrt": 0.5}


def describe(config: Config, splits: Splits, example: Batch) -> Description:
    """Fill in what the model and the loss need to know of the data."""
    task = splits.task if config["task"] == "auto" else str(config["task"])
    per_point = task_class(task).labels_per_point
    if per_point is not None and per_point != (example.labels.ndim == 2):
        needed = "point" if per_point else "cloud"
        raise UserError(f"task={task} needs a label for each {needed}, which this data lacks.")
    if per_point is not None and len(splits.class_names) < 2:
        raise UserError(
            f"task={task} needs two classes or more, and the data has {splits.class_names}."
        )
    _check_loss_fits(config, task)

    in_features = 0 if example.features is None else example.features.shape[2]
    facts = {"num_classes": len(splits.class_names), "in_features": in_features, "task": task}
    named = named_parameters(locate("model", config["model"]))
    model = dict(config["model"])
    for key, value in facts.items():
        if key in named and model.setdefault(key, value) != value:
            raise UserError(f"model.{key}={model[key]}, but this run needs {value}. Leave it out.")
    if "num_points" in named and model.get("num_points") is None:
        model["num_points"] = example.points.shape[1]
    loss = _with_class_weights(config["loss"], splits)
    return Description(
        task,
        model,
        config["layer"],
        loss,
        splits.class_names,
        in_features,
        splits.preprocessing,
        config,
    )


def build_task(description: Description, trust: Trust = None) -> Task:
    model = build_model(description.model, description.layer, trust)
    if not isinstance(model, nn.Module):
        raise UserError(f"{description.model['_target_']} must build a torch.nn.Module.")
    offered = {"num_classes": len(description.class_names)}
    offered = {key: value for key, value in offered.items() if key not in description.loss}
    loss = factory(
        "loss", description.loss, offered=offered, also=("tasks", "one_hot"), trust=trust
    )()
    if not callable(loss):
        raise UserError(f"{description.loss['_target_']} must build a module that can be called.")
    return task_class(description.task)(model, loss, description)


def start_from(checkpoint: Checkpoint, task: Task) -> str:
    """Load the weights that match, and say which were skipped."""
    before, now = checkpoint.description, task.description
    stored, own = checkpoint.weights(), task.model.state_dict()
    new_head: str | None
    if before.task != now.task:
        new_head, reason = "head.", "the task differs"
    elif before.class_names != now.class_names:
        new_head, reason = _output_layer(task.model, len(now.class_names)), "the classes differ"
    else:
        new_head, reason = None, ""

    skipped: dict[str, list[str]] = {}
    for name, tensor in own.items():
        if new_head is not None and name.startswith(new_head):
            skipped.setdefault(f"new, as {reason}", []).append(name)
        elif name not in stored:
            skipped.setdefault("not in the checkpoint", []).append(name)
        elif stored[name].shape != tensor.shape:
            skipped.setdefault("of another shape", []).append(name)
    left_out = {name for names in skipped.values() for name in names}
    matching = {name: stored[name] for name in own if name not in left_out}
    if not matching.keys() & dict(task.model.named_parameters()).keys():
        choices = before.config.get("choices", {})
        raise UserError(
            f"No weight in {checkpoint.path} fits this model. It was trained with "
            f"model={choices.get('model')} layer={choices.get('layer') or 'null'}; choose the same."
        )
    task.model.load_state_dict(matching, strict=False)
    if unused := [name for name in stored if name not in own]:
        skipped["not in this model"] = unused
    lines = [f"Loaded {len(matching)} of {len(own)} tensors from {checkpoint.path}"]
    for why, names in skipped.items():
        modules = dict.fromkeys(name.rpartition(".")[0] or name for name in names)
        lines.append(f"  skipped ({why}): {', '.join(modules)}")
    return "\n".join(lines)


def _output_layer(model: nn.Module, num_classes: int) -> str | None:
    """The prefix of the last layer that has a weight for each class."""
    names = [name for name, p in model.named_parameters() if p.ndim > 1 and len(p) == num_classes]
    return "".join(names[-1].rpartition(".")[:2]) if names else None


def _check_loss_fits(config: Config, task: str) -> None:
    loss = config["loss"]
    check_type("loss.tasks", loss.get("tasks", []), list[str])
    check_type("loss.one_hot", loss.get("one_hot", False), bool)
    if task not in loss.get("tasks", [task]):
        raise UserError(
            f"loss={config['choices'].get('loss')} is for {' and '.join(loss['tasks'])}, but the "
            f"task is {task}. Choose another loss or task."
        )


def _with_class_weights(loss: Spec, splits: Splits) -> Spec:
    weight, classes = loss.get("weight"), len(splits.class_names)
    if isinstance(weight, list) and len(weight) != classes:
        raise UserError(f"loss.weight has {len(weight)} numbers, for {classes} classes.")
    if isinstance(weight, list) and not all(type(w) in (int, float) and w >= 0 for w in weight):
        raise UserError(f"loss.weight must hold numbers, each 0 or more, got {weight}.")
    if not isinstance(weight, str):
        return loss
    if weight not in _BALANCING_POWERS:
        raise UserError(f"loss.weight must be a list, balanced or balanced_sqrt, got {weight!r}.")
    if splits.class_counts is None:
        raise UserError(f"loss.weight={weight} needs the data source to give class_counts.")
    counts = torch.tensor(splits.class_counts, dtype=torch.float64)
    weights = counts.clamp(min=1) ** -_BALANCING_POWERS[weight]
    weights *= counts.sum() / (weights * counts).sum()  # the average label keeps a weight of 1
    return {**loss, "weight": torch.where(counts > 0, weights, 1.0).tolist()}
