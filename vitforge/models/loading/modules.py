"""Read a live module, and make it callable as the reference for an export."""

import copy
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from vitforge.errors import InputError
from vitforge.models.base import Model
from vitforge.models.catalogue import describe
from vitforge.models.loading.checkpoints import Checkpoint
from vitforge.models.loading.folders import processor_at
from vitforge.models.pixels import main_tensor

_STATED_ATTRIBUTES = ("classes", "class_names", "class_to_idx", "hparams")


def read_module(module: nn.Module) -> Checkpoint:
    """A live model of ours, timm's, transformers' or torchvision's."""
    tensors = module.state_dict()
    trainer = {key: getattr(module, key) for key in _STATED_ATTRIBUTES if hasattr(module, key)}
    if isinstance(module, Model):
        return Checkpoint(tensors, describe(module.config), trainer=trainer)
    if callable(to_dict := getattr(getattr(module, "config", None), "to_dict", None)):
        config, processor = to_dict(), {}
        if origin := config.get("_name_or_path"):
            with suppress(InputError):  # the output then says what was assumed
                processor = processor_at(origin)
        return Checkpoint(tensors, None, config, processor, trainer)
    stated = dict(getattr(module, "pretrained_cfg", {}))
    # timm leaves pretrained_cfg as it was when a model is created at another size or for other
    # classes.
    if size := getattr(getattr(module, "patch_embed", None), "img_size", None):
        stated["input_size"] = (3, *size)
    if len(stated.get("label_names") or ()) != getattr(module, "num_classes", None):
        stated.pop("label_names", None)
    config = {"architecture": stated.get("architecture"), "pretrained_cfg": stated}
    return Checkpoint(tensors, None, config if stated else {}, trainer=trainer)


class Backbone(nn.Module):
    """A live module that returns feature maps, with the methods that our models give them by.

    The module may return only some stages' maps. The others are `model`'s.
    """

    def __init__(self, module: nn.Module, model: Model) -> None:
        super().__init__()
        self.module, self.model = module, model

    def pyramid(self, images: Tensor) -> tuple[Tensor, ...]:
        maps = {tuple(ours.shape): ours for ours in self.model.pyramid(images)}
        says_channels_last = getattr(self.module, "output_fmt", None) == "NHWC"
        for theirs in _feature_maps(self.module(images)):
            if says_channels_last or tuple(theirs.shape) not in maps:
                theirs = theirs.permute(0, 3, 1, 2)
            if tuple(theirs.shape) not in maps:
                raise InputError(
                    "The module returns a map that is no stage's. Give the backbone itself."
                )
            maps[tuple(theirs.shape)] = theirs
        return tuple(maps.values())

    def embedding(self, images: Tensor) -> Tensor:
        return self.pyramid(images)[-1].mean((2, 3))


def as_backbone(module: nn.Module, model: Model) -> Backbone | None:
    """Run a copy of `module` once, to see that it runs and whether it returns feature maps."""
    size = model.config.size
    try:
        copied = copy.deepcopy(module).to("cpu", torch.float32).eval()
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            result = copied(torch.zeros(1, 3, *size))
    except Exception as error:  # this is the user's code, which may raise anything
        raise InputError(
            f"The {type(module).__name__} cannot be copied and called on images of shape "
            f"{[1, 3, *size]} ({type(error).__name__}: {error}), so the export cannot be checked "
            "against it. Give a module whose forward takes such a batch, or save its "
            "state_dict() and give that file."
        ) from error
    if _feature_maps(result):
        return Backbone(module, model)
    main_tensor(result)
    return None


def _feature_maps(result: Any) -> list[Tensor]:
    maps = getattr(result, "feature_maps", result)
    if isinstance(maps, dict):
        maps = list(maps.values())
    if isinstance(maps, list | tuple) and all(getattr(x, "ndim", None) == 4 for x in maps):
        return list(maps)
    return []
