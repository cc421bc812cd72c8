"""The code blocks of the manual."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]


def blocks(language, page="docs/own-layers.md"):
    text = (ROOT / page).read_text()
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.MULTILINE | re.DOTALL)
