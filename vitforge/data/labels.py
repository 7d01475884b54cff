"""Give a folder's images their classes, from a label file or from the folders they are in."""

import csv
import logging
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from vitforge.data.classes import Classes, read_text
from vitforge.data.decoding import SUFFIXES
from vitforge.data.folders import ImageFile, find_images, has_image_suffix
from vitforge.errors import InputError

log = logging.getLogger(__name__)

_SUFFIX = "|".join(re.escape(suffix) for suffix in sorted(SUFFIXES))
_NAME_THEN_LABEL = re.compile(rf"\"?(.+?(?:{_SUFFIX})|\S+?)\"?\s+\"?(.+?)\"?", re.IGNORECASE)
_LABEL_HEADINGS = ("label", "class", "target", "category", "synset")


def labelled_images(root: Path, classes: Classes, label_file: Path | None) -> list[ImageFile]:
    """Every image under `root`. Those that nothing labels still count towards agreement."""
    paths = find_images(root)
    base = root if root.is_dir() else root.parent
    if label_file is None:
        labels = _from_folders(paths, base, classes)
    else:
        labels = _from_file(label_file, _Names(paths, base), classes)
    if 0 < len(labels) < len(paths):
        log.warning("Only %d of the %d images in %s have a label.", len(labels), len(paths), root)
    return [ImageFile(path, labels.get(path)) for path in paths]


def _from_folders(paths: Sequence[Path], root: Path, classes: Classes) -> dict[Path, int]:
    depth = len(root.parts)
    folder_of = {path: path.parts[depth] for path in paths if len(path.parts) > depth + 1}
    folders = sorted(set(folder_of.values()))
    found = {folder: classes.find(_as_typed(folder)) for folder in folders}
    known = {folder: index for folder, index in found.items() if index is not None}
    if known and len(known) < len(folders):
        unknown = next(folder for folder in folders if folder not in known)
        raise InputError(
            f"The folder {root / unknown} names none of the model's classes, though others beside "
            "it do. Rename it to a class name or synset id, or give a label file with --labels."
        )
    if not known and classes.are_numbered and len(folders) == len(classes.names):
        log.warning("The model has no class names: taking its classes to be the sorted folders.")
        known = {folder: index for index, folder in enumerate(folders)}
    if folders and not known:
        log.warning("The folders in %s name no class of the model: images are unlabelled.", root)
    return {path: known[folder] for path, folder in folder_of.items() if known}


def _as_typed(name: str) -> str:
    """A file's name as a label file spells it, in any locale, and with macOS's accents joined."""
    return unicodedata.normalize("NFC", os.fsencode(name).decode(errors="surrogateescape"))


class _Names:
    """Finds an image by its path under the root, or by its bare name, with or without a suffix."""

    def __init__(self, paths: Sequence[Path], root: Path) -> None:
        self.root = root
        self._relative: dict[str, Path] = {}
        self._short: dict[str, list[Path]] = defaultdict(list)
        for path in paths:
            relative = _as_typed("/".join(path.parts[len(root.parts) :]))
            self._relative[relative] = path
            name = relative.rpartition("/")[2]
            for key in {name, name.rpartition(".")[0], relative.rpartition(".")[0]}:
                self._short[key].append(path)

    def find(self, text: str) -> Path | None:
        parts = text.replace("\\", "/").split("/")
        # Label files are often written from a folder further up, so leading parts may go.
        for start in range(len(parts)):
            if path := self._relative.get("/".join(parts[start:])):
                return path
        matches = self._short.get("/".join(parts), [])
        if len(matches) > 1:
            raise InputError(f"{text!r} fits {matches[0]} and {matches[1]}. Give its whole path.")
        return next(iter(matches), None)


def _from_file(label_file: Path, names: _Names, classes: Classes) -> dict[Path, int]:
    labels: dict[Path, int] = {}
    absent: list[str] = []
    heading: list[str] = []
    for number, cells in _rows(read_text(label_file).splitlines(), names):
        try:
            images = {column: path for column, x in enumerate(cells) if (path := names.find(x))}
            if images:
                column, path = next(iter(images.items()))
                label = _class_index(_label_cell(cells, column, heading), classes)
                if labels.setdefault(path, label) != label:
                    raise InputError(f"{path.name} already has another label. Keep one of the two.")
            elif labels or any(map(has_image_suffix, cells)):
                absent.append(f"line {number}")
            else:
                heading = cells
        except InputError as error:
            raise InputError(f"{label_file}, line {number}: {error}") from error
    if not labels:
        raise InputError(
            f"No line of {label_file} names an image in {names.root}. "
            "Write one `file name, label` a line, with names relative to that folder."
        )
    if absent:
        log.warning(
            "%d lines of %s name no image in %s (first: %s).",
            *(len(absent), label_file, names.root, absent[0]),
        )
    return labels


def _rows(lines: list[str], names: _Names) -> Iterator[tuple[int, list[str]]]:
    """Numbered, non-empty rows, split in the way that finds the most images beside a label."""

    def delimited(delimiter: str) -> Callable[[str], list[str]]:
        def split(line: str) -> list[str]:
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            return [cell.strip() for cell in cells]

        return split

    def spaced(line: str) -> list[str]:
        match = _NAME_THEN_LABEL.fullmatch(line.strip())
        return list(match.groups()) if match else [line.strip()]

    def score(split: Callable[[str], list[str]]) -> int:
        return sum(len(row) > 1 and any(map(names.find, row)) for row in map(split, sampled))

    sampled = lines[:: len(lines) // 1000 + 1]
    split = max([*map(delimited, "\t;,"), spaced], key=score)
    return ((n, cells) for n, line in enumerate(lines, 1) if any(cells := split(line)))


def _label_cell(cells: list[str], image_column: int, heading: list[str]) -> str:
    others = [column for column, cell in enumerate(cells) if cell and column != image_column]
    headed = [
        column
        for column, title in enumerate(heading)
        if column != image_column and title.casefold().startswith(_LABEL_HEADINGS)
    ]
    if headed:
        others = [column for column in others if column == headed[0]]
    if not others:
        raise InputError("the image has no label. Give it one, or remove the line.")
    if len(others) > 1:
        raise InputError("more than one column could be the label. Head the right one `label`.")
    return cells[others[0]]


def _class_index(text: str, classes: Classes) -> int:
    if (named := classes.find(text)) is not None:
        return named
    if not (number := re.fullmatch(r"(\d+)(?:[.,]0+)?", text)):
        raise InputError(f"{text!r} is not a class index, or a name or synset id of the model.")
    if int(number[1]) >= len(classes.names):
        raise InputError(
            f"class {number[1]} does not exist: the model's run from 0 to "
            f"{len(classes.names) - 1}. If the labels count from 1, subtract 1 from each."
        )
    return int(number[1])
