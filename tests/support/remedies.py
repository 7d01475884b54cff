"""Do what an error message says to do."""

import re
import shlex

from vitforge.cli import main


def follow(error, **placeholders):
    """Run the last command that `error` gives, and return its exit status."""
    words = shlex.split(re.findall(r"`vitforge ([^`]+)`", str(error))[-1])
    return main([str(placeholders.get(word, word)) for word in words])
