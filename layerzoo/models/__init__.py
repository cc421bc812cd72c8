"""Networks as plain modules: an encoder and a head each."""

from layerzoo.models.base import Level
from layerzoo.models.stack import Stack

__all__ = [
    "Level",
    "Stack",
]
