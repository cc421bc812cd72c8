"""The optimizer and its schedule."""

import math
from typing import Any

from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau, StepLR

from layerzoo.checkpoint.components import Spec, factory, is_switched_off, locate
from layerzoo.checkpoint.options import check_type, named_parameters
from layerzoo.errors import UserError

_DECAY_ALL = "decay_norms_and_biases"


class Cosine(LRScheduler):
    """Half a cosine from the optimizer's rate down to `min_lr` at `epochs`, and flat after it.

    The rate depends on the epoch alone, so a run resumed with more epochs follows the new curve.
    """

    def __init__(
        self, optimizer: Optimizer, epochs: int, min_lr: float = 0.0, warmup_epochs: int = 0
    ) -> None:
        if epochs < 1 or min_lr < 0 or warmup_epochs < 0:
            raise ValueError("epochs must be positive, and min_lr and warmup_epochs not negative.")
        self.epochs, self.min_lr, self.warmup_epochs = epochs, min_lr, warmup_epochs
        super().__init__(optimizer)

    def get_lr(self) -> list[Any]:
        epoch, warmup = self.last_epoch, self.warmup_epochs
        if epoch < warmup:
            return [rate * (epoch + 1) / (warmup + 1) for rate in self.base_lrs]
        progress = min(1, (epoch - warmup) / max(1, self.epochs - warmup))
        height = (1 + math.cos(math.pi * progress)) / 2
        return [self.min_lr + (rate - self.min_lr) * height for rate in self.base_lrs]

    def state_dict(self) -> dict[str, Any]:
        return {"last_epoch": self.last_epoch}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.last_epoch = state_dict["last_epoch"]
        for group, rate in zip(self.optimizer.param_groups, self.get_lr(), strict=True):
            group["lr"] = rate


def make_optimizers(
    module: nn.Module, optimizer_spec: Spec, scheduler_spec: Spec, *, epochs: int, fused: bool
) -> dict[str, Any]:
    """What `configure_optimizers` returns. A scheduler steps once an epoch."""
    parameters = [p for p in module.parameters() if p.requires_grad]
    groups: list[dict[str, Any]] = [{"params": parameters}]
    decay_all = optimizer_spec.get(_DECAY_ALL, True)
    check_type(f"optimizer.{_DECAY_ALL}", decay_all, bool)
    if not decay_all:
        weights, others = ([p for p in parameters if (p.ndim > 1) is big] for big in (True, False))
        groups = [{"params": weights}, {"params": others, "weight_decay": 0.0}]

    chosen = optimizer_spec.keys() & {"fused", "foreach"}
    offered = {"fused": True} if fused and not chosen else {}
    optimizer = factory(
        "optimizer", optimizer_spec, positional=1, offered=offered, also=[_DECAY_ALL]
    )([group for group in groups if group["params"]])

    if is_switched_off("scheduler", scheduler_spec):
        return {"optimizer": optimizer}
    takes_epochs = "epochs" in named_parameters(locate("scheduler", scheduler_spec))
    if takes_epochs and scheduler_spec.get("epochs") is None:
        scheduler_spec = {**scheduler_spec, "epochs": epochs}
    scheduler = factory("scheduler", scheduler_spec, positional=1)(optimizer)
    if isinstance(scheduler, StepLR) and min(scheduler.step_size, scheduler.gamma) <= 0:
        raise UserError("scheduler.step_size and scheduler.gamma must be above 0.")
    if isinstance(scheduler, ReduceLROnPlateau):
        raise UserError("Schedulers that watch a metric are not supported. Use scheduler=cosine.")
    return {"optimizer": optimizer, "lr_scheduler": scheduler}
