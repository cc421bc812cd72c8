"""Between the label codes in a user's files and the class indices of a model."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from layerzoo.data.sets import IGNORE
from layerzoo.errors import UserError

# The code of a point without a label. No class can list it.
NO_CODE = -(2**63)
_NO_LABEL = {
    *("", "-", "--", ".", "?", "na", "n/a", "#n/a", "<na>", "null", "none", "missing", "unknown"),
    *("unlabeled", "unlabelled", "unclassified", "undefined", "unassigned", "ignore", "void"),
}


def parse_classes(classes: Any) -> dict[str, list[int]]:
    """Check `data.classes`, and give each class a list of codes."""
    example = "such as {ground: [2], vegetation: [3, 4, 5]}"
    if not isinstance(classes, Mapping) or len(classes) < 2:
        raise UserError(f"data.classes must name two classes or more, {example}; got {classes}")
    parsed: dict[str, list[int]] = {}
    owners: dict[int, str] = {}
    for name, value in classes.items():
        codes = list(value) if isinstance(value, list | tuple) else [value]
        if not codes or any(type(code) is not int or abs(code) >= 2**63 for code in codes):
            raise UserError(f"data.classes: {name} needs whole numbers, {example}; got {value}")
        for code in codes:
            if owners.setdefault(code, name) != name:
                raise UserError(f"data.classes: code {code} is in {owners[code]} and in {name}")
        parsed[str(name)] = codes
    return parsed


def class_indices(codes: np.ndarray, classes: Mapping[str, list[int]]) -> np.ndarray:
    """The class of each code, or IGNORE where no class lists it."""
    pairs = sorted((code, index) for index, own in enumerate(classes.values()) for code in own)
    known, indices = np.array(pairs, dtype=np.int64).T
    place = np.searchsorted(known, codes).clip(max=len(known) - 1)
    return np.where(known[place] == codes, indices[place], IGNORE)


def whole_codes(values: np.ndarray, field: str, skipped: int = 0) -> np.ndarray:
    """A label field as int64, with NO_CODE for a point without a label.

    Text and PLY files often store codes as floats. `skipped` points came before these.
    """
    if values.ndim != 1:
        raise UserError(f"its field {field!r} is not one number a point, so it can't be a label")
    numbers = values
    if values.dtype.kind not in "biuf":
        words, place = np.unique(values.astype(str), return_inverse=True)
        numbers = np.array([_number(word) for word in words])[place]
    if numbers.dtype.kind != "f":
        return numbers.astype(np.int64)
    missing = np.isnan(numbers)
    wrong = np.flatnonzero(~missing & (~(abs(numbers) < 2**53) | (numbers != np.round(numbers))))
    if len(wrong):
        raise UserError(
            f"labels must be whole numbers, but point {skipped + wrong[0] + 1} has {field} = "
            f"{values[wrong[0]]}"
        )
    return np.where(missing, NO_CODE, np.nan_to_num(numbers).astype(np.int64))


def _number(word: str) -> float:
    """NaN for a word that says "no label", and infinity for one that is no code."""
    if word.strip().lower() in _NO_LABEL:
        return math.nan
    try:
        return float(word)
    except ValueError:
        return math.inf
