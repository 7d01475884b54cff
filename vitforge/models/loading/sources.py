"""Turn the user's MODEL argument into a loaded model and the ModelSpec for its bundle."""

import math
import os
import re
from collections.abc import Callable
from dataclasses import dataclass, field, fields, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from vitforge import graphs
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
from vitforge.models.heads.splitting import Split, split_module
from vitforge.models.loading import layouts, weights
from vitforge.models.loading.checkpoints import Checkpoint
from vitforge.models.loading.class_names import choose_classes
from vitforge.models.loading.dense_models import build_module, has_own_head
from vitforge.models.loading.folders import read_hub, read_local
from vitforge.models.loading.meaning import (
    choose_task,
    class_count,
    gives_probabilities,
    stated_task,
    with_mask_numbering,
)
from vitforge.models.loading.metadata import Metadata, read_metadata
from vitforge.models.loading.modules import read_module, unwrapped
from vitforge.models.loading.recipes import choose_preprocess, input_size
from vitforge.models.loading.stored import from_weights
from vitforge.models.loading.user_script import is_script, run_script
from vitforge.models.pixels import as_tuple, output_shapes
from vitforge.models.stem import with_three_channels
from vitforge.names import OUTPUT
from vitforge.options import ExportOptions
from vitforge.outputs import Outputs

ModelInput = str | os.PathLike[str] | nn.Module


# The outputs of a default batch take at most this much memory.
_BATCH_OUTPUT_BYTES = 512 << 20


@dataclass(frozen=True)
class Source:
    """`model` is the backbone, with its head if that is one linear layer. Another is in `head`.

    `reference` is the user's own module, if one was given and it gives what the bundle outputs.
    """

    model: Model
    spec: ModelSpec
    reference: nn.Module | None = None
    head: bytes | None = None


@dataclass(frozen=True)
class Loaded:
    """MODEL as it was read, before any option is applied. `transform` is a script's own."""

    checkpoint: Checkpoint
    live: nn.Module | None = None
    transform: Callable[[Any], Any] | None = None
    # Exporting a head takes seconds, and a model may be resolved with several sets of options.
    splits: dict[Any, Split] = field(default_factory=dict)


def read_model(given: ModelInput, options: ExportOptions) -> Loaded:
    transform = None
    if not isinstance(given, nn.Module) and is_script(os.fspath(given)):
        given, transform = run_script(os.fspath(given))
    if isinstance(given, nn.Module):
        live = unwrapped(given)
        return Loaded(read_module(live), live, transform)
    checkpoint = _read(given, options)
    if has_own_head(checkpoint.config):
        path = Path(given)
        live = build_module(str(path.parent if path.is_file() else given), checkpoint.config)
        return Loaded(replace(checkpoint, tensors=layouts.tensors_of(live)), live)
    return Loaded(checkpoint)


def resolve(given: ModelInput | Loaded, options: ExportOptions) -> Source:
    loaded = given if isinstance(given, Loaded) else read_model(given, options)
    options = replace(options, transform=options.transform or loaded.transform)
    found = layouts.translate(loaded.checkpoint.tensors)
    metadata = read_metadata(loaded.checkpoint)
    # Old timm shares Microsoft's names, but not its preprocessing or padding.
    origin = "timm" if metadata.library == "timm" else found.layout.origin
    config = _architecture(loaded.checkpoint, found, origin, metadata, options)
    task = stated_task(options.task, metadata) if options.output == OUTPUT else None
    if loaded.live is None:
        split = from_weights(found, config, metadata, options.output)
    else:
        needs_main_output = task not in (None, "tensors") or options.output != OUTPUT
        key = (config, options.output, needs_main_output)
        if key not in loaded.splits:
            loaded.splits[key] = split_module(loaded.live, found, *key)
        split = loaded.splits[key]
    if split.channels == 1:
        metadata = replace(metadata, recipe=metadata.recipe | {"channels": "grey"})

    model, head = split.model, split.head
    shapes = split.shapes or output_shapes(model, options.output)
    last_operator = head.last_operator(OUTPUT) if head and OUTPUT in shapes else ""
    classes = Classes(())
    if options.output == OUTPUT:
        task = choose_task(task, shapes, last_operator)
        if count := class_count(task, shapes):
            classes = choose_classes(count, metadata, options, is_live=loaded.live is not None)
    preprocess = choose_preprocess(
        *(origin, config, metadata, options),
        is_stock=model.num_classes == 1000 and f"{model.head_name}.weight" in found.tensors,
        is_live=loaded.live is not None,
        run=partial(_run, split, options.output, list(shapes)),
    )
    image_bytes = 4 * sum(map(math.prod, shapes.values()))
    largest = min(options.max_batch_for(config.size), max(1, _BATCH_OUTPUT_BYTES // image_bytes))
    spec = ModelSpec(
        name=name_of(model.config),
        architecture=describe(replace(model.config, drop_path_rate=0.0)),
        preprocess=preprocess,
        classes=classes,
        max_batch=options.max_batch or largest,
        random_weights=options.random_weights,
        input=options.input,
        output=options.output,
        output_shapes=shapes,
        task=None if task == "classification" else task,
        head_inputs=head.inputs if head else None,
        gives_probabilities=gives_probabilities(task, last_operator) or None,
    )
    spec = with_mask_numbering(spec, loaded.checkpoint, options)
    return Source(model, spec, split.reference, graphs.serialise(head.graph) if head else None)


def _run(split: Split, output: str, names: list[str], normalised: NDArray[np.float32]) -> Outputs:
    """The whole model's outputs."""
    uses_ours = split.reference is None and output != OUTPUT
    function = getattr(split.model, output) if uses_ours else split.reference or split.model
    with torch.inference_mode():
        results = as_tuple(function(torch.from_numpy(normalised)))
    return {name: result.numpy() for name, result in zip(names, results, strict=True)}


def _read(given: str | os.PathLike[str], options: ExportOptions) -> Checkpoint:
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
        f"{text!r} is not a file, a folder, script.py:function, a Hugging Face id or a built-in "
        f"model. The built-in ones are {', '.join(CATALOGUE)}."
    )


def _architecture(
    checkpoint: Checkpoint,
    found: layouts.Translation,
    origin: str,
    metadata: Metadata,
    options: ExportOptions,
) -> ModelConfig:
    size, changes = input_size(options) or metadata.recipe.get("size"), metadata.changes
    tensors, family = with_three_channels(found.tensors), found.family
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
    if unknown := changes.keys() - {each.name for each in fields(config)}:
        raise InputError(
            f"The model was created with {', '.join(sorted(unknown))}, which vitforge cannot "
            "follow. If that leaves it a built-in model, say which with --arch."
        )
    return parse_architecture(describe(config) | changes | {"size": list(size or config.size)})
