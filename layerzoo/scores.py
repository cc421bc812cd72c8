"""Whether a score should rise or fall, by its name."""

import re

from layerzoo.errors import UserError

_MODES = {
    "min": re.compile(r"loss|error|distance|chamfer|mae|mse|emd"),
    "max": re.compile(r"acc|iou|f_score|f1|precision|recall"),
}


def mode_of(name: str, fix: str = "monitor_mode=max or min") -> str:
    modes = [mode for mode, words in _MODES.items() if words.search(name.lower())]
    if len(modes) != 1:
        raise UserError(f"Say whether {name} should rise or fall: {fix}.")
    return modes[0]
