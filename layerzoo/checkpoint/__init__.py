"""Checkpoints. Reading one needs neither Lightning nor Hydra, and runs no code that it names."""

from layerzoo.checkpoint.format import (
    Checkpoint,
    Description,
    plain,
    read_checkpoint,
    write_checkpoint,
)
from layerzoo.checkpoint.models import describe_model, load_model, save_model

__all__ = [
    "Checkpoint",
    "Description",
    "describe_model",
    "load_model",
    "plain",
    "read_checkpoint",
    "save_model",
    "write_checkpoint",
]
