"""What must hold for a run to go on from its last checkpoint."""

import re
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from layerzoo.errors import UserError
from layerzoo.runner.run_folder import Config, flatten, moved_to, upgraded

if TYPE_CHECKING:
    from layerzoo.checkpoint import Checkpoint, Description

# A checkpoint's weights, optimizer state and best score belong to these.
_FIXED = re.compile(
    r"(seed|task|monitor|monitor_mode|model|layer|loss|optimizer|scheduler|data\._target_)(\.|$)"
)
# The keys of a data source, also one of the user's own, that say which samples are in which set.
_MOVES_A_SPLIT = re.compile(
    r"data\.(\w+_)?(train|val|validation|test|split|fold|holdout|fraction|seed|area|sequence)s?"
    r"(_\w+)?(\.|$)"
)


def is_fixed(key: str) -> bool:
    moves = _MOVES_A_SPLIT.match(key) and not key.endswith(("batch_size", "workers"))
    return bool(_FIXED.match(key) or moves)


def keep_fixed_settings(
    stored: dict[str, Any], now: dict[str, Any], is_given: Callable[[str], bool], prefix: str = ""
) -> list[str]:
    """Put back into `now` what only a changed default has moved. Returns those keys."""
    kept = []
    for name in {**stored, **now}:
        key, before, after = f"{prefix}{name}", stored.get(name), now.get(name)
        if is_given(key) or before == after:
            continue
        if isinstance(before, dict) and isinstance(after, dict):
            kept += keep_fixed_settings(before, after, is_given, f"{key}.")
        elif is_fixed(key):
            kept.append(key)
            now[name] = before
            if name not in stored:
                del now[name]
    return kept


def check_same_settings(checkpoint: "Checkpoint", config: Config) -> None:
    """Against the checkpoint's own copy of the config, since config.yaml can be edited."""
    stored = moved_to(config["output_dir"], upgraded(checkpoint.description.config))
    before, now = flatten(stored), flatten(config)
    adjustable = _follows_config(stored) and _follows_config(config)
    # Such a scheduler takes its length back from the checkpoint, and can't step beyond it.
    # `ResumeExactly` misses a length that was given, and refuses only after loggers have written.
    has_an_end = any("total_steps" in state for state in checkpoint.contents["lr_schedulers"])
    lengths = ("trainer.max_epochs", "trainer.max_steps") if has_an_end else ()
    for key in {**before, **now}:
        free = adjustable and key.startswith("scheduler.") and key != "scheduler.interval"
        if (key in lengths or (is_fixed(key) and not free)) and before.get(key) != now.get(key):
            raise UserError(
                f"The run was trained with {key}={before.get(key)!r}, and can't go on with "
                f"{now.get(key)!r}. To change it, start a new run with init_from={checkpoint.path}."
            )


def check_same_data(checkpoint: "Checkpoint", now: "Description") -> None:
    before = checkpoint.description
    if (before.class_names, before.in_features) != (now.class_names, now.in_features):
        raise UserError(
            f"The data's classes or features have changed since {checkpoint.path} was saved. "
            f"Start a new run with init_from={checkpoint.path}."
        )


def resume_note(checkpoint: "Checkpoint", config: Config) -> str:
    done, planned = checkpoint.contents["epoch"] + 1, config["trainer"].get("max_epochs")
    changed = planned != checkpoint.description.config["trainer"].get("max_epochs")
    if changed and planned is not None and 0 <= planned < done:  # a callback may add an epoch
        raise UserError(f"trainer.max_epochs={planned}, but the run has done {done}. Raise it.")
    note = f"Resuming after epoch {done}."
    if changed and _follows_config(config) and config["scheduler"].get("epochs") is None:
        note += f" From here the learning rate follows the schedule for {planned} epochs."
    return note


def _follows_config(config: Config) -> bool:
    """Other schedulers take their settings back from the checkpoint."""
    return config["scheduler"].get("_target_") == "layerzoo.tasks.Cosine"
