"""Read and write checkpoint files."""

import json
import pickle
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import safetensors.torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from vitforge.errors import InputError
from vitforge.models.base import Model
from vitforge.models.catalogue import describe
from vitforge.models.loading.unpickling import load_inertly

ARCHITECTURE_KEY = "vitforge.architecture"


@dataclass(frozen=True)
class Checkpoint:
    """All of a checkpoint's tensors, and the metadata stored with them.

    A tensor's name is led by the keys that it was stored under, as in `state_dict.head.weight`.
    `architecture` is our own description. `config` and `processor` are timm's or transformers'
    JSON files, and `trainer` is what a training script stored beside the weights.
    """

    tensors: dict[str, Tensor]
    architecture: dict[str, Any] | None = None
    config: dict[str, Any] = field(default_factory=dict)
    processor: dict[str, Any] = field(default_factory=dict)
    trainer: dict[str, Any] = field(default_factory=dict)


def save_checkpoint(model: Model, path: str | Path) -> None:
    """Write a safetensors file that states its architecture, so that it deploys as it is."""
    Path(path).write_bytes(serialise_weights(model))


def serialise_weights(model: Model) -> bytes:
    tensors = {name: t.detach().cpu().contiguous() for name, t in model.state_dict().items()}
    return safetensors.torch.save(tensors, {ARCHITECTURE_KEY: json.dumps(describe(model.config))})


def read_file(path: Path) -> Checkpoint:
    try:
        if path.suffix == ".safetensors":
            return _read_safetensors(path)
        stored = load_inertly(path)
    except (
        SafetensorError,
        pickle.PickleError,
        OSError,
        RuntimeError,
        EOFError,
        LookupError,
        ValueError,
        TypeError,
    ) as error:
        raise InputError(f"{path} is damaged, or is not a checkpoint: {error}.") from error
    tensors = dict(_named_tensors(_weights_in(stored), "", {})) if isinstance(stored, dict) else {}
    # A pickled module keeps its layers under `_modules`, and needs its code to mean anything.
    if all("_modules." in name for name in tensors):
        raise InputError(f"{path} holds no named tensors. Save the model's state_dict().")
    return Checkpoint(tensors, trainer=stored)


def _read_safetensors(path: Path) -> Checkpoint:
    with safe_open(path, "pt") as file:
        header: dict[str, Any] = dict(file.metadata() or {})
    architecture = json.loads(header.pop(ARCHITECTURE_KEY, "null"))
    for key, text in header.items():
        with suppress(ValueError):  # a header holds only text, so lists are stored as JSON
            header[key] = json.loads(text)
    return Checkpoint(safetensors.torch.load_file(path), architecture, trainer=header)


def _weights_in(stored: dict[Any, Any]) -> dict[Any, Any]:
    """`stored` without the tensors that are metadata, and with its average named as one."""
    rest = dict(stored)
    is_state_dict = not any(isinstance(value, dict) for value in stored.values())
    if not is_state_dict and all(isinstance(rest.get(key), Tensor) for key in ("mean", "std")):
        del rest["mean"], rest["std"]
    # mmengine and Lightning put the average in `state_dict`, and the plain weights elsewhere.
    plain = "current_model_state"
    if (
        "meta" in stored
        and isinstance(ema := stored.get("ema_state_dict"), dict)
        and "steps" in ema
    ):
        plain = "ema_state_dict"
    if plain in rest and "state_dict" in rest:
        del rest[plain]
        rest["state_dict (EMA)"] = rest.pop("state_dict")
    return rest


def _named_tensors(stored: Any, name: str, seen: dict[int, Any]) -> Iterator[tuple[str, Tensor]]:
    if isinstance(stored, Tensor):
        yield name, stored
    elif isinstance(stored, dict | list | tuple) and id(stored) not in seen:
        seen[id(stored)] = stored  # a trainer's objects may refer to each other
        for key, value in stored.items() if isinstance(stored, dict) else enumerate(stored):
            yield from _named_tensors(value, f"{name}.{key}" if name else str(key), seen)
