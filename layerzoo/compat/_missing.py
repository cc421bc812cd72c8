"""What an adapter says when it is asked for something of its library that it lacks."""

from collections.abc import Callable
from typing import NoReturn


def not_offered(name: str) -> str:
    return f"layerzoo.compat doesn't offer {name}; docs/migration.md lists what it has and lacks"


def refuse_other_names(peer: str) -> Callable[[str], NoReturn]:
    """An adapter module's `__getattr__`."""

    def refuse(name: str) -> NoReturn:
        raise AttributeError(not_offered(f"{peer}.{name}"))

    return refuse
