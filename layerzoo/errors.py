"""Failures that the command line reports in one message, without a traceback."""

import difflib
from collections.abc import Iterable


class UserError(ValueError):
    """Something the user can put right. The message names the cause and the fix."""


def suggest(word: str, options: Iterable[str]) -> str:
    """A sentence that follows the report of an unknown name."""
    known = sorted(set(options))
    close = difflib.get_close_matches(word, known, n=1)
    if close:
        return f"Did you mean {close[0]}?"
    return f"Choose from: {', '.join(known)}." if known else "There is nothing to choose here."
