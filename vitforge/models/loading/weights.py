"""Load tensors with timm's names into a model, refusing any that do not fit it exactly."""

import logging
from dataclasses import replace

import torch
from torch import Tensor

from vitforge.errors import InputError
from vitforge.models.base import Model, ModelConfig
from vitforge.models.catalogue import family_of
from vitforge.models.family import Family

log = logging.getLogger(__name__)


def fill(tensors: dict[str, Tensor], config: ModelConfig) -> Model:
    """The model of `config` holding `tensors`, with as many classes as their head has."""
    model, adapted = _meta_model(tensors, config)
    if fault := _mismatch(model, adapted):
        raise InputError(f"The checkpoint does not fit this {model.family} model: {fault}.")
    weights = {name: t.detach().to("cpu", torch.float32, copy=True) for name, t in adapted.items()}
    for name, tensor in weights.items():
        if not tensor.isfinite().all():
            raise InputError(
                f"{name} holds NaN or infinity: training diverged. Use an earlier save."
            )
    model.load_state_dict(weights, assign=True)
    return model.eval()


def names_held(tensors: dict[str, Tensor], config: ModelConfig) -> set[str]:
    """The names of the tensors that `fill` has a place for."""
    return set(_meta_model(tensors, config)[0].state_dict())


def embedding_width(config: ModelConfig) -> int:
    with torch.device("meta"):
        head = family_of(config).model(replace(config, num_classes=1)).get_classifier()
    assert isinstance(head, torch.nn.Linear)
    return head.in_features


def recognise(tensors: dict[str, Tensor], family: Family) -> str:
    """The one variant with these tensors' shapes, where shapes do not give the whole config."""
    distances, faults = {}, {}
    for name, variant in family.variants.items():
        model, adapted = _meta_model(tensors, variant.config)
        # Tensors that no variant has a place for say nothing about which one this is.
        held = model.state_dict()
        parts = {key.partition(".")[0] for key in held} - {model.head_name}
        adapted = {k: t for k, t in adapted.items() if k in held or k.partition(".")[0] in parts}
        distances[name] = len(_shapes(model.state_dict()) ^ _shapes(adapted))
        faults[name] = _mismatch(model, adapted)
    nearest = min(distances, key=distances.__getitem__)
    fitting = [name for name, fault in faults.items() if fault is None]
    if not fitting:
        raise InputError(
            f"The checkpoint is none of the built-in models. The nearest is {nearest}, but "
            f"{faults[nearest]}. Save a custom model with vitforge.models.save_checkpoint."
        )
    if len(fitting) > 1:
        raise InputError(f"The checkpoint fits {' and '.join(fitting)}. Say which with --arch.")
    log.warning(
        "The checkpoint names no architecture, and its shapes show neither heads nor activation. "
        "Taking those of %s, the only built-in model of these shapes; --arch changes that.",
        nearest,
    )
    return nearest


def _meta_model(tensors: dict[str, Tensor], config: ModelConfig) -> tuple[Model, dict[str, Tensor]]:
    """The model with parameters that have no storage, and `tensors` in the shapes that it holds."""
    model_type = family_of(config).model
    head = tensors.get(f"{model_type.head_name}.weight")
    config = config.with_outputs_of(tensors)
    with torch.device("meta"):
        model = model_type(replace(config, num_classes=0 if head is None else len(head)))
    return model, model.adapt_weights(tensors)


def _shapes(tensors: dict[str, Tensor]) -> set[tuple[str, torch.Size]]:
    return {(name, tensor.shape) for name, tensor in tensors.items()}


def _mismatch(model: Model, tensors: dict[str, Tensor]) -> str | None:
    wanted = model.state_dict()
    for name, tensor in wanted.items():
        if name not in tensors:
            return f"{name} is missing"
        if tensors[name].shape != tensor.shape:
            return f"{name} is {list(tensors[name].shape)}, not {list(tensor.shape)}"
    return next((f"it has no place for {name}" for name in tensors if name not in wanted), None)
