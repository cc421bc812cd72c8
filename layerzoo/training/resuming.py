"""What must hold for a run to go on from its last checkpoint."""

import re

from layerzoo.checkpoint import Checkpoint
from layerzoo.errors import UserError
from layerzoo.training.run_folder import Config, flatten
from layerzoo.training.task import Task

# A checkpoint's weights and optimizer state belong to these.
_FIXED = re.compile(
    r"(seed|task|model|layer|loss|optimizer|scheduler|data\.(_target_|val_fraction|split_seed))"
    r"(\.|$)"
)


def check_same_settings(checkpoint: Checkpoint, config: Config) -> None:
    """Against the checkpoint's own copy of the config, since config.yaml can be edited."""
    stored = checkpoint.description.config
    before, now = flatten(stored), flatten(config)
    adjustable = _follows_config(stored) and _follows_config(config)
    for key in {**before, **now}:
        fixed = _FIXED.match(key) and not (adjustable and key.startswith("scheduler."))
        if fixed and before.get(key) != now.get(key):
            raise UserError(
                f"The run was trained with {key}={before.get(key)!r}, and can't go on with "
                f"{now.get(key)!r}. To change it, start a new run with init_from={checkpoint.path}."
            )


def check_same_model(checkpoint: Checkpoint, task: Task) -> None:
    before, now = checkpoint.description, task.description
    if (before.class_names, before.in_features) != (now.class_names, now.in_features):
        raise UserError(
            f"The data's classes or features have changed since {checkpoint.path} was saved. "
            f"Start a new run with init_from={checkpoint.path}."
        )
    checkpoint.restore(task.model)


def resume_note(checkpoint: Checkpoint, config: Config) -> str:
    done, planned = checkpoint.contents["epoch"] + 1, config["trainer"].get("max_epochs")
    if planned is not None and 0 <= planned < done:
        raise UserError(f"trainer.max_epochs={planned}, but the run has done {done}. Raise it.")
    note = f"Resuming after epoch {done}."
    changed = planned != checkpoint.description.config["trainer"].get("max_epochs")
    if changed and _follows_config(config) and config["scheduler"].get("epochs") is None:
        note += f" From here the learning rate follows the schedule for {planned} epochs."
    return note


def _follows_config(config: Config) -> bool:
    """Other schedulers take their settings back from the checkpoint."""
    return config["scheduler"].get("_target_") == "layerzoo.training.optimization.Cosine"
