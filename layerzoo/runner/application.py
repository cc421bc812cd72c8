"""The Hydra application: its parser, sweeper and launcher run `job`."""

import argparse
import contextlib
import math
import os
import sys
from pathlib import Path
from typing import Any
from unittest import mock

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig, read_write

from layerzoo.errors import UserError
from layerzoo.runner import resuming, sweep
from layerzoo.runner.catalog import GROUPS, Catalog
from layerzoo.runner.config import amend, composition_errors, given_overrides, settle
from layerzoo.runner.failure import Failure, explain
from layerzoo.runner.launch import launch
from layerzoo.runner.run_folder import Config, RunFolder, flatten
from layerzoo.runner.world import local_ranks
from layerzoo.signals import Stopped

_ENTRY = "layerzoo.runner.run:train"


def run(catalog: Catalog, arguments: list[str]) -> int:
    """`arguments` are in Hydra's form. Returns the exit status."""
    main = hydra.main(config_path=None, config_name="config", version_base="1.3")(job)
    with contextlib.ExitStack() as stack, catalog.searched(), composition_errors():
        # Hydra reads `sys.argv`, and hands its errors on only if a variable says so.
        stack.enter_context(mock.patch.object(sys, "argv", [sys.argv[0], *arguments]))
        stack.enter_context(mock.patch.dict(os.environ, HYDRA_FULL_ERROR="1"))
        if sys.version_info >= (3, 14):  # argparse rejects the lazy help of Hydra's -sc
            stack.enter_context(mock.patch.object(argparse.ArgumentParser, "_check_help"))
        return sweep.run_and_conclude(main)


def job(composed: DictConfig) -> float | None:
    """Train and test. Returns the best value of the monitored score, where there is one."""
    node = HydraConfig.get()
    if node.runtime.cwd not in sys.path:  # for the user's own modules, after hydra.job.chdir too
        sys.path.append(node.runtime.cwd)
    if node.mode == RunMode.MULTIRUN:
        return _job_of_a_sweep(composed, sweep.Plan.of(node))
    try:
        config = configure(composed)
        if not config["output_dir"] and node.run.dir != ".":
            config["output_dir"] = node.runtime.output_dir
        return _train(composed, config)
    except Exception as error:  # to which Hydra would add a message of its own
        raise SystemExit(explain(error).report()) from error


def configure(composed: DictConfig, output_dir: str | None = None) -> Config:
    """The config to run. Its `resume` is "auto" if it goes on in `output_dir`, else None."""
    config, overrides = settle(composed, output_dir), given_overrides()
    if config["resume"] not in (None, "auto"):
        folder = _run_to_resume(Path(config["resume"]))
        if config["output_dir"] and Path(config["output_dir"]).resolve() != folder.path.resolve():
            raise UserError(
                "A resumed run stays in its folder, so leave output_dir out. To start a new run "
                "from its weights, use init_from=CHECKPOINT."
            )
        config = amend(folder.read_config(), config, overrides)
        return {**config, "output_dir": str(folder.path), "resume": "auto"}
    if config["resume"] and config["output_dir"] is None and HydraConfig.get().run.dir == ".":
        raise UserError("resume=auto looks for a run in output_dir. Add output_dir=DIR.")
    return config


def _train(
    composed: DictConfig, config: Config, *, isolate: bool = False, mode: str | None = None
) -> float | None:
    ranks = local_ranks(config["trainer"])
    is_first, dated = ranks[0].rank == 0, config["output_dir"] is None
    if dated and not is_first:  # it hears of the folder from rank 0
        launch(_ENTRY, ranks, config, mode)
        return None
    folder = RunFolder.create_dated() if dated else RunFolder(config["output_dir"])
    try:
        runtime: Any = HydraConfig.get().runtime
        with read_write(runtime):
            runtime.output_dir = str(folder.path).replace("${", "\\${")
        config = configure(composed, str(folder.path))  # again, for what refers to the folder
        if is_first:
            folder.refuse_if_used(resuming=bool(config["resume"]))
        if config["resume"] and folder.last.exists() and folder.config.exists():
            _keep_stored_settings(folder, config, says=is_first)
        launch(_ENTRY, ranks, config, mode, isolate=isolate)
    except (Exception, Stopped) as error:
        failure = explain(error)
        if is_first and (failure.stopped or (failure.status != 2 and folder.last.exists())):
            failure.message += f"\n{folder.resume_advice()}"
        raise failure from None
    finally:
        if dated:
            folder.remove_if_empty()
    return folder.read_result().get("score") if is_first else None


def _keep_stored_settings(folder: RunFolder, config: Config, *, says: bool) -> None:
    """A default that has changed since the run began is held back if it must be, and named."""
    stored = folder.read_config()
    given = [
        override
        for override in given_overrides()
        if override.key not in GROUPS
        or stored["choices"].get(override.key) != config["choices"].get(override.key)
    ]
    if any(override.key == "experiment" for override in given):
        return

    def is_given(key: str) -> bool:
        return any(override.covers(key) for override in given)

    kept = resuming.keep_fixed_settings(stored, config, is_given)
    for group in {key.partition(".")[0] for key in kept} & stored["choices"].keys():
        config["choices"][group] = stored["choices"][group]
    if kept and says:
        print(f"note: the run keeps its own {', '.join(kept)}", file=sys.stderr)
    sections = "data", "trainer", "callbacks"
    before, now = (flatten({name: each[name] for name in sections}) for each in (stored, config))
    taken = [key for key in before if now.get(key) != before[key] and not is_given(key)]
    if taken and says:
        keys = ", ".join(taken)
        print(f"note: the run goes on with the config files' new {keys}", file=sys.stderr)


def _job_of_a_sweep(composed: DictConfig, plan: sweep.Plan) -> float | None:
    node = HydraConfig.get()
    folder = plan.folder_of(node)
    total = f" of {plan.count}" if plan.count else ""
    print(f"Job {node.job.num + 1}{total}: {folder.name}", flush=True)
    try:
        if not plan.begin(node):  # its launcher has requeued it
            composed.resume = "auto"
        config = configure(composed, str(folder))
        score = _train(composed, config, isolate=plan.shares_a_process, mode=plan.mode)
    except Exception as error:
        if (failure := explain(error)).stopped:
            advice = f"To go on, repeat the command with resume=auto output_dir={plan.folder}"
            raise Stopped(failure.status - 128, advice) from None
        plan.record(node, failure)
        if plan.mode:  # a sweeper that optimises counts its failed trials
            raise Failure(failure.status, folder.name) from None
        return None
    plan.record(node, None)
    return math.nan if score is None and plan.mode else score


def _run_to_resume(path: Path) -> RunFolder:
    if path.match("checkpoints/last.ckpt"):
        return RunFolder(path.parents[1])
    if path.is_file():
        advice = f" To start a new run from this file: init_from={path}"
        raise UserError(f"resume takes a run folder.{advice if path.suffix == '.ckpt' else ''}")
    return RunFolder(path)
