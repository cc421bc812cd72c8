"""The `layerzoo` command. A subcommand's module is imported only when it runs."""

import importlib
import os
import sys

from layerzoo import signals
from layerzoo.cli.arguments import commands, program
from layerzoo.errors import UserError, suggest
from layerzoo.runner.failure import explain


def main(argv: list[str] | None = None) -> int:
    command, *arguments = (sys.argv[1:] if argv is None else argv) or ["--help"]
    if command in ("-sc", "--shell-completion"):  # Hydra's script calls the bare program
        line = os.environ.get("COMP_LINE", "")
        os.environ["COMP_LINE"] = line.replace(" train ", " ", 1)
        command, arguments = "train", [command, *arguments]
    try:
        if command in ("-h", "--help", "--version"):
            program.parse_args([command])
        if command not in commands.choices:
            raise UserError(f"Unknown command {command}. {suggest(command, commands.choices)}")
        options = commands.choices[command].parse_intermixed_args(arguments)
        with signals.stop_on_signals():  # importing torch takes seconds
            module = importlib.import_module(f"layerzoo.cli.{command}")
            signals.check()
        return module.run(options)
    except SystemExit as request:  # from argparse
        if not isinstance(request.code, int):
            raise
        return request.code
    except BaseException as error:
        return explain(error).report()
