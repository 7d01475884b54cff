"""Give a folder's images their classes, from a label file or from the folders they are in."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

from vitforge.data.class_folders import labels_from_folders
from vitforge.data.classes import Classes
from vitforge.data.folders import ImageFile, find_images
from vitforge.data.image_names import ImageNames
from vitforge.data.label_rows import Row, read_rows
from vitforge.data.label_table import ImageTable, LabelTable
from vitforge.data.label_values import LabelReader
from vitforge.data.text_files import read_text
from vitforge.errors import InputError
from vitforge.options import LabelOptions

log = logging.getLogger(__name__)


T = TypeVar("T")


def labelled_images(
    root: Path, classes: Classes, label_file: Path | None, options: LabelOptions | None = None
) -> list[ImageFile]:
    """Every image under `root`. Those that nothing labels still count towards agreement."""
    options, paths = options or LabelOptions(), find_images(root)
    if file := open_label_file(label_file, root, paths, options):
        with file.at():
            table = LabelTable(file.table, classes)
        reader = LabelReader(file.each_row(table.label), classes, options.label_values)
        labels = file.by_image(lambda row: reader.index(table.label(row)))
    else:
        labels = labels_from_folders(paths, folder_of(root), classes, options)
    warn_of_unlabelled(len(labels), len(paths), root)
    return [ImageFile(path, labels.get(path)) for path in paths]


class LabelFile:
    """A label table of any task, and the image that each of its rows is about."""

    def __init__(self, file: Path, names: ImageNames, options: LabelOptions) -> None:
        self._file, text = file, read_text(file)
        with self.at():
            self.table = ImageTable(read_rows(text, names), names, options)
        self._entries: list[tuple[Row, Path]] = []
        absent = []
        for row in self.table.rows:
            with self.at(row.place):
                match names.find(name := row.cell(self.table.image_column)):
                    case []:
                        absent.append(row.place)
                    case [path]:
                        self._entries.append((row, path))
                    case [one, other, *_]:
                        raise InputError(f"{name!r} fits {one} and {other}. Give its whole path.")
        if not self._entries:
            raise InputError(f"{file}: that column names no image in {names.root}. Choose another.")
        if absent:
            log.warning(
                "%d lines of %s name no image in %s (first: %s).",
                *(len(absent), file, names.root, absent[0]),
            )

    def each_row(self, read: Callable[[Row], T]) -> list[T]:
        """What `read` makes of each row that names an image."""
        values = []
        for row, _ in self._entries:
            with self.at(row.place):
                values.append(read(row))
        return values

    def by_image(
        self, read: Callable[[Row], T], merge: Callable[[T, T], T] | None = None
    ) -> dict[Path, T]:
        """An image's rows must agree, unless `merge` is given to join them."""
        labels: dict[Path, T] = {}
        for (row, path), label in zip(self._entries, self.each_row(read), strict=True):
            if labels.setdefault(path, label) == label:
                continue
            if merge is None:
                with self.at(row.place):
                    raise InputError(f"{path.name} already has another label. Keep one of the two.")
            labels[path] = merge(labels[path], label)
        return labels

    @contextmanager
    def at(self, place: str = "") -> Iterator[None]:
        """Say where in the file an error is."""
        try:
            yield
        except InputError as error:
            raise InputError(f"{self._file}{place and ', '}{place}: {error}") from error


def open_label_file(
    file: Path | None, root: Path, images: list[Path], options: LabelOptions
) -> LabelFile | None:
    """None if there is no file. Options that do not go with that, or with a file, are refused."""
    if file is None:
        if (options.image_column, options.label_column) != (None, None):
            raise InputError("A column was chosen, but no label file. Name one with --labels.")
        return None
    if options.folder_order:
        raise InputError("--folder-order and --labels are two sources of labels. Give one of them.")
    return LabelFile(file, ImageNames(images, folder_of(root)), options)


def folder_of(root: Path) -> Path:
    """The folder that images are named from, where `root` is a folder or one image."""
    return root if root.is_dir() else root.parent


def warn_of_unlabelled(labelled: int, images: int, root: Path) -> None:
    if 0 < labelled < images:
        log.warning("Only %d of the %d images in %s have a label.", labelled, images, root)
