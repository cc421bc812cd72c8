"""What a `--multirun` needs besides Hydra: folders, a direction, and one table at its end.

A launcher may run the jobs on other machines, so they hear of the sweep and report to it through
files in its folder.
"""

import contextlib
import dataclasses
import itertools
import json
import math
import os
import re
import shutil
import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import RangeSweep
from hydra.experimental.callback import Callback
from omegaconf import DictConfig, OmegaConf

from layerzoo.errors import UserError
from layerzoo.runner import tables
from layerzoo.runner.catalog import Catalog
from layerzoo.runner.comparison import compare_runs
from layerzoo.runner.config import as_typed, chosen_texts
from layerzoo.runner.failure import Failure, explain
from layerzoo.runner.monitor import monitor_of
from layerzoo.runner.overrides import parse, quoted, unescaped
from layerzoo.runner.run_folder import RunFolder, upgraded
from layerzoo.runner.world import started_by
from layerzoo.storage import write_atomically, writing

MOST_JOBS = 10_000
_LEDGER = "LAYERZOO_SWEEP"


@dataclass(frozen=True)
class Plan:
    ledger: str
    """A folder with this plan, and files for the jobs that have begun and ended."""
    swept: list[str]
    count: int | None
    """None where the sweeper decides as it goes."""
    numbered: list[str]
    """Names that several jobs would have."""
    mode: str | None
    """For a sweeper that optimises: "min", "max", or "any" if the user has set its direction."""
    launcher: str
    dated: bool

    @classmethod
    def of(cls, node: Any) -> "Plan":
        return cls(**json.loads(Path(node.job.env_set[_LEDGER], "plan").read_text()))

    @property
    def folder(self) -> Path:
        return Path(self.ledger).parent

    @property
    def shares_a_process(self) -> bool:
        return self.launcher.endswith("BasicLauncher")

    def folder_of(self, node: Any) -> Path:
        if node.sweep.subdir != ".":
            return self.folder / str(node.sweep.subdir)
        return self.folder / self.name(as_typed(node.overrides.task), node.job.num)

    def name(self, arguments: Sequence[str], number: int) -> str:
        """Such as layer-edge_conv_seed-2."""
        name = _label(arguments, self.swept)
        return f"{name}_{number}" if self.count is None or name in self.numbered else name

    def begin(self, node: Any) -> bool:
        """False if the job has begun before."""
        mark = Path(self.ledger, f"{node.job.num}-{_task_number()}.begun")
        is_new = not mark.exists()
        mark.touch()
        return is_new

    def record(self, node: Any, failure: Failure | None) -> None:
        if _task_number():
            return  # a further task of the same job
        if failure and all(failure != earlier for _, earlier in self.outcomes()):
            failure.report()  # a mistake that all jobs share is told once
        entry = [str(self.folder_of(node)), failure and dataclasses.asdict(failure)]
        write_atomically(Path(self.ledger, f"{node.job.num:09}.json"), json.dumps(entry))

    def outcomes(self) -> list[tuple[RunFolder, Failure | None]]:
        entries = (
            json.loads(path.read_text()) for path in sorted(Path(self.ledger).glob("*.json"))
        )
        return [(RunFolder(path), failed and Failure(**failed)) for path, failed in entries]


class Planner(Callback):
    """Runs in the sweeper's process, before Hydra makes the sweeper."""

    plan: ClassVar[Plan | None] = None

    def on_multirun_start(self, config: DictConfig, **kwargs: Any) -> None:
        try:
            Planner.plan = _plan(config)
        except Exception as error:  # Hydra would turn it into a warning, and go on
            raise SystemExit(explain(error).report()) from error


def run_and_conclude(main: Callable[[], None]) -> int:
    """If `main` runs a sweep, compare its jobs and name those that failed. Returns the status."""
    Planner.plan = None
    try:
        with contextlib.suppress(Failure):  # of a job, which has reported it
            main()
        return _conclude(Planner.plan) if Planner.plan else 0
    finally:
        if plan := Planner.plan:
            shutil.rmtree(plan.ledger, ignore_errors=True)
            if plan.dated and not any(plan.folder.rglob("config.yaml")):
                (plan.folder / "multirun.yaml").unlink(missing_ok=True)
                for path in (*filter(Path.is_dir, plan.folder.iterdir()), plan.folder):
                    RunFolder(path).remove_if_empty()


def expand(arguments: Sequence[str]) -> list[list[str]]:
    """The jobs of Hydra's basic sweeper, if they are not too many."""
    hydra = GlobalHydra.instance()
    parser = OverridesParser.create(hydra.config_loader() if hydra.is_initialized() else None)
    choices = {}
    for override in parser.parse_overrides(list(arguments)):
        key, line, value = override.get_key_element(), str(override.input_line), override.value()
        shown = line.lstrip("+")
        if isinstance(value, RangeSweep) and value.step == 0:
            raise UserError(f"{shown} has a step of 0.")
        if override.is_interval_sweep():
            raise UserError(f"{shown} needs a sweeper that samples: add hydra/sweeper=optuna.")
        choices[key] = [line]
        if override.is_sweep_override():
            values = itertools.islice(override.sweep_string_iterator(), MOST_JOBS + 1)
            choices[key] = [f"{key}={value}" for value in values]
        if not choices[key]:
            raise UserError(f"{shown} has no values. Write range(FIRST,END), with FIRST below END.")
    if math.prod(map(len, choices.values())) > MOST_JOBS:
        raise UserError(
            f"A sweep has at most {MOST_JOBS:,} jobs. Sample with hydra/sweeper=optuna."
        )
    return [list(job) for job in itertools.product(*choices.values())]


def _task_number() -> int:
    return int(os.environ.get("SLURM_PROCID", os.environ.get("SUBMITIT_LOCAL_GLOBALID", 0)))


def _plan(config: DictConfig) -> Plan:
    node = config.hydra
    if (started := started_by()) and started[1].size > 1:
        raise UserError(
            "A sweep starts its own ranks. Run it as a single process with trainer.devices=N, not "
            "under torchrun or as several SLURM tasks."
        )
    params = (f"{key}={value}" for key, value in (node.sweeper.get("params") or {}).items())
    arguments = [*params, *as_typed(node.overrides.task)]
    is_grid = node.sweeper._target_.endswith("BasicSweeper")
    jobs = expand(arguments) if is_grid else []
    varied = [column[0] for column in zip(*jobs, strict=True) if len(set(column)) > 1]
    parsed = OverridesParser.create().parse_overrides(varied if is_grid else arguments)
    swept = [unescaped(o.key_or_group) for o in parsed if is_grid or o.is_sweep_override()]
    labels = Counter(_label(job, swept) for job in jobs)
    mode = None if is_grid else _set_direction(config)

    given = config.get("output_dir") or (node.sweep.dir if node.sweep.dir != "." else None)
    resume = config.get("resume")
    if resume and (resume != "auto" or given is None):
        raise UserError("To go on with a sweep, repeat it with resume=auto output_dir=SWEEP_DIR.")
    folder = Path(given).expanduser().absolute() if given else RunFolder.create_dated().path
    numbered = [label for label, count in labels.items() if count > 1]
    plan = Plan("", swept, len(jobs) or None, numbered, mode, node.launcher._target_, not given)
    RunFolder(folder).refuse_if_used()
    for path in [folder / plan.name(job, n) for n, job in enumerate(jobs)] or folder.glob("*/"):
        RunFolder(path).refuse_if_used(resuming=bool(resume))
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        plan = dataclasses.replace(plan, ledger=tempfile.mkdtemp(prefix=".jobs-", dir=folder))
    write_atomically(Path(plan.ledger, "plan"), json.dumps(dataclasses.asdict(plan)))
    # Each job's config is composed anew, from these overrides.
    node.sweep.dir = literal = str(folder).replace("${", "\\${")
    ledger = quoted(f"{literal}/{Path(plan.ledger).name}")
    node.overrides.hydra.append(f"hydra.sweep.dir={quoted(literal)}")
    node.overrides.hydra.append(f"++hydra.job.env_set.{_LEDGER}={ledger}")
    return plan


def _set_direction(config: DictConfig) -> str:
    """Where the data decides on the task, this is a guess that each job checks."""
    node = config.hydra
    texts = [*chosen_texts(node), Catalog.of(node).text(node.job.config_name)]
    texts += [override.replace("=", ":") for override in as_typed(node.overrides.hydra)]
    chosen = any(re.search(r"^[^#\n]*\bdirection *:", text, re.MULTILINE) for text in texts)
    if chosen or "direction" not in node.sweeper:
        return "any"
    settings: Any = OmegaConf.to_container(config)
    task = settings["task"]
    if isinstance(task, dict):
        from layerzoo.runner.task_setup import task_class

        task = task_class(task)
    else:
        fits = [task] if task != "auto" else settings["loss"].get("tasks", ["classification"])
        rises = "classification" in fits or "segmentation" in fits
        task = type("Guess", (), {"monitor_mode": "max" if rises else "min"})
    mode = monitor_of(upgraded(settings), task).mode
    node.sweeper.direction = f"{mode}imize"
    return mode


def _label(arguments: Sequence[str], swept: list[str]) -> str:
    named = (argument for argument in arguments if any(key in unescaped(argument) for key in swept))
    values = {override.key: override.value for override in parse(named) if override.key in swept}
    parts = (f"{key}-{None if value == 'null' else value}" for key, value in values.items())
    return re.sub(r"[^\w.-]+", "-", "_".join(parts)).strip("-")[-120:] or "run"


def _conclude(plan: Plan) -> int:
    outcomes = plan.outcomes()
    if finished := [run for run, failure in outcomes if not failure and run.result.is_file()]:
        comparison = compare_runs(finished)
        print(f"\n{tables.as_text(comparison)}")
        write_atomically(plan.folder / "comparison.csv", tables.as_csv(comparison))
        write_atomically(plan.folder / "comparison.md", tables.as_markdown(comparison))
        print(f"Saved as comparison.csv and comparison.md in {plan.folder}")
    failures = {run.path.name: failure for run, failure in outcomes if failure}
    if not failures:
        return 0
    if "submitit" in plan.launcher:  # its jobs write to log files
        print(*dict.fromkeys(f.message for f in failures.values()), sep="\n", file=sys.stderr)
    message = f"{len(failures)} of {len(outcomes)} jobs failed: {', '.join(failures)}"
    return Failure(max(failure.status for failure in failures.values()), message).report()
