"""The form that every library's metadata is read into."""

import re
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Metadata:
    """What a checkpoint records about its model.

    `changes` are config fields, to apply to the catalogue model `arch`.
    `recipe` has any of size, resize, crop, fit, crop_offset, interpolation, mean and std, with
    colours in RGB order even where the model `takes_bgr`.
    `unfollowed` describes preprocessing that we cannot do, under the option that replaces it.
    `class_names` has each statement of the names as it was stored, under the name of its field.
    `head` and `pooling` are set only if they are not a single-label classifier's and the mean.
    `out_indices` are the stages whose maps a backbone returns, as its library numbers them.
    """

    library: str | None = None
    arch: str | None = None
    changes: dict[str, Any] = field(default_factory=dict)
    recipe: dict[str, Any] = field(default_factory=dict)
    unfollowed: dict[str, str] = field(default_factory=dict)
    takes_bgr: bool = False
    class_names: dict[str, Any] = field(default_factory=dict)
    is_imagenet: bool = False
    head: str | None = None
    pooling: str | None = None
    out_indices: tuple[int, ...] = ()


def section(stored: dict[str, Any], *keys: str) -> dict[str, Any]:
    """The dictionary at this path of keys, or an empty one."""
    for key in keys:
        stored = stored[key] if isinstance(stored.get(key), dict) else {}
    return stored


def present(**facts: Any) -> dict[str, Any]:
    return {key: tuple(v) if isinstance(v, list) else v for key, v in facts.items() if v}


def pair(size: Any) -> tuple[int, int] | None:
    """Height and width, from one side or from the end of a shape."""
    if not size:
        return None
    height, width = (size, size) if isinstance(size, int) else size[-2:]
    return int(height), int(width)


def colours(values: Any, scale: float = 1) -> tuple[float, ...]:
    """A mean or std divided by `scale`. One number serves all three colours."""
    listed = [values] if isinstance(values, int | float) else list(values)
    red, green, blue = listed * 3 if len(listed) == 1 else listed
    return tuple(round(value / scale, 9) for value in (red, green, blue))


def unusual_head(task: Any) -> str | None:
    """The kind of head that a task's name means, if a softmax over its outputs would be wrong."""
    if not isinstance(task, str):
        return None
    if re.search(r"multi.?label", task, re.IGNORECASE):
        return "multi-label"
    return "regression" if "regress" in task.lower() else None
