"""Released names keep working, so public_api.txt changes only by additions.

`python tests/test_public_api.py` writes it anew.
"""

import enum
import importlib
import inspect
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

PINNED = Path(__file__).with_name("public_api.txt")
PACKAGES = ["ops", "nn", "models", "interop", "io", "data", "native", "inference"]
PACKAGES += ["tasks", "callbacks"]
ADAPTERS = [
    "chamfer",
    "flash_attn",
    "pointops",
    "torch_scatter",
    "emd",
    "pointnet2_ops",
    "pytorch3d",
    "spconv",
    "spconv.pytorch",
    "torch_cluster",
]
MODULES = [
    "layerzoo",
    "layerzoo.compat",
    *(f"layerzoo.{name}" for name in PACKAGES),
    *(f"layerzoo.compat.{name}" for name in ADAPTERS),
]


def signature(value):
    if not callable(value) or (inspect.isclass(value) and issubclass(value, Exception)):
        return ""
    if isinstance(value, enum.EnumMeta):  # whose signature changes with Python's version
        return f"({', '.join(value.__members__)})"
    if inspect.isclass(value) and issubclass(value, torch.nn.BatchNorm1d):
        return "(as torch's)"
    found = inspect.signature(value)
    bare = [parameter.replace(annotation=found.empty) for parameter in found.parameters.values()]
    text = str(found.replace(parameters=bare, return_annotation=found.empty))
    return re.sub(r"<class '[\w.]*\.(\w+)'>", r"\1", text)


def exports():
    for module in map(importlib.import_module, MODULES):
        for name in sorted(module.__all__):
            yield module.__name__, name, getattr(module, name)


def op_names():
    return sorted(n for n in torch._C._dispatch_get_all_op_names() if n.startswith("layerzoo"))


def public_api():
    lines = []
    for module, name, value in exports():
        lines.append(f"{module}.{name}{signature(value)}")
        if inspect.isclass(value) and issubclass(value, torch.nn.Module):
            lines.append(f"{module}.{name}.forward{signature(value.forward)}")
    return lines + [str(torch._C._get_schema(name, "")) for name in op_names()]


def test_names_signatures_and_schemas_are_pinned():
    assert public_api() == PINNED.read_text().splitlines(), "run python tests/test_public_api.py"


@pytest.mark.slow
def test_the_reference_builds_and_describes_every_name(tmp_path):
    pytest.importorskip("mkdocstrings", reason='needs the "docs" extra')
    build = [sys.executable, "-m", "mkdocs", "build", "--site-dir", tmp_path]
    subprocess.run(build, cwd=PINNED.parents[1], check=True)
    page = (tmp_path / "api.html").read_text()
    for module, name, value in exports():
        if not module.startswith("layerzoo.compat"):
            assert f'id="{module}.{name}"' in page, f"docs/api.md lacks {module}.{name}"
            assert value.__doc__, f"{module}.{name} has no docstring"


def test_imports_are_light_and_ops_registers_every_schema():
    script = """
import sys, layerzoo
assert not {"torch", "numpy"} & set(sys.modules)
import torch, layerzoo.ops
print(*sorted(n for n in torch._C._dispatch_get_all_op_names() if n.startswith("layerzoo::")))
import layerzoo.nn, layerzoo.models
assert not {"lightning", "hydra", "cupy", "torch._dynamo"} & set(sys.modules)
"""
    registered = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert registered == re.findall(r"^layerzoo::\w+", PINNED.read_text(), re.MULTILINE)


if __name__ == "__main__":
    PINNED.write_text("\n".join(public_api()) + "\n")
