"""`layerzoo train`: one run, a resumed run, or a sweep."""

import argparse
import dataclasses
import re
import textwrap
from pathlib import Path

from layerzoo.cli import compare
from layerzoo.cli.config import GROUPS, Catalog
from layerzoo.cli.failure import Failure, explain
from layerzoo.cli.launch import launch
from layerzoo.cli.overrides import Override, parse
from layerzoo.errors import UserError
from layerzoo.signals import Stopped
from layerzoo.training.run_folder import Config, RunFolder
from layerzoo.training.world import local_ranks
from layerzoo.training.yaml_files import to_yaml

_EXAMPLES = """\
examples:
  layerzoo train
  layerzoo train data=modelnet40 data.root=DIR layer=edge_conv trainer.max_epochs=20
  layerzoo train experiment=dgcnn_modelnet40 data.root=DIR trainer.devices=4
  layerzoo train -m layer=neighbor_conv,edge_conv seed=1,2,3
  layerzoo train resume=RUN_DIR
  layerzoo train init_from=CHECKPOINT data=folder data.root=DIR

common keys: seed, output_dir, resume, init_from, data.root, data.batch_size, data.num_points,
  data.val_fraction, optimizer.lr, trainer.max_epochs, trainer.devices, trainer.precision
"""


def main(argv: list[str]) -> int:
    parser = _parser()
    options = parser.parse_intermixed_args(argv)
    catalog = Catalog(options.config_dir, options.config_name)
    if options.help:
        print(parser.format_help(), _groups(catalog), _EXAMPLES, sep="\n", end="")
        return 0
    jobs = parse(options.overrides, sweep=options.multirun)
    if options.cfg:
        print(*(to_yaml(_configure(catalog, job)) for job in jobs), sep="---\n", end="")
        return 0
    if options.multirun:
        return _sweep(catalog, jobs)
    failure = _train(_configure(catalog, jobs[0]))
    return failure.report() if failure else 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="layerzoo train",
        description="Train a model and test it. With no arguments: on generated shapes.",
        add_help=False,
    )
    add = parser.add_argument
    add("overrides", nargs="*", metavar="KEY=VALUE", help="a group's option, or a single setting")
    add("-h", "--help", action="store_true", help="show this text")
    add("-m", "--multirun", action="store_true", help="run every combination of KEY=A,B,...")
    add("-cd", "--config-dir", type=Path, action="append", default=[], metavar="DIR",
        help="a folder of your own configs, such as DIR/layer/mine.yaml")  # fmt: skip
    add("-cn", "--config-name", default="config", metavar="NAME", help="the top-level config file")
    add("-c", "--cfg", choices=["job"], help="print the config, and don't train")
    return parser


def _groups(catalog: Catalog) -> str:
    lines = (f"  {group + '=':<13}{', '.join(catalog.options(group))}" for group in GROUPS)
    wrapped = (textwrap.fill(line, 100, subsequent_indent=" " * 15) for line in lines)
    return "groups:\n" + "\n".join(wrapped) + "\n"


def _configure(catalog: Catalog, overrides: list[Override]) -> Config:
    """The config to run. Its `resume` is "auto" if it goes on in `output_dir`, else None."""
    given = {override.key: override.value for override in overrides}
    config = catalog.compose(overrides) if given.get("resume") in (None, "auto") else given
    if config["resume"] in (None, "auto"):
        if config["resume"] and config["output_dir"] is None:
            raise UserError("resume=auto looks for a run in output_dir. Add output_dir=DIR.")
        return config
    folder = _run_to_resume(Path(config["resume"]).expanduser().absolute())
    output_dir = Path(given.get("output_dir") or folder.path).expanduser()
    if output_dir.resolve() != folder.path.resolve():
        raise UserError(
            "A resumed run stays in its folder, so leave output_dir out. To start a new run "
            "from its weights, use init_from=CHECKPOINT."
        )
    config = catalog.amend(folder.read_config(), overrides)
    return {**config, "output_dir": str(folder.path), "resume": "auto"}


def _run_to_resume(path: Path) -> RunFolder:
    if path.match("checkpoints/last.ckpt"):
        return RunFolder(path.parents[1])
    if path.is_file():
        advice = f" To start a new run from this file: init_from={path}"
        raise UserError(f"resume takes a run folder.{advice if path.suffix == '.ckpt' else ''}")
    return RunFolder(path)


def _train(config: Config, *, isolate: bool = False) -> Failure | None:
    ranks = local_ranks(config["trainer"])
    if config["output_dir"] and ranks[0].rank == 0:
        RunFolder(Path(config["output_dir"])).refuse_if_used(resuming=bool(config["resume"]))
    dated = config["output_dir"] is None and ranks[0].rank == 0
    if dated:
        config = {**config, "output_dir": str(RunFolder.create_dated().path)}
    try:
        failure = launch("layerzoo.training.run:train", config, ranks, isolate=isolate)
    except Stopped as stop:
        failure = explain(stop)
    if failure is None or ranks[0].rank > 0:
        return failure
    folder = RunFolder(Path(config["output_dir"]))
    if dated:
        folder.remove_if_empty()
    if failure.stopped or (failure.status != 2 and folder.last.exists()):
        message = f"{failure.message}\n{folder.resume_advice()}"
        return dataclasses.replace(failure, message=message)
    return failure


def _sweep(catalog: Catalog, jobs: list[list[Override]]) -> int:
    configs = [catalog.compose(job) for job in jobs]
    first = dict(configs[0])
    if first["resume"] and (first["resume"] != "auto" or first["output_dir"] is None):
        raise UserError("To go on with a sweep, repeat it with resume=auto output_dir=SWEEP_DIR.")
    for config in configs:
        ranks = local_ranks(config["trainer"])
        if len(ranks) < ranks[0].size:
            raise UserError(
                "A sweep starts its own ranks, on one node. Run it as a single process with "
                "trainer.devices=N, not under torchrun or as several SLURM tasks."
            )
    parent = Path(first["output_dir"]) if first["output_dir"] else RunFolder.create_dated().path
    RunFolder(parent).refuse_if_used()
    folders = [RunFolder(parent / name) for name in _job_names(jobs)]
    for folder, config in zip(folders, configs, strict=True):
        config["output_dir"] = str(folder.path)
        folder.refuse_if_used(resuming=bool(config["resume"]))

    failures: dict[str, Failure] = {}
    for number, (folder, config) in enumerate(zip(folders, configs, strict=True), start=1):
        print(f"Job {number} of {len(jobs)}: {folder.path.name}", flush=True)
        failure = _train(config, isolate=True)
        if failure and failure.stopped:
            advice = f"To go on, repeat the command with resume=auto output_dir={parent}"
            raise Stopped(failure.status - 128, advice)
        if failure:
            if failure not in failures.values():  # a mistake that all jobs share is told once
                failure.report()
            failures[folder.path.name] = failure
    if len(failures) < len(jobs):
        compare.save_and_print([f for f in folders if f.path.name not in failures], parent)
    elif first["output_dir"] is None:
        for folder in (*folders, RunFolder(parent)):
            folder.remove_if_empty()
    if failures:
        message = f"{len(failures)} of {len(jobs)} jobs failed: {', '.join(failures)}"
        return Failure(max(failure.status for failure in failures.values()), message).report()
    return 0


def _job_names(jobs: list[list[Override]]) -> list[str]:
    """Such as layer-edge_conv_seed-2; numbered where two would be the same."""
    swept = [i for i, first in enumerate(jobs[0]) if any(job[i] != first for job in jobs)]
    labels = ("_".join(f"{job[i].key}-{job[i].value}" for i in swept) for job in jobs)
    names = [re.sub(r"[^\w.-]+", "-", label).strip("-")[-120:] or "run" for label in labels]
    return [f"{name}_{i}" if names.count(name) > 1 else name for i, name in enumerate(names)]
