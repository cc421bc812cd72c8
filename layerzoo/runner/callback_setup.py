"""From a config to the callbacks of its run."""

from lightning.pytorch import Callback

from layerzoo import callbacks
from layerzoo.checkpoint.components import factory
from layerzoo.errors import UserError
from layerzoo.runner.monitor import Monitor
from layerzoo.runner.run_folder import Config
from layerzoo.runner.safeguards import ResumeExactly
from layerzoo.runner.trainer_setup import TrainerSettings
from layerzoo.scores import mode_of


def build_callbacks(config: Config, monitor: Monitor, settings: TrainerSettings) -> list[Callback]:
    chosen = [ResumeExactly(config["seed"], settings.max_steps), callbacks.StopOnDivergence()]
    for name, spec in config["callbacks"].items():
        if isinstance(spec, dict) and "monitor" in spec and spec.get("mode", "") is None:
            mode = mode_of(spec["monitor"]) if spec["monitor"] else monitor.mode
            spec = {**spec, "monitor": spec["monitor"] or monitor.name, "mode": mode}
        if spec is not None:
            chosen.append(factory(f"callbacks.{name}", spec)())
            if not isinstance(chosen[-1], Callback):
                raise UserError(f"{spec['_target_']} must build a Lightning Callback.")
    if settings.compile:
        backend = "inductor" if settings.compile is True else settings.compile
        chosen.append(callbacks.Compile(backend))
    if settings.cuda_graphs is True or (settings.cuda_graphs and not settings.compile):
        chosen.append(callbacks.CudaGraphs(only_if_safe=settings.cuda_graphs == "auto"))
    return chosen
