"""From the `logger` section of a config to Lightning's loggers."""

from collections.abc import Sequence
from typing import Any

from lightning.pytorch import Callback
from lightning.pytorch.callbacks import DeviceStatsMonitor, LearningRateMonitor
from lightning.pytorch.loggers import CSVLogger, Logger, TensorBoardLogger, WandbLogger
from lightning.pytorch.utilities import rank_zero_only

from layerzoo.checkpoint.components import Spec, factory, is_switched_off
from layerzoo.errors import UserError
from layerzoo.runner.run_folder import Config, RunFolder


class TensorBoard(TensorBoardLogger):
    """Stays open after the fit, so that the test's scores join the same file of events."""

    @rank_zero_only
    def finalize(self, status: str) -> None:
        self.experiment.flush()
        self.save()


def build_loggers(section: Spec, folder: RunFolder, callbacks: Sequence[Callback]) -> list[Logger]:
    """`section` is one logger, or several by name."""
    named = {f"logger.{name}": spec for name, spec in section.items()}
    specs = {"logger": section} if "_target_" in section else named
    loggers = [_build(key, spec, folder) for key, spec in specs.items()]
    if not any(loggers) and any(
        isinstance(callback, LearningRateMonitor | DeviceStatsMonitor) for callback in callbacks
    ):
        return [CSVLogger(folder.path, name="steps")]
    return [logger for logger in loggers if logger]


def open_loggers(loggers: Sequence[Logger], config: Config) -> None:
    for logger in loggers:
        try:
            # Loggers take any key, and hand the unknown ones to a writer made on first use.
            getattr(logger, "experiment", None)
        except TypeError as error:
            raise UserError(f"logger: {error}.") from error
        logger.log_hyperparams(config)


@rank_zero_only
def close_loggers(loggers: Sequence[Logger], config: Config, scores: dict[str, Any]) -> None:
    """A rank's process ends without the exit handlers that would do this."""
    for logger in loggers:
        if isinstance(logger, TensorBoardLogger):
            logger.log_hyperparams(config, scores)  # it shows them only beside scores
            logger.experiment.close()
        elif isinstance(logger, WandbLogger):
            logger.experiment.finish()


def _build(key: str, spec: Any, folder: RunFolder) -> Logger | None:
    if not isinstance(spec, dict):
        raise UserError(f"Unknown key {key}. With several loggers, write logger.NAME.KEY.")
    if is_switched_off(key, spec):
        return None
    try:
        return factory(key, spec, defaults={"save_dir": str(folder.path)})()
    except ImportError as error:  # Lightning's says what to install
        reason = str(error).partition("\n")[0]
        raise UserError(f"{spec['_target_']} needs a package that is missing. {reason}") from error
