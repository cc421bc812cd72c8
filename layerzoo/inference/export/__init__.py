"""Checkpoints to files that run without the model's code: ONNX, torch.export and AOTInductor."""

from collections.abc import Collection
from pathlib import Path

import torch
from torch import nn

from layerzoo.checkpoint import read_checkpoint
from layerzoo.errors import UserError
from layerzoo.inference.export.inputs import Inputs
from layerzoo.inference.export.writing import Exported, export_model
from layerzoo.models.base import Model

_VOXELS_FROM_THE_MIDDLE = 20  # of a sample, so that most of its voxels have neighbours


def export_checkpoint(
    checkpoint: Path, out: Path, *, compiled: bool, device: str, trust: Collection[str]
) -> Exported:
    out, target = out.expanduser(), _checked_device(device)
    form = _form_of(out, compiled, target)
    stored = read_checkpoint(checkpoint)
    if out.exists() and out.samefile(stored.path):
        raise UserError(f"--out {out} is the checkpoint itself. Choose another name.")
    model, description = stored.model(trust), stored.description
    voxel_size = getattr(model, "voxel_size", None)
    inputs = Inputs(
        features=description.in_features,
        points=description.preprocessing.get("num_points") or 1024,
        packed=_takes_offsets(model, bool(description.preprocessing.get("packed"))),
        extent=1.0 if voxel_size is None else _VOXELS_FROM_THE_MIDDLE * voxel_size,
        device=target,
    )
    facts = {
        "task": description.task,
        "class_names": description.class_names,
        "preprocessing": description.preprocessing,
    }
    try:
        return export_model(model, inputs, out, form, facts)
    except OSError as error:
        raise UserError(f"Can't write {out}: {error.strerror or error}.") from error


def _takes_offsets(model: nn.Module, trained_packed: bool) -> bool:
    # A point network takes either kind of batch, and only the padded kind fits every format.
    return getattr(model, "packed", False) is True or (
        trained_packed and not isinstance(model, Model)
    )


def _form_of(out: Path, compiled: bool, device: torch.device) -> str:
    suffix = out.suffix.lower()
    if out.is_dir() or suffix not in (".onnx", ".pt2"):
        raise UserError(f"--out must name a file that ends in .onnx or .pt2, got {out}.")
    if suffix == ".pt2":
        return "compiled" if compiled else "program"
    if compiled:
        raise UserError(f"--aoti writes a .pt2 file, not {out}.")
    if device.type != "cpu":
        raise UserError("An ONNX file is the same for every device. Leave out --device.")
    return "onnx_file"


def _checked_device(name: str) -> torch.device:
    try:
        device = torch.device(name)
    except RuntimeError:
        device = None
    if device is None or device.type not in ("cpu", "cuda"):
        raise UserError(f"--device must be cpu, cuda or cuda:NUMBER, got {name!r}.")
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise UserError(f"There is no {name} here. Export on the kind of machine that will run it.")
    return device
