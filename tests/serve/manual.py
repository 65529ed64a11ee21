"""The manual's pages, and the commands and programs on them."""

import re
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
DOCS = ROOT / "docs"
PAGES = (ROOT / "README.md", *sorted(DOCS.glob("*.md")))
_BLOCK = re.compile(r"^(?: *<!-- ([^\n]*) -->\n)? *```(python|bash)\n(.*?)^ *```", re.MULTILINE | re.DOTALL)


class Example(NamedTuple):
    comment: str  # on the line before it: `tested`, `run by FILE` or `needs SOMETHING`
    language: str
    code: str


def examples(page):
    return [Example(*match) for match in _BLOCK.findall(page.read_text())]
