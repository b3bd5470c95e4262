"""The manual's pages."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = {page.name: page.read_text() for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}


def examples(page, language):
    return re.findall(rf"```{language}\n(.*?)```", PAGES[page], re.S)
