"""Groups finished runs by their settings, and averages each group over its seeds."""

import json
import statistics
from dataclasses import dataclass
from typing import Any

from layerzoo.runner.run_folder import Config, RunFolder, flatten

_INCIDENTAL = ("seed", "output_dir", "resume", "logger", "choices", "notes")
_COSTS = ("parameters", "step_time_ms", "peak_memory_mb")


@dataclass(frozen=True)
class Figure:
    mean: float
    deviation: float | None
    """The sample standard deviation; None for a single run."""


@dataclass(frozen=True)
class Row:
    settings: dict[str, str]
    """Those that tell this row from the others."""
    runs: int
    figures: dict[str, Figure]


def compare_runs(runs: list[RunFolder]) -> list[Row]:
    groups: dict[str, tuple[Config, list[dict[str, float]]]] = {}
    for run in runs:
        config = run.read_config()
        identity = json.dumps(_settings(config), sort_keys=True, default=str)
        groups.setdefault(identity, (config, []))[1].append(_figures(run.read_result() or {}))
    labels = _labels([config for config, _ in groups.values()])
    return [
        Row(label, len(results), _average(results))
        for label, (_, results) in zip(labels, groups.values(), strict=True)
    ]


def _settings(config: Config) -> dict[str, Any]:
    return flatten({key: value for key, value in config.items() if key not in _INCIDENTAL})


def _labels(configs: list[Config]) -> list[dict[str, str]]:
    """The groups whose options differ, and the keys whose differences those don't explain."""
    choices = [config["choices"] for config in configs]
    settings = [_settings(config) for config in configs]
    named = dict.fromkeys(group for choice in choices for group in choice)
    groups = [g for g in named if g != "logger" and len({c.get(g) for c in choices}) > 1]
    labels = [{g: str(c.get(g) or "-") for g in groups} for c in choices]

    for key in dict.fromkeys(key for flat in settings for key in flat):
        values = [str(flat.get(key, "-")) for flat in settings]
        seen: dict[tuple[Any, ...], set[str]] = {}
        for choice, value in zip(choices, values, strict=True):
            origin = (choice.get(group) for group in ("experiment", "data", key.partition(".")[0]))
            seen.setdefault(tuple(origin), set()).add(value)
        if any(len(found) > 1 for found in seen.values()):
            for label, value in zip(labels, values, strict=True):
                label[key] = value
    return labels if labels[0] else [{"model": str(c.get("model"))} for c in choices]


def _figures(result: dict[str, Any]) -> dict[str, float]:
    figures = {
        f"{split}_{name}": value
        for split in ("val", "test")
        for name, value in (result.get(split) or {}).items()
        if name not in ("samples", "loss")  # losses of different kinds don't compare
    }
    figures.update({name: result.get(name) for name in _COSTS})
    return {name: value for name, value in figures.items() if isinstance(value, int | float)}


def _average(results: list[dict[str, float]]) -> dict[str, Figure]:
    figures = {}
    for name in dict.fromkeys(name for result in results for name in result):
        values = [result[name] for result in results if name in result]
        deviation = statistics.stdev(values) if len(values) > 1 else None
        figures[name] = Figure(statistics.mean(values), deviation)
    return figures
