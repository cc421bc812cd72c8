"""Callbacks for any `lightning.Trainer`, one behaviour each."""

from layerzoo.callbacks.averaging import EMA
from layerzoo.callbacks.compiling import Compile
from layerzoo.callbacks.confusion import Confusion
from layerzoo.callbacks.cuda_graphs import CudaGraphs
from layerzoo.callbacks.curves import Curves
from layerzoo.callbacks.divergence import StopOnDivergence
from layerzoo.callbacks.predictions import Predictions
from layerzoo.callbacks.previews import Previews
from layerzoo.callbacks.seeding import SeedEachEpoch

__all__ = [
    "EMA",
    "Compile",
    "Confusion",
    "CudaGraphs",
    "Curves",
    "Predictions",
    "Previews",
    "SeedEachEpoch",
    "StopOnDivergence",
]
