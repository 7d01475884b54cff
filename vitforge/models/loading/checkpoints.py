"""Find, read and write checkpoint files."""

import json
import logging
import pickle
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import safetensors.torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from vitforge.errors import InputError
from vitforge.models.base import Model
from vitforge.models.catalogue import describe
from vitforge.models.loading.unpickling import load_inertly

log = logging.getLogger(__name__)

ARCHITECTURE_KEY = "vitforge.architecture"
CONFIG, PROCESSOR = "config.json", "preprocessor_config.json"
_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
_SUFFIXES = (".safetensors", ".pth", ".pt", ".bin", ".ckpt", ".tar")
_EMA_WRAPPERS = ("state_dict_ema", "model_ema")
_WRAPPERS = ("state_dict", "model_state_dict", "model", "module", "net")


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint's tensors, under their library's names, and the metadata stored with them.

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


def read_local(path: Path) -> Checkpoint:
    """A checkpoint file, or a folder with one. A hub-style folder's JSON files are read too."""
    weights = path
    if path.is_dir():
        usual = [path / name for name in _WEIGHT_FILES if (path / name).exists()]
        files = usual[:1] or sorted(file for file in path.iterdir() if file.suffix in _SUFFIXES)
        if len(files) != 1:
            raise InputError(f"{path} holds {len(files)} checkpoint files. Name the one to use.")
        weights = files[0]
    described = path.is_dir() or path.name in _WEIGHT_FILES
    config, processor = (
        _json(weights.with_name(n)) if described else {} for n in (CONFIG, PROCESSOR)
    )
    return _read(weights, config, processor)


def read_hub(repository: str) -> Checkpoint:
    config, processor = _json(_download(repository, CONFIG)), {}
    if "model_type" in config:
        processor = _json(_download(repository, PROCESSOR))
    try:
        weights = _download(repository, _WEIGHT_FILES[0])
    except InputError:
        weights = _download(repository, _WEIGHT_FILES[1])
    return _read(weights, config, processor)


def read_module(module: nn.Module) -> Checkpoint:
    """A live model of ours, timm's, transformers' or torchvision's."""
    tensors = module.state_dict()
    if isinstance(module, Model):
        return Checkpoint(tensors, describe(module.config))
    if callable(to_dict := getattr(getattr(module, "config", None), "to_dict", None)):
        config, processor = to_dict(), None
        if origin := config.get("_name_or_path"):
            with suppress(InputError):  # the output then says what was assumed
                is_folder = Path(origin).is_dir()
                processor = Path(origin, PROCESSOR) if is_folder else _download(origin, PROCESSOR)
        return Checkpoint(tensors, None, config, _json(processor))
    stated = dict(getattr(module, "pretrained_cfg", {}))
    # timm leaves pretrained_cfg as it was when a Swin is created at another size.
    if size := getattr(getattr(module, "patch_embed", None), "img_size", None):
        stated["input_size"] = (3, *size)
    config = {"architecture": stated.get("architecture"), "pretrained_cfg": stated}
    return Checkpoint(tensors, None, config if stated else {})


def _download(repository: str, name: str) -> Path:
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError, HfHubHTTPError

    try:
        return Path(hf_hub_download(repository, name))
    except (OSError, ValueError, EntryNotFoundError, HfHubHTTPError) as error:
        raise InputError(
            f"{repository} is not a file here, and its {name} could not be fetched from Hugging "
            f"Face ({type(error).__name__}). Check the name and the network, or download the "
            "model and give its folder."
        ) from error


def _json(path: Path | None) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes())) if path and path.exists() else {}
    except (ValueError, TypeError) as error:
        raise InputError(f"{path} is not a JSON object ({error}). Mend or remove it.") from error


def _read(weights: Path, config: dict[str, Any], processor: dict[str, Any]) -> Checkpoint:
    try:
        if weights.suffix == ".safetensors":
            with safe_open(weights, "pt") as file:
                stated = json.loads((file.metadata() or {}).get(ARCHITECTURE_KEY, "null"))
            return Checkpoint(safetensors.torch.load_file(weights), stated, config, processor)
        stored = load_inertly(weights)
    except (
        SafetensorError,
        pickle.PickleError,
        RuntimeError,
        EOFError,
        LookupError,
        ValueError,
        TypeError,
    ) as error:
        raise InputError(f"{weights} is damaged, or is not a checkpoint: {error}.") from error
    tensors = _unwrap(stored) if isinstance(stored, dict) else {}
    if not tensors:
        raise InputError(f"{weights} holds no named tensors. Save the model's state_dict().")
    return Checkpoint(tensors, None, config, processor, stored)


def _unwrap(stored: dict[Any, Any]) -> dict[str, Tensor]:
    for key in (*_EMA_WRAPPERS, *_WRAPPERS):
        if isinstance(stored.get(key), dict) and (tensors := _unwrap(stored[key])):
            # mmengine swaps the two on saving: its `state_dict` is the average.
            is_ema = key in _EMA_WRAPPERS or "ema_state_dict" in stored
            log.info("Taking the %s weights, from %r.", "EMA" if is_ema else "plain (not EMA)", key)
            return tensors
    return {k: v for k, v in stored.items() if isinstance(k, str) and isinstance(v, Tensor)}
