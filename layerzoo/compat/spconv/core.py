from enum import Enum


class ConvAlgo(Enum):
    """Accepted, and without effect: one method serves all."""

    Native = 0
    MaskImplicitGemm = 1
    MaskSplitImplicitGemm = 2
