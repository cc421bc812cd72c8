"""An exponential moving average of the weights."""

from collections.abc import Sequence
from typing import Any

from lightning.pytorch.callbacks import WeightAveraging
from torch import Tensor
from torch.optim.swa_utils import get_ema_multi_avg_fn


class EMA(WeightAveraging):
    """Lightning's weight averaging, with a decay that grows to `decay` as (1 + step) / (10 + step).

    So a short run isn't dominated by its initial weights. The average is what validation and the
    test see, and what checkpoints load.
    """

    def __init__(self, decay: float = 0.999) -> None:
        if not 0 <= decay < 1:
            raise ValueError(f"decay must be in [0, 1), got {decay}")
        super().__init__(multi_avg_fn=self._update)
        self._decay, self._step = decay, 0

    def should_update(self, step_idx: int | None = None, epoch_idx: int | None = None) -> bool:
        self._step = step_idx or 0
        return step_idx is not None

    def _update(self, averages: Sequence[Tensor], weights: Sequence[Tensor], count: Any) -> None:
        decay = min(self._decay, (1 + self._step) / (10 + self._step))
        get_ema_multi_avg_fn(decay)(averages, weights, count)
