"""Turn labels into class indices, where a number may be an index or a class's name."""

import re
from collections.abc import Iterable

from vitforge.data.classes import Classes
from vitforge.errors import InputError
from vitforge.options import LabelValues

# Spreadsheets write 2 as 2.0 or 2,0, and NumPy as 2.0e+00. "2,000" may be two thousand.
_NUMBER = re.compile(r"\+?\d{1,15}(?!,000$)(?:[.,]\d+)?(?:[eE]\+0?\d)?")


class LabelReader:
    """Reads any of `labels`, which are all the labels of one image set."""

    def __init__(self, labels: Iterable[str], classes: Classes, values: LabelValues | None) -> None:
        self._classes, self._values = classes, values
        self._named_by_number: dict[int | None, list[int]] = {}
        for index, name in enumerate(classes.names):
            self._named_by_number.setdefault(_number(name), []).append(index)
        self._named_by_number.pop(None, None)
        distinct = set(labels)
        if (
            values is None
            and all(_number(text) in self._named_by_number for text in distinct)
            and any(self._as_index(text) is None for text in distinct)
        ):
            self._values = "names"  # all are names, and they cannot all be indices

    def index(self, text: str) -> int:
        named = None if self._values == "indices" else self._as_name(text)
        index = None if self._values == "names" else self._as_index(text)
        names = self._classes.names
        if named is not None and index is not None and named != index:
            raise InputError(
                f"{text!r} could be the class named {names[named]!r} (index {named}), or index "
                f"{index} (named {names[index]!r}). Choose with --label-values names or "
                "--label-values indices."
            )
        if (found := index if named is None else named) is not None:
            return found
        if self._values != "names" and _number(text) is not None:
            raise InputError(
                f"class {_number(text)} does not exist: the model's run from 0 to "
                f"{len(names) - 1}. If the labels count from 1, subtract 1 from each."
            )
        if self._values:
            raise InputError(
                f"{text!r} is not one of the model's class {self._values}. "
                "Mend it, or change --label-values."
            )
        raise InputError(
            f"{text!r} is not a class index, or a name or synset id of the model. "
            "Mend it, or export the bundle with your names in --classes."
        )

    def _as_name(self, text: str) -> int | None:
        if (named := self._classes.find(text)) is not None:
            return named
        same_number = self._named_by_number.get(_number(text), [])
        return same_number[0] if len(same_number) == 1 else None

    def _as_index(self, text: str) -> int | None:
        number = _number(text)
        return number if number is not None and number < len(self._classes.names) else None


def _number(text: str) -> int | None:
    if _NUMBER.fullmatch(text) and (value := float(text.replace(",", "."))).is_integer():
        return int(value)
    return None
