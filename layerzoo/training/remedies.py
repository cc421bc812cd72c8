"""Errors from torch, Lightning and the ops that a setting puts right."""

import torch
from lightning.fabric.utilities.exceptions import MisconfigurationException

from layerzoo.training.run_folder import Config

_NO_MEMORY = ("out of memory", "can't allocate memory", "_ALLOC_FAILED")
_UNUSED_PARAMETERS = ("parameters that were not used", "Expected to have finished reduction")


def remedy_for(error: Exception, config: Config) -> str | None:
    """The cause and the fix, or None for an error that needs its traceback."""
    text = str(error)
    if isinstance(error, MemoryError) or _says(error, _NO_MEMORY):
        on_gpu = isinstance(error, torch.OutOfMemoryError) or "CU" in text
        return (
            f"The {'GPU' if on_gpu else 'machine'} ran out of memory. Lower data.batch_size "
            f"(now {config['data']['batch_size']}; trainer.accumulate_grad_batches makes up for "
            f"it) or data.num_points (now {config['data']['num_points']}), or set "
            "trainer.precision=bf16-mixed."
        )
    if _says(error, _UNUSED_PARAMETERS):
        return (
            "The loss doesn't reach all of the model's parameters. Remove those, or set "
            "trainer.strategy=ddp_find_unused_parameters_true."
        )
    if isinstance(error, MisconfigurationException):
        return f"trainer: {text}"
    if type(error) is not ValueError:
        return None
    if "more than 1 value per channel" in text:
        return "BatchNorm can't train on one value a channel. Set data.batch_size to 2 or more."
    # An op checks its options when it is called, and begins its message with the option's name.
    option, must, _ = text.partition(" must be ")
    return f"loss.{text}." if must and option in config["loss"] else None


def _says(error: Exception, signs: tuple[str, ...]) -> bool:
    return isinstance(error, RuntimeError) and any(sign in str(error) for sign in signs)
