"""`layerzoo train`: one run, a resumed run, or a sweep."""

import argparse
import textwrap

from layerzoo.cli import arguments
from layerzoo.errors import UserError
from layerzoo.runner import application
from layerzoo.runner.catalog import GROUPS, Catalog
from layerzoo.runner.config import compose
from layerzoo.runner.overrides import rewrite
from layerzoo.runner.sweep import expand
from layerzoo.runner.yaml_files import to_yaml

_EXAMPLES = """\
examples:
  layerzoo train
  layerzoo train data=modelnet40 data.root=DIR layer=edge_conv trainer.max_epochs=20
  layerzoo train experiment=dgcnn_modelnet40 data.root=DIR trainer.devices=4
  layerzoo train -m layer=neighbor_conv,edge_conv seed=1,2,3
  layerzoo train -m hydra/sweeper=optuna 'optimizer.lr=interval(1e-4,1e-2)' data.val_fraction=0.1
  layerzoo train resume=RUN_DIR
  layerzoo train init_from=CHECKPOINT data=folder data.root=DIR

common keys: seed, output_dir, resume, init_from, data.root, data.batch_size, data.num_points,
  data.val_fraction, optimizer.lr, trainer.max_epochs, trainer.devices, trainer.precision, monitor
"""


def run(options: argparse.Namespace) -> int:
    catalog = Catalog(options.config_dir)
    if options.help:
        print(arguments.train.format_help(), _groups(catalog), _EXAMPLES, sep="\n", end="")
        return 0
    name = options.config_name.removesuffix(".yaml").removesuffix(".yml")
    if not catalog.text(name):
        raise UserError(f"There is no {name}.yaml. Name its folder with --config-dir.")
    if options.shell_completion:
        return application.run(catalog, [*options.overrides, f"--config-name={name}", "-sc"])
    overrides = rewrite(options.overrides, catalog, sweep=options.multirun)
    if options.cfg == "job" and not options.package:
        # As they would run and be stored, which is more than Hydra knows.
        jobs = expand(overrides) if options.multirun else [overrides]
        configs = [application.configure(compose(catalog, job, name)) for job in jobs]
        print(*map(to_yaml, configs), sep="---\n", end="")
        return 0
    flags = [
        f"--{flag.replace('_', '-')}{'' if value is True else f'={value}'}"
        for flag in ("config_name", "multirun", "cfg", "package", "resolve", "info", "hydra_help")
        if (value := name if flag == "config_name" else getattr(options, flag))
    ]
    # Hydra writes nothing into a run's folder: ranks would race, and config.yaml says it all.
    return application.run(catalog, ["hydra.output_subdir=null", *overrides, *flags])


def _groups(catalog: Catalog) -> str:
    lines = (f"  {group + '=':<13}{', '.join(catalog.options(group))}" for group in GROUPS)
    wrapped = (textwrap.fill(line, 100, subsequent_indent=" " * 15) for line in lines)
    return "groups:\n" + "\n".join(wrapped) + "\n"
