"""What a module in benchmarks/cases yields, and what it is given."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from benchmarks.clouds import load_clouds

Call = Callable[[], Any]
EAGER = "eager torch"
COMPILED = "torch.compile"


@dataclass(frozen=True)
class Setup:
    device: torch.device
    clouds_file: Path | None = None

    def clouds(self, name: str) -> Tensor:
        """(B, N, 3) float32: "objects", "tiles", "sweep" or "scan"."""
        return load_clouds(name, self.clouds_file).to(self.device)


@dataclass(frozen=True)
class Case:
    """One row of the table."""

    op: str
    input: str
    ours: Call
    check: Callable[[], None]  # raises unless our result is the reference's
    # Each builds the call to time, and raises ImportError if its package isn't installed.
    rivals: Mapping[str, Callable[[], Call]] = field(default_factory=dict)
    # Shown for scale, such as the op beneath an adapter; they count in no speed-up.
    baselines: Mapping[str, Call] = field(default_factory=dict)
    wraps: bool = False  # its one baseline, so that the row shows what the wrapper costs


def as_call(function: Callable[..., Any], *inputs: Any, upstream: Sequence[Tensor] = ()) -> Call:
    """`function(*inputs)`; with `upstream` gradients, also its backward pass."""
    if not upstream:
        return lambda: function(*inputs)
    leaves = [value for value in inputs if isinstance(value, Tensor) and value.requires_grad]

    def with_backward() -> Any:
        outputs = function(*inputs)
        return outputs, torch.autograd.grad(outputs, leaves, upstream)

    return with_backward


def torch_rivals(
    function: Callable[..., Any], *inputs: Any, upstream: Sequence[Tensor] = ()
) -> dict[str, Callable[[], Call]]:
    """A plain-PyTorch function as it is, and compiled for these very shapes."""

    def compiled() -> Call:
        torch.compiler.reset()
        return as_call(torch.compile(function, dynamic=False), *inputs, upstream=upstream)

    return {EAGER: lambda: as_call(function, *inputs, upstream=upstream), COMPILED: compiled}


def agrees_with(ours: Call, reference: Call, **tolerances: Any) -> Callable[[], None]:
    return lambda: torch.testing.assert_close(ours(), reference(), **tolerances)
