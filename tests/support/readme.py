"""The README's examples, for tests to run."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]


def readme_steps():
    """In order: ("sh", a line) and ("python", a block)."""
    for language, block in re.findall(
        r"```(\w*)\n(.*?)```", (ROOT / "README.md").read_text(), re.S
    ):
        assert language in ("sh", "python"), "every block of the README must be one that is run"
        yield from ((language, x) for x in (block.splitlines() if language == "sh" else [block]))
