"""Read a live module's tensors, and what its libraries say about them."""

import copy
from contextlib import suppress
from dataclasses import replace
from typing import Any

from torch import nn

from vitforge.errors import InputError
from vitforge.models.base import Model
from vitforge.models.catalogue import describe
from vitforge.models.loading.checkpoints import Checkpoint
from vitforge.models.loading.dense_models import has_own_head
from vitforge.models.loading.folders import processor_at
from vitforge.models.loading.layouts import tensors_of

_STATED_ATTRIBUTES = ("classes", "class_names", "class_to_idx", "hparams")
_OUR_KINDS = ("swin", "pvt", "epvt")


def unwrapped(module: nn.Module) -> nn.Module:
    """The same function, without torch.compile, data parallelism or unmerged adapters."""
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrapped(module.module)
    if isinstance(compiled := getattr(module, "_orig_mod", None), nn.Module):
        return unwrapped(compiled)
    if any(map(_is_peft, module.modules())):
        return _merged(copy.deepcopy(module))
    return module


def read_module(module: nn.Module) -> Checkpoint:
    """A model of ours, timm's, transformers' or torchvision's, or a module that holds one."""
    trainer = {key: getattr(module, key) for key in _STATED_ATTRIBUTES if hasattr(module, key)}
    described = (_description(part, is_whole=part is module) for part in module.modules())
    found = next(filter(None, described), Checkpoint({}))
    return replace(found, tensors=tensors_of(module), trainer=trainer)


def _description(module: nn.Module, is_whole: bool) -> Checkpoint | None:
    """A backbone inside another module says nothing of how that module's images were prepared."""
    if isinstance(module, Model):
        return Checkpoint({}, describe(module.config))
    if callable(to_dict := getattr(getattr(module, "config", None), "to_dict", None)):
        config, processor = to_dict(), {}
        kind = config.get("architecture") or config.get("model_type", "")
        if not (kind.startswith(_OUR_KINDS) or has_own_head(config)):
            return None
        if is_whole and (origin := config.get("_name_or_path")):
            with suppress(InputError):  # the preprocessing must then be stated
                processor = processor_at(origin, list((config.get("id2label") or {}).values()))
        return Checkpoint({}, None, config | {"architectures": [type(module).__name__]}, processor)
    stated: dict[str, Any] = dict(getattr(module, "pretrained_cfg", {}))
    if not stated.get("architecture", "").startswith(_OUR_KINDS):
        return None
    if not is_whole:
        stated = {key: stated.get(key) for key in ("architecture", "input_size", "label_names")}
    # timm leaves pretrained_cfg as it was when a model is created at another size.
    if size := getattr(getattr(module, "patch_embed", None), "img_size", None):
        stated["input_size"] = (3, *size)
    return Checkpoint({}, None, {"architecture": stated["architecture"], "pretrained_cfg": stated})


def _is_peft(module: nn.Module) -> bool:
    is_wrapper = type(module).__module__.startswith("peft.")
    return is_wrapper and hasattr(module, "merge_and_unload")


def _merged(module: Any) -> nn.Module:
    if _is_peft(module):
        return module.merge_and_unload()
    for name, child in module.named_children():
        module.add_module(name, _merged(child))
    return module
