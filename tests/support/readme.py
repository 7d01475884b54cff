"""The examples in the README and the docs, for tests to run."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
CODE_BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.S | re.M)


def steps_in(markdown):
    """In order: ("sh", a line), and (its language, a whole block) for any other."""
    for language, block in CODE_BLOCK.findall(markdown):
        yield from ((language, x) for x in (block.splitlines() if language == "sh" else [block]))


def readme_steps():
    for language, text in steps_in((ROOT / "README.md").read_text()):
        assert language in ("sh", "python"), "every block of the README must be one that is run"
        yield language, text
