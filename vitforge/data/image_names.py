"""Find the images that a label file names."""

import os
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path


def as_typed(name: str) -> str:
    """A file's name as a label file spells it, in any locale, and with macOS's accents joined."""
    return unicodedata.normalize("NFC", os.fsencode(name).decode(errors="surrogateescape"))


class ImageNames:
    """Finds an image by its path under the root, or by its bare name, with or without a suffix."""

    def __init__(self, paths: Sequence[Path], root: Path) -> None:
        self.root = root
        self._relative: dict[str, Path] = {}
        self._short: dict[str, list[Path]] = defaultdict(list)
        for path in paths:
            relative = as_typed("/".join(path.parts[len(root.parts) :]))
            self._relative[relative] = path
            spellings = {relative, relative.rpartition("/")[2]}
            spellings |= {each.rpartition(".")[0] for each in spellings}
            for key in set(map(_plainly_spaced, spellings)) - {""}:
                self._short[key].append(path)

    def find(self, text: str) -> list[Path]:
        """Every image that `text` could mean."""
        parts = text.replace("\\", "/").split("/")
        # Label files are often written from a folder further up, so leading parts may go.
        for start in range(len(parts)):
            if path := self._relative.get("/".join(parts[start:])):
                return [path]
        return self._short.get(_plainly_spaced("/".join(parts)), [])


def _plainly_spaced(name: str) -> str:
    """Editors swap plain spaces and no-break ones, which look the same."""
    return " ".join(name.split())
