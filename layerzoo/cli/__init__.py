"""The `layerzoo` command. A subcommand's module is imported only when it runs."""

import importlib
import os
import sys

from layerzoo import __version__
from layerzoo.errors import UserError, suggest
from layerzoo.runner.failure import explain

_COMMANDS = {
    "train": "train a model, or sweep over settings",
    "evaluate": "score a checkpoint on a test set",
    "predict": "label point-cloud files with a checkpoint",
    "export": "write a checkpoint's model as ONNX, a torch.export program or a compiled package",
    "compare": "put finished runs into one table",
    "build": "compile the native libraries ahead of their first use",
    "doctor": "check the installation, and say how to fix it",
}


def main(argv: list[str] | None = None) -> int:
    command, *arguments = (sys.argv[1:] if argv is None else argv) or ["--help"]
    try:
        return _dispatch(command, arguments)
    except SystemExit as request:  # from argparse
        if not isinstance(request.code, int):
            raise
        return request.code
    except BaseException as error:
        return explain(error).report()


def _dispatch(command: str, arguments: list[str]) -> int:
    if command in ("-h", "--help"):
        print("usage: layerzoo COMMAND [--help] ...\n")
        print("\n".join(f"  {name:<10}{purpose}" for name, purpose in _COMMANDS.items()))
        return 0
    if command == "--version":
        print(f"layerzoo {__version__}")
        return 0
    if command in ("-sc", "--shell-completion"):  # Hydra's script calls the bare program
        line = os.environ.get("COMP_LINE", "")
        os.environ["COMP_LINE"] = line.replace(" train ", " ", 1)
        command, arguments = "train", [command, *arguments]
    if command not in _COMMANDS:
        raise UserError(f"Unknown command {command}. {suggest(command, _COMMANDS)}")
    return importlib.import_module(f"layerzoo.cli.{command}").main(arguments)
