"""Checkpoints. Reading one needs neither Lightning nor Hydra, and runs no code that it names."""

from layerzoo.checkpoint.format import Checkpoint, Description, read_checkpoint
from layerzoo.checkpoint.models import load_model, save_model

__all__ = ["Checkpoint", "Description", "load_model", "read_checkpoint", "save_model"]
