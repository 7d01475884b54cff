"""Find a model's files in a folder, or in a repository on the Hugging Face hub."""

import json
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from vitforge.errors import InputError
from vitforge.models.family import Tensors
from vitforge.models.loading.adapters import ADAPTER_FILES, unmerged
from vitforge.models.loading.checkpoints import Checkpoint, read_file

# Gives the local path of one of a model's files by its name, or None if there is no such file.
Fetch = Callable[[str], Path | None]

CONFIG, PROCESSOR = "config.json", "preprocessor_config.json"
_INDEX = ".index.json"
_WEIGHT_FILES = tuple(
    name + end for name in ("model.safetensors", "pytorch_model.bin") for end in ("", _INDEX)
)
_SUFFIXES = (".safetensors", ".pth", ".pt", ".bin", ".ckpt", ".tar")
# What transformers' Trainer leaves beside the model.
_NOT_WEIGHTS = ("training_args", "optimizer", "scheduler", "scaler", "rng_state")


def read_local(path: Path) -> Checkpoint:
    """A checkpoint file, or a folder with one. A hub-style folder's JSON files are read too."""
    if not path.is_dir() and path.name not in _WEIGHT_FILES:
        return read_file(path)
    fetch = partial(_in_folder, path if path.is_dir() else path.parent)
    _refuse_adapter(fetch)
    if not path.is_dir():
        return _described(path, fetch)
    if weights := _first(fetch, _WEIGHT_FILES):
        return _described(weights, fetch)
    choices = sorted(filter(_is_checkpoint, path.iterdir()), key=lambda p: (len(p.name), p.name))
    if not choices:
        raise InputError(f"{path} holds no checkpoint. Give a model's file, or its own folder.")
    if len(choices) > 1:
        names = ", ".join(choice.name for choice in choices)
        raise InputError(f"{path} holds several checkpoints: {names}. Name the one to use.")
    return read_local(choices[0]) if choices[0].is_dir() else _described(choices[0], fetch)


def read_hub(repository: str) -> Checkpoint:
    fetch = partial(_download, repository)
    config = _json(fetch(CONFIG))
    if "architecture" not in config:  # timm has no adapters, and no processor
        _refuse_adapter(fetch)
        if not config or not _processor(fetch):
            raise _not_fetched(repository, PROCESSOR if config else CONFIG, "it was not found")
    if not (weights := _first(fetch, _WEIGHT_FILES)):
        raise _not_fetched(repository, _WEIGHT_FILES[0], "it was not found")
    return _described(weights, fetch, has_processor="model_type" in config)


def processor_at(origin: str, labels: list[str]) -> dict[str, Any]:
    """The processor config of the folder or repository `origin`, if its model has these labels.

    A module with other labels was fine-tuned from that model, perhaps with another transform.
    """
    is_folder = Path(origin).is_dir()
    fetch = partial(_in_folder, Path(origin)) if is_folder else partial(_download, origin)
    stored = _json(fetch(CONFIG)).get("id2label") or {0: "LABEL_0", 1: "LABEL_1"}
    return _processor(fetch) if sorted(stored.values()) == sorted(labels) else {}


def _is_checkpoint(path: Path) -> bool:
    if path.is_dir():
        return path.name.startswith("checkpoint-")
    return path.suffix in _SUFFIXES and not path.name.startswith(_NOT_WEIGHTS)


def _first(fetch: Fetch, names: tuple[str, ...]) -> Path | None:
    return next(filter(None, map(fetch, names)), None)


def _refuse_adapter(fetch: Fetch) -> None:
    if adapter := _first(fetch, ADAPTER_FILES):
        raise unmerged(str(adapter))


def _described(weights: Path, fetch: Fetch, has_processor: bool = True) -> Checkpoint:
    is_sharded = weights.name.endswith(_INDEX)
    checkpoint = _read_shards(weights, fetch) if is_sharded else read_file(weights)
    processor = _processor(fetch) if has_processor else {}
    return replace(checkpoint, config=_json(fetch(CONFIG)), processor=processor)


def _processor(fetch: Fetch) -> dict[str, Any]:
    if path := fetch(PROCESSOR):
        return _json(path)
    return dict(_json(fetch("processor_config.json")).get("image_processor") or {})


def _read_shards(index: Path, fetch: Fetch) -> Checkpoint:
    shards = _json(index).get("weight_map")
    if not isinstance(shards, dict) or not shards:
        raise InputError(f"{index} has no weight_map. Save or download the model again.")
    tensors: Tensors = {}
    for name in sorted(set(map(str, shards.values()))):
        if Path(name).name != name or not (shard := fetch(name)):
            raise InputError(
                f"{index} lists {name}, which is not beside it. Save or download the model again."
            )
        tensors |= read_file(shard).tensors
    return Checkpoint(tensors)


def _in_folder(folder: Path, name: str) -> Path | None:
    places = [folder / name]
    # A Trainer's script may save the processor once, beside all its checkpoints.
    if name == PROCESSOR and folder.name.startswith("checkpoint-"):
        places.append(folder.parent / name)
    return next(filter(Path.exists, places), None)


def _download(repository: str, name: str) -> Path | None:
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError

    try:
        return Path(hf_hub_download(repository, name))
    except EntryNotFoundError:
        return None
    except Exception as error:  # the hub's HTTP client, which varies by release, has its own errors
        raise _not_fetched(repository, name, type(error).__name__) from error


def _not_fetched(repository: str, name: str, reason: str) -> InputError:
    return InputError(
        f"{repository} is not a file here, and its {name} could not be fetched from Hugging "
        f"Face ({reason}). Check the name and the network and try again, or download the "
        "model and give its folder."
    )


def _json(path: Path | None) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes())) if path else {}
    except (OSError, ValueError, TypeError) as error:
        raise InputError(f"{path} is not a JSON object ({error}). Mend or remove it.") from error
