"""The commands and their arguments. Nothing heavy is imported, so `--help` answers at once."""

import argparse
from pathlib import Path

from layerzoo import __version__


def _codes(text: str) -> tuple[int, ...]:
    try:
        codes = tuple(int(code) for code in text.strip("[] ").replace(",", " ").split())
    except ValueError:
        codes = ()
    if not codes or any(abs(code) >= 2**63 for code in codes):
        raise argparse.ArgumentTypeError(f"expected whole numbers such as 7,18, got {text!r}")
    return codes


program = argparse.ArgumentParser(prog="layerzoo", usage="layerzoo COMMAND [--help] ...")
program.add_argument("--version", action="version", version=f"layerzoo {__version__}")
commands = program.add_subparsers(title="commands", metavar="COMMAND", prog="layerzoo")

opens_a_checkpoint = argparse.ArgumentParser(add_help=False)
add = opens_a_checkpoint.add_argument
add("checkpoint", type=Path, help="a checkpoint, or a run folder")
add("--trust", action="append", default=[], metavar="PACKAGE",
    help="a package or module of your own whose code the checkpoint may run")  # fmt: skip

train = commands.add_parser(
    "train",
    help="train a model, or sweep over settings",
    description="Train a model and test it. With no arguments: on generated shapes.",
    add_help=False,
)
add = train.add_argument
add("overrides", nargs="*", metavar="KEY=VALUE", help="a group's option, or a single setting")
add("-h", "--help", action="store_true", help="show this text")
add("-m", "--multirun", action="store_true", help="run every combination of KEY=A,B,...")
add("-cd", "--config-dir", "-cp", "--config-path", type=Path, action="append", default=[],
    metavar="DIR", help="your own configs, such as DIR/layer/mine.yaml")  # fmt: skip
add("-cn", "--config-name", default="config", metavar="NAME", help="the top-level config file")
add("-c", "--cfg", choices=["job", "hydra", "all"], help="print the config, and don't train")
add("-p", "--package", help="with --cfg: only this part")
add("--resolve", action="store_true", help="with --cfg hydra or all: resolve interpolations")
add("-i", "--info", nargs="?", const="all", metavar="TOPIC", help="Hydra's account of the config")
add("-sc", "--shell-completion", action="store_true", help="with install=bash, zsh or fish")
add("--hydra-help", action="store_true", help="Hydra's own help, with its launchers and sweepers")

add = commands.add_parser(
    "evaluate",
    help="score a checkpoint on a test set",
    description="Score a checkpoint on the test set of the data that it was trained on, or "
    "of other data with the same classes.",
    parents=[opens_a_checkpoint],
).add_argument
add("overrides", nargs="*", metavar="KEY=VALUE",
    help="data, trainer and votes; output_dir=DIR saves the results")  # fmt: skip
add("-cd", "--config-dir", type=Path, action="append", default=[], metavar="DIR",
    help="a folder of your own configs")  # fmt: skip
add("--json", action="store_true", help="print the result as JSON")

predict = commands.add_parser(
    "predict",
    help="label point-cloud files with a checkpoint",
    description="Label files with a checkpoint and its own preprocessing. A classifier writes "
    "predictions.csv. A segmenter writes each file again, with a label for every point, "
    "and a picture of it.",
    parents=[opens_a_checkpoint],
)
add = predict.add_argument
add("files", type=Path, nargs="+", metavar="FILE", help="point-cloud files, or folders of them")
add("--out", type=Path, required=True, metavar="DIR", help="the folder for the results")
add("--skip-existing", action="store_true", help="skip files that already have a result")
add("--device", help="such as cpu or cuda:1 (default: the GPU, if there is one)")
add("--devices", metavar="N|LIST",
    help="spread the files over several: a number, GPUs such as 0,2, or auto")  # fmt: skip
add = predict.add_argument_group("segmentation").add_argument
add("--field", metavar="NAME", help="where labels go (default: the field trained on)")
add("--confidence", action="store_true", help="add a field with each label's probability")
add("--keep-classes", type=_codes, default=(), metavar="CODES",
    help="points that have one of these codes keep it, such as 7,18")  # fmt: skip
add("--scratch", type=Path, metavar="DIR",
    help="where a large scan's tiles wait (default: the folder for the results)")  # fmt: skip

add = commands.add_parser(
    "export",
    help="write a checkpoint's model as ONNX, a torch.export program or a compiled package",
    description="Write a checkpoint's model for any number of clouds and points, and check "
    "the file against it.",
    parents=[opens_a_checkpoint],
).add_argument
add("--out", type=Path, required=True, metavar="FILE",
    help="NAME.onnx for ONNX, or NAME.pt2 for a torch.export program")  # fmt: skip
add("--aoti", action="store_true", help="make the .pt2 a compiled package, which C++ can run")
add("--device", default="cpu", help="where a .pt2 will run, such as cuda (default: cpu)")

add = commands.add_parser(
    "compare",
    help="put finished runs into one table",
    description="Compare finished runs. Runs that differ only in their seed share a row, as "
    "mean ± standard deviation.",
).add_argument
add("folders", nargs="+", type=Path, metavar="RUN_DIR", help="a run, or a folder of runs")
add("--format", choices=["text", "csv", "markdown", "latex"], default="text")

build = commands.add_parser(
    "build",
    help="compile the native libraries ahead of their first use",
    description="Compile the native libraries now. By default: for this machine's CPU and "
    "GPUs, into the cache.",
)
add = build.add_mutually_exclusive_group().add_argument
add(
    "--out",
    type=Path,
    metavar="DIR",
    help="write portable libraries, for another machine to load with LAYERZOO_PREBUILT=DIR",
)
add(
    "--wheel",
    type=Path,
    metavar="DIR",
    help="write a binary wheel, for every CPU level and every GPU from sm_75 on",
)
add = build.add_argument
add("libraries", nargs="*", help="which ones (default: all)")
add("--device", choices=["cpu", "cuda"], help="build for this device alone")
add(
    "--arch",
    metavar="LIST",
    help="GPU architectures, as in '8.0;9.0+PTX' (default: TORCH_CUDA_ARCH_LIST, or this "
    "machine's)",
)
add(
    "--cpu-level",
    choices=["baseline", "avx2", "avx512"],
    help="one instruction set (default: this machine's, or all of them when portable)",
)

commands.add_parser(
    "doctor",
    help="check the installation, and say how to fix it",
    description="Show versions, the toolchain and each device's backend, and test the kernels. "
    "Exits with 1 unless every device runs them correctly.",
)
