"""Turn the user's MODEL argument into a loaded model and the ModelSpec for its bundle."""

import logging
import os
import re
from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from vitforge.bundle import ModelSpec
from vitforge.data.classes import Classes
from vitforge.errors import InputError
from vitforge.models.base import Model, ModelConfig
from vitforge.models.catalogue import (
    CATALOGUE,
    create_model,
    describe,
    find_variant,
    name_of,
    parse_architecture,
)
from vitforge.models.family import Family
from vitforge.models.loading import layouts, weights
from vitforge.models.loading.accounting import account_for
from vitforge.models.loading.checkpoints import Checkpoint
from vitforge.models.loading.class_names import choose_classes
from vitforge.models.loading.folders import read_hub, read_local
from vitforge.models.loading.metadata import Metadata, read_metadata
from vitforge.models.loading.modules import as_backbone, read_module
from vitforge.models.loading.recipes import choose_preprocess
from vitforge.models.pixels import output_shapes
from vitforge.names import OUTPUT
from vitforge.options import ExportOptions

log = logging.getLogger(__name__)

ModelInput = str | os.PathLike[str] | nn.Module


@dataclass(frozen=True)
class Source:
    """`live` is the user's own module, if that is what was given.

    `reference` is the live module, where it can give what the bundle outputs.
    """

    model: Model
    spec: ModelSpec
    live: nn.Module | None
    reference: nn.Module | None


@dataclass(frozen=True)
class Loaded:
    """MODEL as it was read, before any option is applied. `transform` is a script's own."""

    checkpoint: Checkpoint
    live: nn.Module | None = None
    transform: Callable[[Any], Any] | None = None


def read_model(given: ModelInput, options: ExportOptions) -> Loaded:
    return Loaded(_read(given, options), given if isinstance(given, nn.Module) else None)


def resolve(given: ModelInput | Loaded, options: ExportOptions) -> Source:
    loaded = given if isinstance(given, Loaded) else read_model(given, options)
    checkpoint, live = loaded.checkpoint, loaded.live
    options = replace(options, transform=options.transform or loaded.transform)
    found = layouts.translate(checkpoint.tensors)
    metadata = read_metadata(checkpoint)
    # Old timm shares Microsoft's names, but not its preprocessing or padding.
    origin = "timm" if metadata.library == "timm" else found.layout.origin
    config = _architecture(checkpoint, found.tensors, found.family, origin, metadata, options)
    used = weights.names_held(found.tensors, config)
    account_for(found, used, options.output, is_live=live is not None)
    model = weights.fill({n: t for n, t in found.tensors.items() if n in used}, config)
    if metadata.takes_bgr:
        model.swap_red_and_blue_()
    _require_output(model, metadata, "embedding" if options.task else options.output)
    preprocess = choose_preprocess(origin, config, metadata, options)

    has_classes = options.output == OUTPUT
    classes = choose_classes(model.num_classes, metadata, options) if has_classes else Classes(())
    spec = ModelSpec(
        name=name_of(model.config),
        architecture=describe(replace(model.config, drop_path_rate=0.0)),
        preprocess=preprocess,
        classes=classes,
        max_batch=options.max_batch_for(config.size),
        random_weights=options.random_weights,
        input=options.input,
        output=options.output,
        output_shapes=output_shapes(model, options.output),
        task=None if options.task == "classification" else options.task,
    )
    backbone = None if live is None else as_backbone(live, model)
    return Source(model, spec, live, live if has_classes else backbone)


def _require_output(model: Model, metadata: Metadata, output: str) -> None:
    """Refuse an output that these weights do not have, or that would mean something else."""
    if output == "pyramid":
        if 0 < len(metadata.out_indices) < len(model.config.depths):
            log.warning(
                "The backbone's out_indices are %s, but the pyramid has every stage's map. "
                "Pick yours by their strides.",
                list(metadata.out_indices),
            )
        return
    if not model.has_embedding:
        raise InputError(
            "These weights are a backbone for feature maps, with no trained final norm "
            "(norm.weight) to pool after. Use --output pyramid."
        )
    if metadata.pooling:
        raise InputError(
            f"The model's head pools by {metadata.pooling!r}, and only mean pooling is supported. "
            "--output pyramid gives the maps before the pooling."
        )
    if output != OUTPUT:
        return
    if metadata.head:
        raise InputError(
            f"The model has a {metadata.head} head, and vitforge's softmax and top-1 are right "
            "only for a linear, single-label one. --output embedding gives what the head reads."
        )
    if model.num_classes < 2:
        raise InputError(
            f"The head ({model.head_name}.weight) is missing or has one output, so there is no "
            "top-1. For a backbone, use --output embedding or --output pyramid."
        )


def _read(given: ModelInput, options: ExportOptions) -> Checkpoint:
    if isinstance(given, nn.Module):
        return read_module(given)
    text = os.fspath(given)
    # A built-in name wins over a folder, since `deploy swin_tiny -o swin_tiny` makes such a folder.
    variant = CATALOGUE.get(text) if isinstance(given, str) else None
    if variant is None and Path(text).exists():
        if options.random_weights:
            raise InputError(f"--random-weights goes with a built-in name, not with {text}.")
        return read_local(Path(text))
    if options.random_weights:
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            return read_module(create_model(text))
    if variant is not None:
        if variant.hub_id is None:
            raise InputError(
                f"{text} has no published weights. Give a checkpoint that you trained, or pass "
                "--random-weights to try the pipeline and time it."
            )
        return read_hub(variant.hub_id)
    if re.fullmatch(r"[\w-][\w.-]*/[\w.-]+", text) and not Path(text).parent.is_dir():
        return read_hub(text)
    raise InputError(
        f"{text!r} is not a file, a folder, a Hugging Face id or a built-in model. "
        f"The built-in ones are {', '.join(CATALOGUE)}."
    )


def _architecture(
    checkpoint: Checkpoint,
    tensors: dict[str, Tensor],
    family: Family,
    origin: str,
    metadata: Metadata,
    options: ExportOptions,
) -> ModelConfig:
    size, changes = options.size or metadata.recipe.get("size"), metadata.changes
    config: ModelConfig
    if options.arch:
        config = find_variant(options.arch).config
        changes = {k: v for k, v in changes.items() if k == "windowing" or k.endswith("_eps")}
    elif checkpoint.architecture:
        config = parse_architecture(checkpoint.architecture)
    elif family.config_from_tensors:
        config = family.config_from_tensors(tensors, size)
    else:
        config = find_variant(metadata.arch or weights.recognise(tensors, family)).config
    if not checkpoint.architecture:
        config = config.as_in_library(origin)
    if unknown := changes.keys() - {field.name for field in fields(config)}:
        raise InputError(
            f"The model was created with {', '.join(sorted(unknown))}, which vitforge cannot "
            "follow. If that leaves it a built-in model, say which with --arch."
        )
    return parse_architecture(describe(config) | changes | {"size": list(size or config.size)})
