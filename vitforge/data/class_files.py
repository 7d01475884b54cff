"""Read a file of class names: one a line, or a JSON or Python list or dict."""

import ast
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from vitforge.data.text_files import read_text
from vitforge.errors import InputError

# The start of a list or dict, perhaps assigned to a variable. A name such as "[other]" is not one.
_LITERAL = re.compile(r"""^\s*(?:\w+\s*=\s*)?(?=\{|[\[(]\s*(?:["'\[{(]|\d+\s*,))""", re.MULTILINE)
_INDEX = r'"?(?P<index>\d+)(?:\.0+)?"?'
_SEPARATOR = r" *(?:[,;|\t]|:(?!\d))\s*"
_INDEX_FIRST = re.compile(rf"{_INDEX}{_SEPARATOR}(?P<name>.+)")
_INDEX_LAST = re.compile(rf"(?P<name>.+?) *(?:[,;|\t]|: )\s*{_INDEX}")
_FORMS = "Give a list of names, or a dict from index to name or from name to index."


def read_class_names(path: Path, count: int) -> list[str]:
    """The `count` names, in output order."""
    text = read_text(path)
    try:
        start = _LITERAL.search(text)
        names = _from_literal(text[start.end() :]) if start else _from_lines(text, count)
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
    if len(names) != count:
        raise InputError(
            f"{path} lists {len(names):,} names, but the model has {count:,} outputs. "
            "Give one name a line, in output order, with no header or title."
        )
    return [" ".join(name.split()) for name in names]


def _from_lines(text: str, count: int) -> list[str]:
    lines = [line for raw in text.split("\n") if (line := raw.strip().strip(",;\t ").strip())]
    for pattern in (_INDEX_FIRST, _INDEX_LAST):
        # Indices show where the classes start, so a header may come before them.
        rows = [row for line in lines[-count:] if (row := pattern.fullmatch(line))]
        if len(rows) == count == sum(bool(pattern.fullmatch(line)) for line in lines):
            if any(len(re.split(_SEPARATOR, header)) > 2 for header in lines[:-count][-1:]):
                raise InputError("it has more columns than an index and a name. Remove the others.")
            return _in_index_order([(row["index"], _unquoted(row["name"])) for row in rows])
    names = [" ".join(_unquoted(line).split()) for line in lines]
    # Before a mere space, a number may belong to the name, as in "2 people". It is dropped only if
    # it says nothing: it repeats the line's position, and the names differ without it.
    bare = [_unquoted(name.removeprefix(f"{index} ")) for index, name in enumerate(names)]
    is_counted = all(name.startswith(f"{index} ") for index, name in enumerate(names))
    return bare if is_counted and len(set(bare)) == len(bare) else names


def _from_literal(text: str) -> list[str]:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        try:
            value = ast.literal_eval(text)
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError) as error:
            raise InputError(f"it starts a list or dict that cannot be parsed. {_FORMS}") from error
    if isinstance(value, list | tuple):
        return [_name(each) for each in value]
    if not isinstance(value, dict):
        raise InputError(f"a {type(value).__name__} does not give classes an order. {_FORMS}")
    pairs = list(value.items())
    readings = {
        tuple(_in_index_order(reading))
        for reading in (pairs, [(index, name) for name, index in pairs])
        if _are_indices([index for index, _ in reading])
    }
    if len(readings) != 1:
        which = "both its keys and its values" if readings else "neither its keys nor its values"
        raise InputError(f"{which} count the classes from 0. Give the names as a list, in order.")
    return list(readings.pop())


def _in_index_order(pairs: Sequence[tuple[Any, Any]]) -> list[str]:
    if not _are_indices([index for index, _ in pairs]):
        raise InputError(
            f"its indices are not 0 to {len(pairs) - 1}, once each. Number the classes from 0, "
            "or give a JSON list if the numbers are part of the names."
        )
    return [_name(name) for _, name in sorted(pairs, key=lambda pair: int(pair[0]))]


def _are_indices(values: Sequence[Any]) -> bool:
    numbers = {int(text) for text in map(str, values) if text.isdecimal()}
    return numbers == set(range(len(values)))


def _name(value: Any) -> str:
    """A name, or ImageNet's pair of a synset id and a name."""
    match value:
        case str() | int():
            return str(value)
        case [str(synset), str(name)] if re.fullmatch(r"n\d{8}", synset):
            return f"{synset} {name}"
    raise InputError(f"{value!r:.60} is not a class name. {_FORMS}")


def _unquoted(text: str) -> str:
    is_quoted = len(text) > 1 and text[0] == text[-1] and text[0] in "\"'"
    return text[1:-1].replace('""', '"').strip() if is_quoted else text
