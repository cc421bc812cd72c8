"""`layerzoo evaluate`: tests a checkpoint, on its own data or on other data."""

import os
from pathlib import Path

from layerzoo import data as sources
from layerzoo.checkpoint import read_checkpoint
from layerzoo.checkpoint.components import is_trusted, untrusted
from layerzoo.errors import UserError
from layerzoo.runner.catalog import Catalog
from layerzoo.runner.config import amend, compose, given_overrides, settle
from layerzoo.runner.data_setup import load_data
from layerzoo.runner.display import say, summary
from layerzoo.runner.launch import launch
from layerzoo.runner.overrides import Override, rewrite
from layerzoo.runner.remedies import remedies
from layerzoo.runner.run import run_test
from layerzoo.runner.run_folder import Config, RunFolder, to_json
from layerzoo.runner.task_setup import restore_task
from layerzoo.runner.trainer_setup import Rank
from layerzoo.runner.world import World, local_ranks

_OUR_SOURCES = [f"layerzoo.data.{name}" for name in sources.__all__ if name.startswith("load_")]


def evaluate(
    path: Path, arguments: list[str], folders: list[Path], trust: list[str], as_json: bool
) -> None:
    catalog = Catalog(folders)
    for key in (argument.lstrip("+~").partition("=")[0] for argument in arguments):
        if key.partition(".")[0] not in ("data", "trainer", "votes", "output_dir"):
            raise UserError(
                f"The checkpoint fixes {key}. Evaluation takes data, trainer, votes and "
                "output_dir settings."
            )
    checkpoint = read_checkpoint(path)
    stored, prepared = checkpoint.description.config, checkpoint.description.preprocessing
    # Only the data comes from the run: its devices and loggers belong to the machine it ran on.
    config = settle(compose(Catalog(), []))
    config["data"] = data = dict(stored.get("data") or {})
    if data.get("cache_dir") and not os.path.isdir(str(data["cache_dir"])):
        data["cache_dir"] = None
    config["choices"]["data"] = stored.get("choices", {}).get("data")
    config["votes"] = stored.get("votes", 1)
    fresh = settle(compose(catalog, rewrite(arguments, catalog, stored=True)))
    overrides = given_overrides()
    given = {override.key for override in overrides}
    if not data and not given & {"data", "data._target_"}:
        raise UserError(
            f"{checkpoint.path} doesn't say what data it was trained on. Name a test set, "
            "such as data=folder data.root=DIR."
        )
    # Other data, too, is sampled as the model saw its own.
    if points := data.get("num_points", prepared.get("num_points")):
        overrides.insert(0, Override("data.num_points", points))
    config = amend(config, fresh, overrides)

    # A data source that the file names runs only if it is ours, or a config here names it too.
    source, known = str(config["data"].get("_target_")), {*_OUR_SOURCES, *catalog.targets("data")}
    if not ("data._target_" in given or is_trusted(source, trust) or source in known):
        raise untrusted(source)
    ranks = local_ranks(config["trainer"])
    launch(f"{__name__}:evaluate_on_rank", ranks, checkpoint.path, config, trust, as_json)


def evaluate_on_rank(
    world: World, path: Path, config: Config, trust: list[str], as_json: bool
) -> None:
    folder = RunFolder(config["output_dir"]) if config["output_dir"] else None
    if folder and world.rank == 0 and folder.holds_run():
        raise UserError(f"{folder.path} already holds results. Choose another output_dir.")
    rank = Rank(config["trainer"], world)
    with remedies(config, trust), rank.running():
        checkpoint = read_checkpoint(path)
        description = checkpoint.description
        task = restore_task(checkpoint, trust)
        data = load_data(config, getattr(task, "model", None), world, description, trust)
        if data.example is not None and description.model:
            found = 0 if data.example.features is None else data.example.features.shape[2]
            if found != (expected := description.in_features):
                raise UserError(f"The model takes {expected} features, and the data has {found}.")
        trainer = rank.trainer(default_root_dir=rank.settings.default_root_dir)
        result = {**run_test(trainer, task, data, folder), "checkpoint": str(checkpoint.path)}
        say(to_json(result).rstrip() if as_json else summary(result))
        if folder and world.rank == 0:
            folder.write_result(result)
