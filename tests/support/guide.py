"""The code blocks of the guide to writing a layer."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]


def blocks(language):
    text = (ROOT / "docs" / "own-layers.md").read_text()
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.MULTILINE | re.DOTALL)
