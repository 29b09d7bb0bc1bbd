"""The Python examples in docs/, for tests and for configs to name."""

import re
from pathlib import Path

DOCS = Path(__file__).resolve().parents[1] / "docs"


def run_example(page, containing):
    """The names that are defined by the page's one Python block with this text in it."""
    blocks = re.findall(r"```python\n(.*?)```", (DOCS / page).read_text(encoding="utf-8"), re.S)
    (block,) = (block for block in blocks if containing in block)
    names = {"__name__": __name__}
    exec(block, names)
    return names
