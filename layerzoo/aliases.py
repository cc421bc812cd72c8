"""Import paths that stored configs and users' files hold, and where their targets are now."""

from typing import Any

MOVED = {
    "layerzoo.training.optimization.Cosine": "layerzoo.tasks.Cosine",
}


def with_current_paths(value: Any) -> Any:
    """A copy of plain values, with every `_target_` brought up to date."""
    if isinstance(value, list):
        return [with_current_paths(item) for item in value]
    if not isinstance(value, dict):
        return value
    current = {key: with_current_paths(item) for key, item in value.items()}
    if isinstance(name := current.get("_target_"), str):
        current["_target_"] = MOVED.get(name, name)
    return current
