"""Choose a model's class names: the user's, else the checkpoint's, else ImageNet's or numbers."""

import logging
import os
from collections.abc import Iterable, Mapping, Set
from numbers import Integral
from pathlib import Path
from typing import Any

from vitforge.data.classes import Classes, read_classes
from vitforge.errors import InputError
from vitforge.models.loading.metadata import Metadata
from vitforge.options import ExportOptions

log = logging.getLogger(__name__)

_LIBRARY_FIELDS = ("id2label", "label_names")
_REMEDY = "Give one name an output, in order, with --classes."


def choose_classes(
    count: int, metadata: Metadata, options: ExportOptions, is_live: bool = False
) -> Classes:
    if isinstance(options.classes, str | os.PathLike):
        return read_classes(Path(options.classes), count)
    if options.classes is not None and len(options.classes):
        names = in_output_order(options.classes, "`classes`")
    else:
        names = _stored(metadata, count if is_live else None)
    if names and len(names) != count:
        raise InputError(
            f"There are {len(names):,} class names, but the model has {count:,} outputs. {_REMEDY}"
        )
    if count != 1000 or options.random_weights:
        return Classes(names) if names else Classes.numbered(count)
    from timm.data import ImageNetInfo

    info = ImageNetInfo()
    imagenet = Classes(tuple(info.label_descriptions()), tuple(info.label_names()))
    if names:  # libraries spell a few of ImageNet's names differently
        agreeing = sum(a == b for a, b in zip(names, imagenet.names, strict=True))
        return Classes(names, imagenet.synsets if agreeing > 0.9 * count else ())
    if not metadata.is_imagenet:
        log.warning("Taking the 1,000 outputs for ImageNet's classes; --classes changes that.")
    return imagenet


def in_output_order(stated: Any, where: str) -> tuple[str, ...]:
    """Names from a sequence, a mapping of index to name, or a mapping of name to index."""
    if hasattr(stated, "tolist"):
        stated = stated.tolist()
    if isinstance(stated, Mapping):
        stated = _by_index(stated, where)
    is_ordered = isinstance(stated, Iterable) and not isinstance(stated, Set | str)
    names = list(stated) if is_ordered else []
    if not names or not all(isinstance(name, str | Integral | float) for name in names):
        raise InputError(f"{where} cannot be read as class names in a known order. {_REMEDY}")
    return tuple(map(str, names))


def _by_index(mapping: Mapping[Any, Any], where: str) -> list[Any]:
    indices = [str(index) for index in range(len(mapping))]
    readings = [
        {str(index): name for index, name in mapping.items()},
        {str(index): name for name, index in mapping.items()},
    ]
    # Folders named 0 to 11 give {"0": 0, "1": 1, "10": 2, ...}: the numbers are the indices.
    if any(isinstance(key, str) for key in mapping) and all(
        isinstance(value, Integral) for value in mapping.values()
    ):
        readings.reverse()
    for names in readings:
        if names.keys() == set(indices):
            return [names[index] for index in indices]
    raise InputError(
        f"{where} does not number its classes from 0 to {len(mapping) - 1}, each once. {_REMEDY}"
    )


def _stored(metadata: Metadata, live_count: int | None) -> tuple[str, ...]:
    """A library keeps its old names when a live model's head is replaced, so those must fit."""
    found = {}
    for field, stated in metadata.class_names.items():
        if isinstance(stated, list | tuple) and not stated:
            continue
        names = in_output_order(stated, f"The checkpoint's `{field}`")
        if field in _LIBRARY_FIELDS and live_count not in (None, len(names)):
            continue
        if any(name != f"LABEL_{index}" for index, name in enumerate(names)):  # placeholders
            found[names] = field
    if len(found) > 1:
        fields = " and ".join(f"`{field}`" for field in found.values())
        raise InputError(f"The checkpoint's {fields} name its classes differently. {_REMEDY}")
    return next(iter(found), ())
