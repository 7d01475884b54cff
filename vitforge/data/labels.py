"""Give a folder's images their classes, from a label file or from the folders they are in."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from vitforge.data.class_folders import labels_from_folders
from vitforge.data.classes import Classes
from vitforge.data.folders import ImageFile, find_images
from vitforge.data.image_names import ImageNames
from vitforge.data.label_rows import read_rows
from vitforge.data.label_table import LabelTable
from vitforge.data.label_values import LabelReader
from vitforge.data.text_files import read_text
from vitforge.errors import InputError
from vitforge.options import LabelOptions

log = logging.getLogger(__name__)


def labelled_images(
    root: Path, classes: Classes, label_file: Path | None, options: LabelOptions | None = None
) -> list[ImageFile]:
    """Every image under `root`. Those that nothing labels still count towards agreement."""
    options, paths = options or LabelOptions(), find_images(root)
    base = root if root.is_dir() else root.parent
    if label_file is None:
        if (options.image_column, options.label_column) != (None, None):
            raise InputError("A column was chosen, but no label file. Name one with --labels.")
        labels = labels_from_folders(paths, base, classes, options)
    elif options.folder_order:
        raise InputError("--folder-order and --labels are two sources of labels. Give one of them.")
    else:
        labels = _from_file(label_file, ImageNames(paths, base), classes, options)
    if 0 < len(labels) < len(paths):
        log.warning("Only %d of the %d images in %s have a label.", len(labels), len(paths), root)
    return [ImageFile(path, labels.get(path)) for path in paths]


def _from_file(
    file: Path, names: ImageNames, classes: Classes, options: LabelOptions
) -> dict[Path, int]:
    text = read_text(file)
    with _at(file):
        table = LabelTable(read_rows(text, names), names, classes, options)
    entries, absent = [], []
    for row in table.rows:
        with _at(file, row.place):
            match names.find(name := row.cell(table.image_column)):
                case []:
                    absent.append(row.place)
                case [path]:
                    entries.append((row.place, path, table.label(row)))
                case [one, other, *_]:
                    raise InputError(f"{name!r} fits {one} and {other}. Give its whole path.")
    if not entries:
        raise InputError(f"{file}: that column names no image in {names.root}. Choose another.")

    reader = LabelReader((label for *_, label in entries), classes, options.label_values)
    labels: dict[Path, int] = {}
    for place, path, label in entries:
        with _at(file, place):
            if labels.setdefault(path, index := reader.index(label)) != index:
                raise InputError(f"{path.name} already has another label. Keep one of the two.")
    if absent:
        log.warning(
            "%d lines of %s name no image in %s (first: %s).",
            *(len(absent), file, names.root, absent[0]),
        )
    return labels


@contextmanager
def _at(file: Path, place: str = "") -> Iterator[None]:
    """Say where in the file an error is."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{file}{place and ', '}{place}: {error}") from error
