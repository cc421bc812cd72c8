"""What an exported model takes, and made-up clouds to trace and check it with."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.export import Dim

_TYPICAL_POINTS = 1024


@dataclass(frozen=True)
class Inputs:
    features: int
    points: int
    """In a typical cloud."""
    packed: bool = False
    extent: float = 1.0
    """Samples lie within this of the origin along each axis."""
    device: torch.device | str = "cpu"

    def axes(self) -> dict[str, tuple[str | int, ...]]:
        """Each input's shape, in their order, with a letter for each free size."""
        rows = ("P",) if self.packed else ("B", "N")
        axes: dict[str, tuple[str | int, ...]] = {"points": (*rows, 3)}
        if self.features:
            axes["features"] = (*rows, self.features)
        if self.packed:
            axes["offsets"] = ("B + 1",)
        return axes

    def dynamic_shapes(self) -> tuple[dict[int, Any], ...]:
        return tuple(
            {axis: Dim.DYNAMIC for axis, size in enumerate(shape) if isinstance(size, str)}
            for shape in self.axes().values()
        )

    @property
    def traced_points(self) -> int:
        return max(self.points, _TYPICAL_POINTS)

    def example(self) -> tuple[Tensor, ...]:
        return self._sample(2, self.traced_points)

    def samples(self, fewest: int) -> list[tuple[Tensor, ...]]:
        """Small enough for a quick check, and of other sizes than the example."""
        points = max(min(self.points, _TYPICAL_POINTS), fewest)
        return [self._sample(1, 2 * points + 1), self._sample(3, max(points // 3, fewest))]

    def _sample(self, clouds: int, points: int) -> tuple[Tensor, ...]:
        generator = torch.Generator().manual_seed(points)
        offsets = torch.nn.functional.pad((points + torch.arange(clouds)).cumsum(0), (1, 0))
        rows = (int(offsets[-1]),) if self.packed else (clouds, points)
        # Denser in the middle, so that balls and voxels are full in places and empty in others.
        spread = torch.rand(*rows, 1, generator=generator) * self.extent
        sample = {
            "points": (2 * torch.rand(*rows, 3, generator=generator) - 1) * spread,
            "features": torch.randn(*rows, self.features, generator=generator),
            "offsets": offsets,
        }
        return tuple(sample[name].to(self.device) for name in self.axes())
