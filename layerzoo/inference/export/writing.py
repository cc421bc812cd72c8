"""Writes a model in a form that runs without its code, and checks the result against it."""

import importlib
import io
import json
import logging
import tempfile
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, redirect_stderr
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx.experimental import _config as shape_config

from layerzoo.errors import UserError
from layerzoo.inference.export.inputs import Inputs
from layerzoo.inference.export.sizes import fewest_points

# Rounding alone gives 1e-6, but may also swap two nearly equal neighbours in a feature search.
_LARGEST_ERROR = 5e-3
_CHATTY_LOGGERS = ("torch.onnx", "torch.export", "onnxscript", "onnx_ir")


@dataclass(frozen=True)
class Exported:
    inputs: Inputs
    fewest_points: int
    error: float
    """Relative to the model, on clouds of other sizes than it was traced with."""


def export_model(
    model: nn.Module, inputs: Inputs, out: Path, form: str, description: Mapping[str, Any]
) -> Exported:
    """Unless the new file passes its check, `out` stays as it was.

    `form` names a module of this package: "program", "onnx_file" or "compiled".
    """
    backend = _import_backend(form)
    model = _TensorsOnly(model, inputs.packed).to(inputs.device).eval()
    out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".export-", dir=out.parent) as folder, tracing():
        with _refusing("torch.export can't trace the model with free sizes"):
            shapes = (inputs.dynamic_shapes(),)
            program = torch.export.export(model, inputs.example(), dynamic_shapes=shapes)
        fewest = fewest_points(program, inputs)
        expected = [(sample, model(*sample)) for sample in inputs.samples(fewest)]
        facts = {
            **description,
            "features": inputs.features,
            "packed": inputs.packed,
            "fewest_points": fewest,
        }
        metadata = {f"layerzoo.{key}": json.dumps(value) for key, value in facts.items()}
        draft = Path(folder) / f"model{out.suffix.lower()}"
        with _refusing(f"The model can't be written as {backend.NAME}"):
            backend.write(program, inputs, draft, metadata)
            run = backend.load(draft)
        error = max(_error_on(run, sample, prediction) for sample, prediction in expected)
        for path in sorted(Path(folder).glob("*/*")):  # what the file needs beside it
            (out.parent / path.parent.name).mkdir(exist_ok=True)
            path.replace(out.parent / path.relative_to(folder))
        draft.replace(out)
    return Exported(inputs, fewest, error)


def _import_backend(form: str) -> Any:
    try:
        return importlib.import_module(f"{__package__}.{form}")
    except ModuleNotFoundError as error:
        raise UserError(
            f"ONNX export needs {error.name}. Install layerzoo's `onnx` extra, "
            "or run pip install onnxruntime onnxscript."
        ) from error


class _TensorsOnly(nn.Module):
    """Takes its inputs by position and returns one tensor, which every runtime can do."""

    def __init__(self, model: nn.Module, packed: bool) -> None:
        super().__init__()
        self.model, self.packed = model, packed

    def forward(self, *inputs: Tensor) -> Tensor:
        result = (
            self.model(*inputs[:-1], offsets=inputs[-1]) if self.packed else self.model(*inputs)
        )
        return result["output"] if isinstance(result, Mapping) else result


def _error_on(run: Callable[..., Any], sample: tuple[Tensor, ...], expected: Tensor) -> float:
    subject = f"On points of shape {tuple(sample[0].shape)}, the exported model"
    with _refusing(f"{subject} fails"):
        found = run(*sample).to(expected.device)
    if found.shape != expected.shape:
        raise UserError(f"{subject} gives shape {tuple(found.shape)}, not {tuple(expected.shape)}.")
    if not expected.isfinite().all():
        raise UserError("The model gives values that are not finite. Did its training diverge?")
    error = float((found - expected).norm() / expected.norm().clamp(min=1e-30))
    if not found.isfinite().all():
        raise UserError(f"{subject} gives values that are not finite, so nothing was written.")
    if error > _LARGEST_ERROR:
        raise UserError(
            f"{subject} differs from the checkpoint's by {error:.1%}, so nothing was written. "
            "Does the model draw random numbers in eval mode, or keep a size as a Python number?"
        )
    return error


@contextmanager
def _refusing(summary: str) -> Iterator[None]:
    """torch's exporters raise many types, wrap them, append pages of advice and print the graph."""
    try:
        with redirect_stderr(io.StringIO()):
            yield
    except (UserError, OSError):
        raise
    except Exception as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        if isinstance(cause, UserError):
            raise cause from None
        reason = str(cause).strip().split("\n\n")[0][:600]
        raise UserError(f"{summary}: {type(cause).__name__}: {reason}") from error


@contextmanager
def tracing() -> Iterator[None]:
    """Without gradients, and without the exporters' notes on their own insides."""
    loggers = {logger: logger.level for logger in map(logging.getLogger, _CHATTY_LOGGERS)}
    # Otherwise torch pins a derived size, such as the number of clouds, to being 1 or not 1.
    any_size = shape_config.patch(backed_size_oblivious=True)  # type: ignore[attr-defined]
    with torch.no_grad(), any_size, warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)
        warnings.filterwarnings("ignore", category=UserWarning, module="torch|onnx")
        for logger in loggers:
            logger.setLevel(logging.ERROR)
        try:
            yield
        finally:
            for logger, level in loggers.items():
                logger.setLevel(level)
