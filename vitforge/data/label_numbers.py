"""Give a folder's images their true values, for a regression model."""

import math
import re
from collections.abc import Iterable
from pathlib import Path

from vitforge.data.classes import Classes
from vitforge.data.folders import ImageFile, find_images
from vitforge.data.label_rows import Row, list_items
from vitforge.data.label_table import ImageTable
from vitforge.data.labels import open_label_file, warn_of_unlabelled
from vitforge.errors import InputError
from vitforge.options import LabelOptions

# For each decimal mark, a number written with it. The other mark may part its thousands.
_NUMBERS = {
    mark: re.compile(
        rf"[+-]?(?:(?:[1-9]\d{{0,2}}(?:[{other}' ]\d{{3}})+|\d+)(?:[{mark}]\d*)?|[{mark}]\d+)"
        r"(?:[eE][+-]?\d+)?"
    )
    for mark, other in (".,", ",.")
}
_PLAIN = str.maketrans("\u2212\u00a0\u202f\u2019", "-  '")


def images_with_numbers(
    root: Path, names: Classes, label_file: Path | None, options: LabelOptions
) -> list[ImageFile]:
    """`names` has one name for each of the model's values."""
    if options.label_values or options.folder_order:
        raise InputError(
            "A regression's labels are numbers. Drop --label-values and --folder-order."
        )
    paths, count = find_images(root), len(names.names)
    if not (file := open_label_file(label_file, root, paths, options)):
        return [ImageFile(path) for path in paths]
    with file.at():
        columns = _value_columns(file.table, names)
        # In a file parted by spaces, the headings of all the values arrive as one.
        order = [names.find(word) for word in file.table.heading(columns[0]).split()]

    def texts(row: Row) -> list[str]:
        file.table.require_headed(row)
        cells = [row.cell(column).translate(_PLAIN) for column in columns]
        if len(cells) == 1:
            cells = list_items(cells[0]) or (_split(cells[0]) if count > 1 else cells)
        if len(cells) != count:
            raise InputError(f"it has {len(cells)} values, and the model gives {count}. Mend it.")
        if len(order) == count and set(order) == set(range(count)):
            return [cells[order.index(index)] for index in range(count)]
        return cells

    mark = _decimal_mark(text for each in file.each_row(texts) for text in each)
    values = file.by_image(lambda row: tuple(_number(text, mark) for text in texts(row)))
    warn_of_unlabelled(len(values), len(paths), root)
    return [ImageFile(path, target=values.get(path)) for path in paths]


def _value_columns(table: ImageTable, names: Classes) -> list[int]:
    """A column for each value, in the model's order, or one column that lists them all."""
    if table.label_column is not None:
        return [table.label_column]
    if columns := table.class_columns(names):
        return columns
    has_order = names.are_numbered or not any(map(table.heading, table.others))
    if len(table.others) == 1 or (has_order and len(table.others) == len(names.names)):
        return table.others
    wanted = f"one column for each of its {len(names.names)} values, and no others"
    if len(names.names) == 1:
        wanted = "one column: head it `label`, or choose it with --label-column"
    elif not names.are_numbered:
        wanted = f"a column headed by each value's name, such as {names.names[0]!r}"
    raise InputError(
        f"it has {table.listed(table.others) or 'no values'}. The model needs {wanted}."
    )


def _split(cell: str) -> list[str]:
    parts = re.split(r"\s*[;|]\s*|,?\s+", cell)
    return parts if len(parts) > 1 else cell.split(",")


def _decimal_mark(texts: Iterable[str]) -> str | None:
    """The mark that the file's numbers show it to use. None if 1,234 could be read either way."""
    has_commas = False
    for text in texts:
        fitting = [mark for mark, number in _NUMBERS.items() if number.fullmatch(text)]
        if len(fitting) == 1:
            return fitting[0]
        has_commas |= "," in text
    return None if has_commas else "."


def _number(text: str, mark: str | None) -> float:
    if mark is None and "," in text:
        raise InputError(
            f"the comma in {text!r} could mark decimals or thousands. Write decimals with a point, "
            "and no mark for thousands."
        )
    mark = mark or "."
    if _NUMBERS[mark].fullmatch(text):
        value = float(re.sub(rf"[^\deE+\-{mark}]", "", text).replace(mark, "."))
        if math.isfinite(value):
            return value
    raise InputError(
        f"{text!r} is not a number written like {f'12{mark}5'!r}. Mend it, or remove the line."
    )
