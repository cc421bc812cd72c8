"""The score that picks the best checkpoint and goes to a sweeper."""

from dataclasses import dataclass

from layerzoo.errors import UserError
from layerzoo.runner.run_folder import Config
from layerzoo.scores import mode_of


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
    default = getattr(task, "monitor", None)
    name, mode = config["monitor"] or default or "val/loss", config["monitor_mode"]
    if name.startswith(("test/", "test_")):
        raise UserError(f"monitor={name} would choose by the test set. Use val{name[4:]}.")
    if not config["monitor"] or name == default:
        mode = mode or getattr(task, "monitor_mode", None)
    return Monitor(name, mode or mode_of(name), required=bool(config["monitor"] or default))
