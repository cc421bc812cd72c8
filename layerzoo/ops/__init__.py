"""The functional API. Importing it registers every op under `torch.ops.layerzoo`."""

from layerzoo.ops.farthest_point_sample import farthest_point_sample
from layerzoo.ops.neighbor_fill import neighbor_fill

__all__ = [
    "farthest_point_sample",
    "neighbor_fill",
]
