"""From the `optimizer` and `scheduler` sections of a config to a task's arguments."""

from collections.abc import Callable
from typing import Any

from torch import nn
from torch.optim.lr_scheduler import StepLR

from layerzoo.checkpoint.components import Spec, factory, is_switched_off, locate
from layerzoo.checkpoint.options import check_options, check_type, named_parameters
from layerzoo.errors import UserError
from layerzoo.runner.monitor import Monitor
from layerzoo.scores import mode_of
from layerzoo.tasks import ParameterGroups, Schedule
from layerzoo.tasks.schedule import FILLED_IN

_GROUPING = ("groups", "freeze", "decay_norms_and_biases")
_TIMING = ("interval", "monitor")


def build_optimizer(spec: Spec, model: nn.Module, *, fused: bool) -> ParameterGroups:
    defaults = {"fused": True} if fused and "foreach" not in spec else {}
    create = factory("optimizer", spec, positional=1, defaults=defaults, also=_GROUPING)
    grouping = {key: spec[key] for key in _GROUPING if spec.get(key) is not None}
    check_options("optimizer", ParameterGroups, grouping, supplied=("model", "optimizer"))
    return ParameterGroups(model, create, **grouping)


def build_schedule(spec: Spec, monitor: Monitor, max_steps: int) -> Schedule:
    """A scheduler that watches a score gets `monitor`, unless it names its own."""
    if is_switched_off("scheduler", spec):
        return Schedule(None)
    interval, watched = spec.get("interval"), spec.get("monitor")
    if interval not in (None, "step", "epoch"):
        raise UserError(f"scheduler.interval must be step or epoch, got {interval!r}.")
    check_type("scheduler.monitor", watched, str | None)
    if "patience" in named_parameters(locate("scheduler", spec)) and spec.get("mode") is None:
        mode = mode_of(watched, "scheduler.mode=max or min") if watched else monitor.mode
        spec = {**spec, "mode": mode}
    if "schedulers" in spec:
        create = _combined(spec)
    else:
        create = factory("scheduler", spec, positional=1, also=_TIMING, later=FILLED_IN)
    return Schedule(create, interval, watched or monitor.name, max_steps if max_steps > 0 else None)


def _combined(spec: Spec) -> Callable[..., Any]:
    """For `SequentialLR` and `ChainedScheduler`, whose parts need the optimizer too."""
    check_type("scheduler.schedulers", spec["schedulers"], list[dict[str, Any]])
    parts = [
        factory(f"scheduler.schedulers.{number}", part, positional=1)
        for number, part in enumerate(spec["schedulers"])
    ]
    whole = factory(
        "scheduler", spec, also=(*_TIMING, "schedulers"), later=("optimizer", "schedulers")
    )
    return lambda built: whole(optimizer=built, schedulers=[part(built) for part in parts])


def try_out(optimizer: ParameterGroups, schedule: Schedule, model: nn.Module) -> None:
    """A mistake shows before the run folder is touched."""
    built = optimizer(model.parameters())
    scheduler = schedule.scheduler and schedule.build(built, lambda length: 1000)
    if isinstance(scheduler, StepLR) and min(scheduler.step_size, scheduler.gamma) <= 0:
        raise UserError("scheduler.step_size and scheduler.gamma must be above 0.")
