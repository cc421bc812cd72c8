"""`init_from`: a new run that starts from another's weights."""

from torch import nn

from layerzoo.checkpoint import Description, read_checkpoint
from layerzoo.errors import UserError


def start_from(path: str, model: nn.Module, now: Description) -> str:
    """Load the weights that match, and say which were skipped."""
    checkpoint = read_checkpoint(path)
    before = checkpoint.description
    stored, own = checkpoint.weights(), model.state_dict()
    new_head: str | None
    if before.task != now.task:
        new_head, reason = "head.", "the task differs"
    elif before.class_names != now.class_names:
        new_head, reason = _output_layer(model, len(now.class_names)), "the classes differ"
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
    if not matching.keys() & dict(model.named_parameters()).keys():
        choices = before.config.get("choices", {})
        raise UserError(
            f"No weight in {checkpoint.path} fits this model. It was trained with "
            f"model={choices.get('model')} layer={choices.get('layer') or 'null'}; choose the same."
        )
    model.load_state_dict(matching, strict=False)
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
