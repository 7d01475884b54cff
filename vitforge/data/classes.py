"""A model's class names, and the ways that users refer to them."""

import re
import unicodedata
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from vitforge.data.class_files import read_class_names
from vitforge.errors import InputError

_SYNSET = re.compile(r"(n\d{8})(?:[\s_,;:-]+(.*))?")


@dataclass(frozen=True)
class Classes:
    """In output order. A name may list synonyms after commas; `synsets` are WordNet ids."""

    names: tuple[str, ...]
    synsets: tuple[str, ...] = ()

    @classmethod
    def numbered(cls, count: int) -> "Classes":
        return cls(tuple(map(str, range(count))))

    @property
    def are_numbered(self) -> bool:
        return self == Classes.numbered(len(self.names))

    def find(self, text: str) -> int | None:
        """The class that a name, synonym or synset id means, whatever its case and spacing."""
        synset = _SYNSET.fullmatch(text.strip())
        key = _normalised(synset[1] if synset and self.synsets else text)
        matches = next((table[key] for table in self._tables if key in table), [])
        exact = [index for index in matches if self.names[index] == text]
        if len(matches) > 1 and len(exact) != 1:
            raise InputError(
                f"{text!r} fits more than one class: "
                + " and ".join(f"{index} ({self.names[index]})" for index in matches)
                + ". Give its index in a label file, or its synset id."
            )
        return next(iter(exact or matches), None)

    @cached_property
    def _tables(self) -> list[dict[str, list[int]]]:
        """Lookup tables in order of priority: synset ids, first names, whole names, synonyms."""
        tables: list[dict[str, list[int]]] = [defaultdict(list) for _ in range(4)]
        for index, name in enumerate(self.names):
            synonyms = name.split(",")
            spellings = (self.synsets[index : index + 1], synonyms[:1], [name], synonyms[1:])
            for table, texts in zip(tables, spellings, strict=True):
                for key in set(map(_normalised, texts)) - {""}:
                    table[key].append(index)
        return tables


def read_classes(path: Path, count: int) -> Classes:
    """The `count` classes that a file lists, each optionally led by its synset id."""
    names = read_class_names(path, count)
    synsets = [match for name in names if (match := _SYNSET.fullmatch(name))]
    if len(synsets) < count:
        return Classes(tuple(names))
    return Classes(tuple(m[2] or m[1] for m in synsets), tuple(m[1] for m in synsets))


def _normalised(text: str) -> str:
    return " ".join(unicodedata.normalize("NFC", text).casefold().replace("_", " ").split())
