"""The score that picks the best checkpoint and goes to a sweeper."""

import re
from dataclasses import dataclass

from layerzoo.errors import UserError
from layerzoo.runner.run_folder import Config

_MODES = {
    "min": re.compile(r"loss|error|distance|chamfer|mae|mse|emd"),
    "max": re.compile(r"acc|iou|f_score|f1|precision|recall"),
}


@dataclass(frozen=True)
class Monitor:
    name: str
    mode: str
    required: bool = True
    """False for the guess at what a LightningModule of the user's own logs."""

    @property
    def in_training(self) -> bool:
        return self.name.startswith("train")


def monitor_of(config: Config, task: type | None) -> Monitor:
    """`task` supplies the default."""
    name, mode = config["monitor"], config["monitor_mode"]
    if name is None:
        default = getattr(task, "monitor", None)
        mode = mode or getattr(task, "monitor_mode", "min")
        return Monitor(default or "val/loss", mode, required=default is not None)
    if name.startswith(("test/", "test_")):
        raise UserError(f"monitor={name} would choose by the test set. Use val{name[4:]}.")
    return Monitor(name, mode or mode_of(name))


def mode_of(name: str) -> str:
    modes = [mode for mode, words in _MODES.items() if words.search(name.lower())]
    if len(modes) != 1:
        raise UserError(f"Say whether {name} should rise or fall: monitor_mode=max or min.")
    return modes[0]
