"""Label images by the folders that they are in."""

import logging
import re
from collections.abc import Sequence
from pathlib import Path

from vitforge.data.classes import Classes
from vitforge.data.image_names import as_typed
from vitforge.data.label_values import LabelReader
from vitforge.errors import InputError
from vitforge.options import FolderOrder, LabelOptions

log = logging.getLogger(__name__)


def labels_from_folders(
    paths: Sequence[Path], root: Path, classes: Classes, options: LabelOptions
) -> dict[Path, int]:
    depth = len(root.parts)
    folder_of = {path: path.parts[depth] for path in paths if len(path.parts) > depth + 1}
    folders = sorted(set(folder_of.values()))
    if options.label_values:
        reader = LabelReader(folders, classes, options.label_values)
        known = {folder: reader.index(as_typed(folder)) for folder in folders}
    elif options.folder_order or classes.are_numbered:
        known = _by_order(folders, root, classes, options.folder_order)
    else:
        known = _by_name(folders, root, classes)
    if folders and not known:
        log.warning("The folders in %s name no class of the model: images are unlabelled.", root)
    return {path: known[folder] for path, folder in folder_of.items() if known}


def _by_name(folders: list[str], root: Path, classes: Classes) -> dict[str, int]:
    found = {folder: classes.find(as_typed(folder)) for folder in folders}
    known = {folder: index for folder, index in found.items() if index is not None}
    if known and len(known) < len(folders):
        unknown = next(folder for folder in folders if folder not in known)
        raise InputError(
            f"The folder {root / unknown} names none of the model's classes, though others beside "
            "it do. Rename it to a class name or synset id, or give a label file with --labels."
        )
    return known


def _by_order(
    folders: list[str], root: Path, classes: Classes, order: FolderOrder | None
) -> dict[str, int]:
    """Number the folders as training did, which takes knowing all the folders that it saw."""
    if len(folders) == len(classes.names):
        trained_on = folders
    elif classes.are_numbered and set(folders) <= set(classes.names):
        trained_on = list(classes.names)
    elif order:
        raise InputError(
            f"--folder-order needs a folder for each of the {len(classes.names):,} classes, but "
            f"{root} has {len(folders):,}. Give a label file with --labels instead."
        )
    else:
        return _by_name(folders, root, classes)
    as_text, natural = (
        {folder: index for index, folder in enumerate(sorted(trained_on, key=key))}
        for key in (str, _natural_key)
    )
    if order is None:
        if moved := [folder for folder in folders if as_text[folder] != natural[folder]]:
            raise InputError(
                f"The model has no class names, and {root / moved[0]} is class {as_text[moved[0]]} "
                f"in sorted order (torchvision's) but {natural[moved[0]]} in natural order "
                "(timm's). Choose with --folder-order sorted or --folder-order natural."
            )
        if any(folder != str(natural[folder]) for folder in folders):
            log.warning(
                "The model has no class names: taking its classes to be the sorted folders."
            )
    return {folder: (as_text if order == "sorted" else natural)[folder] for folder in folders}


def _natural_key(name: str) -> list[str | int]:
    """Runs of digits compare as numbers, so that 2 comes before 10."""
    return [int(part) if part.isdecimal() else part for part in re.split(r"(\d+)", name)]
