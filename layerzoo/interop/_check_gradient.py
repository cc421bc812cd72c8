"""Compares a function's gradient with finite differences."""

import copy
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from layerzoo.interop._arguments import Signature

# Steps as fractions of an input's typical size. The later ones are tried only on a mismatch: no
# one step suits both a kink nearby and a function that rounds to float32 inside.
_STEPS = {torch.float64: (1e-6, 1e-8, 1e-3), torch.float32: (1e-2, 1e-3)}


@torch.inference_mode(False)
def check_gradient(function: Callable[..., Any], *inputs: Any, tolerance: float = 1e-3) -> bool:
    """Returns True, or raises an AssertionError that names the input and element that are off.

    Checks the inputs that require grad, or every floating input if none does. It works on
    float64 copies and calls `function` twice per element, so keep the inputs small. A module is
    copied to float64 too; its parameters' gradients are not checked.

    Args:
        tolerance: the relative error allowed, beyond the rounding error of the outputs.
    """
    if not 0 <= tolerance < 1:
        raise ValueError(f"tolerance must be at least 0 and below 1, got {tolerance}")
    if any(isinstance(v, Tensor) and v.is_complex() and v.requires_grad for v in inputs):
        raise TypeError("check_gradient can't check a complex input; pass torch.view_as_real of it")
    signature = Signature(function)
    if isinstance(function, torch.nn.Module):
        function = copy.deepcopy(function).double()
    floats = [i for i, v in enumerate(inputs) if isinstance(v, Tensor) and v.is_floating_point()]
    checked = [i for i in floats if inputs[i].requires_grad] or floats
    if not checked:
        raise ValueError("check_gradient needs at least one floating tensor among the inputs")
    values = list(inputs)
    for i in floats:
        values[i] = inputs[i].detach().to(torch.float64, copy=True).contiguous()
        values[i].requires_grad_(i in checked)

    probe = _Probe(function, values)
    for position, gradient in zip(checked, probe.gradients(checked), strict=True):
        wrong = list(probe.mismatches(position, gradient, tolerance))
        if not wrong:
            continue
        if not probe.repeats():
            raise ValueError(
                f"{signature.function_name} gives other results for the same inputs, so finite "
                "differences say nothing; turn off dropout and other randomness"
            )
        element, given, measured = wrong[0]
        shape = values[position].shape
        index = [int(i) for i in torch.unravel_index(torch.tensor(element), shape)]
        raise AssertionError(
            f"{signature.function_name}: the gradient of {signature.name(position, values)} is "
            f"{'missing' if gradient is None else 'off'} at element {index}: it is {given:.6g}, "
            f"and finite differences give {measured:.6g} "
            f"({len(wrong)} of {shape.numel()} elements are off)"
        )
    return True


class _Probe:
    """Reduces the outputs to one number with random weights, which any wrong term changes."""

    def __init__(self, function: Callable[..., Any], values: list[Any]) -> None:
        self._function, self._values = function, values
        with torch.enable_grad():
            outputs = self._outputs()
            self._center = _joined(outputs)
        dtypes = {output.dtype for output in outputs}
        if not dtypes <= _STEPS.keys():
            raise TypeError(f"check_gradient needs float32 or float64 outputs, got {dtypes}")
        self._dtype = torch.float32 if torch.float32 in dtypes else torch.float64
        generator = torch.Generator().manual_seed(0)
        weights = torch.rand(len(self._center), generator=generator, device="cpu")
        self._weights = (weights + 0.5).to(self._center)
        # A loss is weighted too, to catch a gradient that ignores `grad`; its report is not.
        self._unit = self._weights.item() if len(weights) == 1 else 1.0

    def gradients(self, positions: list[int]) -> tuple[Tensor | None, ...]:
        if not self._center.requires_grad:
            return (None,) * len(positions)
        inputs = [self._values[position] for position in positions]
        return torch.autograd.grad(self._center, inputs, self._weights, allow_unused=True)

    @torch.no_grad()
    def repeats(self) -> bool:
        """True but for rounding, in which sums on a GPU may differ."""
        noise = 1e3 * torch.finfo(self._dtype).eps
        floor = noise * _typical_size(self._center)
        return torch.allclose(_joined(self._outputs()), self._center, noise, floor, equal_nan=True)

    def mismatches(
        self, position: int, gradient: Tensor | None, tolerance: float
    ) -> Iterator[tuple[int, float, float]]:
        """Yields the flat index, given gradient and measured slope of each wrong element."""
        flat = self._values[position].detach().view(-1)
        given = torch.zeros_like(flat) if gradient is None else gradient.flatten()
        size, typical = _typical_size(flat) or 1.0, _typical_size(given)
        for element, claimed in enumerate(given.tolist()):
            slopes = []
            for step in _STEPS[self._dtype]:
                slope, rounding = self._slope(flat, element, step * size)
                if abs(claimed - slope) <= tolerance * max(abs(slope), typical / 10) + rounding:
                    break
                slopes.append(slope)
            else:
                yield element, claimed / self._unit, slopes[0] / self._unit

    @torch.no_grad()
    def _slope(self, flat: Tensor, element: int, step: float) -> tuple[float, float]:
        """The central difference, and a bound on what rounding the outputs adds to it."""
        original = flat[element].item()
        sides = []
        for shifted in (original + step, original - step):
            flat[element] = shifted
            sides.append(_joined(self._outputs()))
        flat[element] = original
        moved = sides[0] != sides[1]
        change = ((sides[0] - sides[1]) * self._weights)[moved].sum().item()
        sizes = (sides[0] * self._weights).abs().nan_to_num(posinf=0)
        size = max(sizes[moved].sum().item(), _typical_size(sizes))
        return change / (2 * step), torch.finfo(self._dtype).eps * size / step

    def _outputs(self) -> list[Tensor]:
        result = self._function(*self._values)
        results = result if isinstance(result, (tuple, list)) else (result,)
        outputs = [r for r in results if isinstance(r, Tensor) and r.is_floating_point()]
        if not outputs:
            raise TypeError("check_gradient needs a function that returns a floating tensor")
        return outputs


def _joined(outputs: list[Tensor]) -> Tensor:
    return torch.cat([output.flatten().double() for output in outputs])


def _typical_size(values: Tensor) -> float:
    finite = values[values.isfinite()]
    return finite.abs().mean().item() if len(finite) else 0.0
