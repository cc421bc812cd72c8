"""An optimizer's settings by the names of parameters."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from numbers import Real
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from layerzoo.errors import UserError, suggest

_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)


class ParameterGroups:
    """A task's `optimizer`, with settings by globs on the names of `model`'s parameters.

    Args:
        optimizer: takes the groups, such as `partial(torch.optim.AdamW, lr=2e-3)`.
        groups: such as `[{"match": "*block*", "lr": 2e-4}]`. The first match wins.
        freeze: globs of parameters that don't train. They are frozen at once, and a BatchNorm
            whose parameters are frozen keeps its statistics too.
        decay_norms_and_biases: whether weight decay reaches one-dimensional parameters, in the
            groups that don't set a decay of their own.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: Callable[[list[dict[str, Any]]], Optimizer],
        *,
        groups: Sequence[Mapping[str, Any]] = (),
        freeze: Sequence[str] = (),
        decay_norms_and_biases: bool = True,
    ) -> None:
        self._model, self._optimizer, self._decay_all = model, optimizer, decay_norms_and_biases
        self._groups = [dict(group) for group in groups]
        named = dict(model.named_parameters())
        for pattern in [freeze] if isinstance(freeze, str) else freeze:
            for name in _matching("freeze", pattern, named):
                named[name].requires_grad_(False)
        for module in model.modules() if freeze else ():
            frozen = [not p.requires_grad for p in module.parameters()]
            if isinstance(module, _NORMS) and frozen and all(frozen):
                module.eval()
        left = [name for name, parameter in named.items() if parameter.requires_grad]
        for group in self._groups:
            if not isinstance(group.get("match"), str):
                raise UserError(f"Each of optimizer.groups needs a glob as its match, got {group}.")
            taken = set(_matching("groups", group["match"], left))
            left = [name for name in left if name not in taken]

    def __call__(self, parameters: Iterable[nn.Parameter]) -> Optimizer:
        names = {parameter: name for name, parameter in self._model.named_parameters()}
        members: list[list[nn.Parameter]] = [[] for _ in range(1 + len(self._groups))]
        for parameter in parameters:
            fits = (fnmatchcase(names.get(parameter, ""), group["match"]) for group in self._groups)
            if parameter.requires_grad:
                members[next((i for i, fit in enumerate(fits, 1) if fit), 0)].append(parameter)
        groups = []
        for given, chosen in zip([{}, *self._groups], members, strict=True):
            options = {key: value for key, value in given.items() if key != "match"}
            if self._decay_all or "weight_decay" in options:
                groups.append({**options, "params": chosen})
            else:
                groups.append({**options, "params": [p for p in chosen if p.ndim > 1]})
                spared = [p for p in chosen if p.ndim <= 1]
                groups.append({**options, "params": spared, "weight_decay": 0.0})
        if not any(members):
            raise UserError("No parameter is left to train. Check optimizer.freeze.")
        optimizer = self._optimizer([group for group in groups if group["params"]])
        for key, value in (item for group in self._groups for item in group.items()):
            if key != "match" and key not in optimizer.defaults:
                hint = suggest(key, optimizer.defaults)
                raise UserError(f"Unknown key {key} in optimizer.groups. {hint}")
            is_number = isinstance(value, Real | Tensor)
            if key in ("lr", "weight_decay") and not (is_number and value >= 0):
                raise UserError(f"{key} in optimizer.groups must be 0 or more, got {value!r}.")
        return optimizer


def _matching(key: str, pattern: str, names: Iterable[str]) -> list[str]:
    names = list(names)
    if found := [name for name in names if fnmatchcase(name, pattern)]:
        return found
    starts = dict.fromkeys(".".join(name.split(".")[:2]) for name in names)
    raise UserError(
        f"optimizer.{key}: {pattern!r} matches no parameter that is left. "
        f"Their names begin with: {', '.join(starts) or 'there are none'}."
    )
