"""`layerzoo evaluate`: scores a checkpoint on a test set."""

import argparse
import os
from pathlib import Path


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="layerzoo evaluate",
        description="Score a checkpoint on the test set of the data that it was trained on, or "
        "of other data with the same classes.",
    )
    add = parser.add_argument
    add("checkpoint", type=Path, help="a checkpoint, or a run folder")
    add("overrides", nargs="*", metavar="KEY=VALUE",
        help="data and trainer settings; output_dir=DIR saves the results")  # fmt: skip
    add("--trust", action="append", default=[], metavar="PACKAGE",
        help="a package or module of your own whose code the checkpoint may run")  # fmt: skip
    add("-cd", "--config-dir", type=Path, action="append", default=[], metavar="DIR",
        help="a folder of your own configs")  # fmt: skip
    add("--json", action="store_true", help="print the result as JSON")
    options = parser.parse_intermixed_args(argv)

    from layerzoo.checkpoint import read_checkpoint
    from layerzoo.checkpoint.components import is_trusted, untrusted
    from layerzoo.cli.config import Catalog
    from layerzoo.cli.launch import launch
    from layerzoo.cli.overrides import Override, parse
    from layerzoo.errors import UserError
    from layerzoo.training.run import Evaluation
    from layerzoo.training.world import local_ranks

    [overrides] = parse(options.overrides)
    for override in overrides:
        if override.key.partition(".")[0] not in ("data", "trainer", "output_dir"):
            raise UserError(
                f"The checkpoint fixes {override.key}. Evaluation takes data, trainer and "
                "output_dir settings."
            )
    checkpoint = read_checkpoint(options.checkpoint)
    stored = checkpoint.description.config
    catalog = Catalog(options.config_dir)
    # Only the data comes from the run: its devices and loggers belong to the machine it ran on.
    config = Catalog().compose([])
    config["data"] = data = dict(stored.get("data") or {})
    if data.get("cache_dir") and not os.path.isdir(str(data["cache_dir"])):
        data["cache_dir"] = None
    config["choices"]["data"] = stored.get("choices", {}).get("data")
    # Other data, too, is sampled as the model saw its own.
    sampling = [Override("data.num_points", data["num_points"])] if "num_points" in data else []
    config = catalog.amend(config, [*sampling, *overrides])

    # A data source that the file names runs only if a config on this machine names it too.
    source = str(config["data"].get("_target_"))
    if not is_trusted(source, options.trust) and source not in catalog.targets("data"):
        raise untrusted(source)

    job = Evaluation(checkpoint.path, config, options.trust, options.json)
    failure = launch("layerzoo.training.run:evaluate", job, local_ranks(config["trainer"]))
    return failure.report() if failure else 0
