"""Name the tensors that a user's module returns."""

import dataclasses
import re
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor

from vitforge.errors import InputError
from vitforge.names import INPUT

# transformers returns these beside a model's answers, and its post-processing reads none of them.
_INTERNAL = re.compile(r"hidden_state|attentions|reference_points|auxiliary|^enc_|^loss")


def named_tensors(result: Any) -> dict[str, Tensor]:
    """Each tensor under its key or field, or else its place: `boxes`, `aux_0`, `output_1`."""
    found = list(_walk(result, ""))
    if type(result).__module__.startswith("transformers."):
        found = [(name, x) for name, x in found if not _INTERNAL.search(name)] or found
    if not found:
        raise InputError(
            f"The module returns a {type(result).__name__} with no tensors in it. "
            "Give a module whose forward returns a tensor, or a tuple or dict of them."
        )
    named: dict[str, Tensor] = {}
    for name, tensor in found:
        # These names go into ONNX files, URLs and table headings.
        name = re.sub(r"\W", "_", name, flags=re.ASCII) or "output"
        name = f"output_{name}" if name[0].isdigit() else name
        while name in named or name == INPUT:
            name += "_"
        named[name] = tensor
    return named


def _walk(value: Any, name: str) -> Iterator[tuple[str, Tensor]]:
    if isinstance(value, Tensor):
        yield name, value
        return
    if hasattr(value, "_asdict"):
        value = value._asdict()
    elif dataclasses.is_dataclass(value) and not isinstance(value, Mapping):
        value = vars(value)
    elif isinstance(value, list | tuple):
        value = dict(enumerate(value)) if len(value) != 1 else {"": value[0]}
    if isinstance(value, Mapping):
        for key, part in value.items():
            yield from _walk(part, "_".join(filter(None, (name, str(key)))))
