"""Sums over the batches of a pass and over all ranks."""

from collections import Counter, defaultdict
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


class Totals:
    """Floats are added up on the host, in float64, which not every device has."""

    def __init__(self) -> None:
        self._counts: dict[str, Any] = {}
        self._terms: dict[str, list[tuple[Tensor, Tensor]]] = defaultdict(list)

    def count(self, name: str, amount: Tensor | int) -> None:
        """Add whole numbers, of any shape."""
        self._counts[name] = self._counts.get(name, 0) + amount

    def average(self, name: str, values: Tensor, weight: Tensor | int = 1) -> None:
        """Let each of `values` enter a mean, with this weight."""
        values = values.detach().flatten()
        weights = weight if isinstance(weight, Tensor) else values.new_full((), weight)
        self._terms[name].append((values, weights.expand_as(values)))

    def compute(self, *, all_ranks: bool) -> dict[str, Tensor]:
        """The counts and the means, on the CPU."""
        own = {name: torch.as_tensor(total).cpu().long() for name, total in self._counts.items()}
        for name, terms in self._terms.items():
            values, weights = (torch.cat(part).cpu().double() for part in zip(*terms, strict=True))
            own[name] = torch.stack([(values * weights)[weights > 0].sum(), weights.sum()])
        totals: Any = Counter()
        for part in gather(own, all_ranks=all_ranks):
            totals.update(part)
        return {name: t[0] / t[1] if t.is_floating_point() else t for name, t in totals.items()}


def gather(value: Any, *, all_ranks: bool) -> list[Any]:
    """`value` from each rank."""
    if not all_ranks:
        return [value]
    values = [None] * dist.get_world_size()
    with torch.inference_mode(False):  # gloo writes the results from a thread of its own
        dist.all_gather_object(values, value)
    return values
