"""Give a folder's images their sets of classes, for a multi-label or a one-logit model."""

import logging
import operator
import re
from collections.abc import Callable
from pathlib import Path

from vitforge.data.classes import Classes
from vitforge.data.folders import ImageFile, find_images
from vitforge.data.image_names import as_typed
from vitforge.data.label_rows import Row, list_items
from vitforge.data.label_table import ImageTable
from vitforge.data.label_values import LabelReader
from vitforge.data.labels import LabelFile, folder_of, open_label_file, warn_of_unlabelled
from vitforge.errors import InputError
from vitforge.options import LabelOptions

log = logging.getLogger(__name__)

LabelSet = frozenset[int]

# Spreadsheets write 1 as 1.0, 1,0 or 1E+00, and NumPy as 1. or 1.000e+00.
_FLAG = re.compile(r"(?P<yes>true|yes|1([.,]0*)?(e\+?0+)?)|false|no|0([.,]0*)?(e\+?0+)?", re.I)
_LIST_HEADINGS = ("labels", "tags", "classes")
# Tried in turn on text that is not one class's name, since a name may hold any of them.
_SEPARATORS = (r"[;|]", r",", r"\s+")


def images_with_label_sets(
    root: Path, classes: Classes, label_file: Path | None, options: LabelOptions
) -> list[ImageFile]:
    paths, is_binary = find_images(root), len(classes.names) == 1
    if file := open_label_file(label_file, root, paths, options):
        sets = _one_class(file, classes) if is_binary else _many_classes(file, classes, options)
    elif is_binary:
        sets = _from_two_folders(paths, folder_of(root), classes)
    elif options != LabelOptions():
        raise InputError("A folder cannot give an image several labels. Give a file with --labels.")
    else:
        sets = {}
    warn_of_unlabelled(len(sets), len(paths), root)
    return [ImageFile(path, target=sets.get(path)) for path in paths]


def _many_classes(file: LabelFile, classes: Classes, options: LabelOptions) -> dict[Path, LabelSet]:
    table, count = file.table, len(classes.names)
    with file.at():
        flags = None if options.label_column is not None else table.class_columns(classes)
        columns = flags or _list_columns(table, classes)

    def items(row: Row) -> list[str]:
        if flags:
            table.require_headed(row)
            return [row.cell(column) for column in flags]
        return [item for column in columns for item in _split(row.cell(column), classes)]

    lists = file.each_row(items)
    if not any(lists):
        with file.at():
            raise InputError("no row has a label. List each image's classes after its name.")
    are_flags = all(len(each) == count and all(map(_is_flag, each)) for each in lists)
    if flags or (are_flags and not options.label_values):
        return file.by_image(lambda row: frozenset(n for n, x in enumerate(items(row)) if _flag(x)))
    reader = LabelReader((item for each in lists for item in each), classes, options.label_values)

    def indices(row: Row) -> LabelSet:
        found = items(row)
        if len(set(found)) < len(found) and all(map(_is_flag, found)):
            raise InputError(
                f"it has {len(found)} flags, but every row needs a 0 or a 1 for each of the "
                f"model's {count} classes. Mend the rows that differ, or list class names."
            )
        return frozenset(map(reader.index, found))

    return file.by_image(indices, merge=operator.or_)


def _list_columns(table: ImageTable, classes: Classes) -> list[int]:
    """The columns whose cells together list a row's classes, or give its flags in order."""
    named = [c for c in table.others if table.heading(c).casefold() in _LIST_HEADINGS]
    chosen = table.label_column if len(named) != 1 or table.label_column is not None else named[0]
    headed = [column for column in table.others if table.heading(column)]
    if chosen is None and len(headed) <= 1:
        return table.others
    if chosen is not None:
        # An unquoted list spills over into cells that have no heading.
        spills = headed and chosen == headed[-1]
        return [c for c in table.others if c >= chosen] if spills else [chosen]
    if classes.are_numbered and len(table.others) == len(classes.names):
        log.warning("The model has no class names: taking the label columns to be in its order.")
        return table.others
    found = {classes.find(table.heading(column)) for column in headed}
    missing = next((name for n, name in enumerate(classes.names) if n not in found), None)
    why = f"no column is headed {missing!r}" if missing else "two columns name one class"
    raise InputError(
        f"{why}. Head a column of 0 and 1 with each class's name, or list each image's classes "
        "in one column and choose it with --label-column."
    )


def _split(text: str, classes: Classes, separators: tuple[str, ...] = _SEPARATORS) -> list[str]:
    if (items := list_items(text)) is not None and classes.find(text) is None:
        return items
    if not text or not separators or classes.find(text) is not None:
        return [text] if text else []
    parts = (part.strip() for part in re.split(separators[0], text))
    return [item for part in parts for item in _split(part, classes, separators[1:])]


def _one_class(file: LabelFile, classes: Classes) -> dict[Path, LabelSet]:
    table = file.table
    with file.at():
        columns = table.others if classes.are_numbered else table.class_columns(classes)
        columns = (columns or table.others) if table.label_column is None else [table.label_column]
        if len(columns) != 1:
            raise InputError(
                "one column must say 0 or 1 for each image. Head it `label`, or choose it with "
                "--label-column."
            )

    def text(row: Row) -> str:
        table.require_headed(row)
        items = list_items(cell := row.cell(columns[0]))
        return cell if items is None else " ".join(items)

    is_yes = _yes_or_no(set(file.each_row(text)), classes) or _flag
    return file.by_image(lambda row: frozenset([0] if is_yes(text(row)) else []))


def _from_two_folders(paths: list[Path], root: Path, classes: Classes) -> dict[Path, LabelSet]:
    places = {path: path.relative_to(root).parts for path in paths}
    folders = {path: as_typed(parts[0]) for path, parts in places.items() if len(parts) > 1}
    names = sorted(set(folders.values()))
    if (is_yes := _yes_or_no(set(names), classes)) is None:
        if len(names) != 2:
            return {}
        log.warning("Taking the folder %r to be the positive class, as it sorts last.", names[1])
        is_yes = names[1].__eq__
    return {path: frozenset([0] if is_yes(folder) else []) for path, folder in folders.items()}


def _yes_or_no(texts: set[str], classes: Classes) -> Callable[[str], bool] | None:
    """How to read `texts` if they are flags, or the one class's name and a word for its absence."""
    if all(map(_is_flag, texts)):
        return _flag
    named = {text for text in texts if classes.find(text) is not None}
    if named and not classes.are_numbered and len(texts - named) <= 1:
        return named.__contains__
    return None


def _is_flag(text: str) -> bool:
    return _FLAG.fullmatch(text) is not None


def _flag(text: str) -> bool:
    if not (match := _FLAG.fullmatch(text)):
        raise InputError(f"{text!r} is neither 0 nor 1. Write one of those, or remove the line.")
    return match["yes"] is not None
