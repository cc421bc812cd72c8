"""A `torch.export` program, which calls layerzoo's ops by name."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram

from layerzoo.inference.export.inputs import Inputs

NAME = "a torch.export program"


def write(program: ExportedProgram, inputs: Inputs, path: Path, metadata: dict[str, str]) -> None:
    torch.export.save(program, path, extra_files=metadata)


def load(path: Path) -> Callable[..., Any]:
    return torch.export.load(path).module()


def our_ops(program: ExportedProgram) -> list[Any]:
    """Each op of layerzoo that the program calls, once."""
    graphs = (module.graph for module in program.graph_module.modules() if hasattr(module, "graph"))
    targets = dict.fromkeys(node.target for graph in graphs for node in graph.nodes)
    return [target for target in targets if getattr(target, "namespace", None) == "layerzoo"]
