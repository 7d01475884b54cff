"""Recognise LoRA and other adapters, which must be merged into their base weights first."""

import re
from collections.abc import Iterable

from vitforge.errors import InputError

ADAPTER_FILES = ("adapter_config.json", "adapter_model.safetensors", "adapter_model.bin")
_ADAPTER_TENSOR = re.compile(
    r"(?<![a-z])lora_(a|b|up|down|embedding)|\.base_layer\.", re.IGNORECASE
)


def refuse_adapter_tensors(names: Iterable[str]) -> None:
    if name := next(filter(_ADAPTER_TENSOR.search, names), None):
        raise unmerged(name)


def unmerged(evidence: str) -> InputError:
    return InputError(
        f"{evidence} belongs to an adapter, such as LoRA, without which the base weights give "
        "other answers. Merge it first (with peft, `model.merge_and_unload()`), and save the "
        "merged model to a new folder."
    )
