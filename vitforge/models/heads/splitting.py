"""Split a live module into our model of its backbone and, if it has one of its own, its head."""

import logging
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from vitforge.data.preprocess import Preprocess
from vitforge.data.probes import make_probes
from vitforge.errors import InputError, WrongResultError
from vitforge.models.base import Model, ModelConfig
from vitforge.models.family import Tensors
from vitforge.models.heads.before_backbone import with_live_input
from vitforge.models.heads.live import LiveModule
from vitforge.models.heads.taps import backbone_layers, find_taps, is_close
from vitforge.models.heads.tracing import Head, trace_head
from vitforge.models.loading import weights
from vitforge.models.loading.accounting import unused_tensors, without_records
from vitforge.models.loading.layouts import Translation
from vitforge.models.loading.linear_heads import with_linear_head
from vitforge.names import OUTPUT

log = logging.getLogger(__name__)

# torch.export would take a batch of one for a constant.
_EXAMPLES = 2


@dataclass(frozen=True)
class Split:
    """`reference` is the module, if it gives the bundle's outputs. `shapes` are a `head`'s."""

    model: Model
    channels: int
    reference: LiveModule | None = None
    head: Head | None = None
    shapes: dict[str, tuple[int, ...]] | None = None


@torch.no_grad()
def split_module(
    module: nn.Module,
    found: Translation,
    config: ModelConfig,
    output: str,
    needs_main_output: bool,
) -> Split:
    """`found` holds the module's tensors. `needs_main_output` says that a task will read one."""
    tensors, others = _candidates(found, config, output)
    pixels = make_probes(config.size, _EXAMPLES)
    example = torch.from_numpy(Preprocess(config.size, config.size).normalise(pixels))
    live = LiveModule(module, example)
    tensors = with_live_input(tensors, live, example)
    model = weights.fill(tensors, config)
    gives = _plain_output(live, model, example)
    if gives == output:
        return Split(model, live.channels, live)
    if gives and output != OUTPUT:  # their answer is ours, so our earlier layers' must be too
        return Split(model, live.channels)
    if gives:
        raise InputError(
            "The module has no head, so there are no logits. For a backbone, use --output "
            "embedding or --output pyramid."
        )

    maps, layers = model.pyramid(example), backbone_layers(live.module, others)
    taps = find_taps(live, layers, example, maps)
    missing = [stage for stage in range(len(maps)) if all(t.stage != stage for t in taps.values())]
    gives_maps = all(_is_a_map(result, maps) for result in live.example_outputs)
    wants_backbone = output == "pyramid" or (output == "embedding" and gives_maps)
    if missing and (wants_backbone or len(missing) == len(maps)):
        raise WrongResultError(
            f"The module's stage {missing[0] + 1} differs from that of vitforge's {model.family} "
            "with the same weights, so nothing was written. If its layers were changed, "
            "describe it with a vitforge.models config. If it pads or normalises its input, do "
            "that outside it."
        )
    if wants_backbone:
        if not gives_maps:
            log.warning("The pyramid is the backbone's alone. It leaves out the module's head.")
        return Split(model, live.channels)
    if missing:
        log.warning(
            "The module's stage %d is not a standard one, so from there on it is exported as part "
            "of the head, which is slower.",
            missing[0] + 1,
        )
    shapes = _named_for_bundle(live.shapes, output, needs_main_output)
    head = trace_head(live, layers, taps, example, maps, list(shapes))
    backbone = {
        name: x for name, x in tensors.items() if not name.startswith(model.head_name + ".")
    }
    return Split(weights.fill(backbone, config), live.channels, live, head, shapes)


def _candidates(found: Translation, config: ModelConfig, output: str) -> tuple[Tensors, list[str]]:
    """The backbone's tensors, with a linear head's if there seems to be one; the others' names."""
    head, width = found.family.model.head_name, weights.embedding_width(config)
    headless = {n: x for n, x in found.tensors.items() if not n.startswith(f"{head}.")}
    used = weights.names_held(headless, config)
    unused = unused_tensors(found, used)
    # For an embedding, a linear layer that the user added is a projection, and must not be dropped.
    if output != "embedding":
        found = with_linear_head(found, without_records(unused, found.prefix), width)
    weight, bias = (found.tensors.get(f"{head}.{part}") for part in ("weight", "bias"))
    if weight is not None and bias is not None and weight.shape == (*bias.shape, width):
        used |= {f"{head}.weight", f"{head}.bias"}
    return {name: x for name, x in found.tensors.items() if name in used}, list(unused)


def _plain_output(live: LiveModule, model: Model, example: Tensor) -> str | None:
    """Which of our model's outputs is all that the module returns, if any."""
    if len(live.example_outputs) != 1 or not model.has_embedding:
        return None
    (theirs,), embedding = live.example_outputs, model.embedding(example)
    if model.num_classes and is_close(theirs, model.get_classifier()(embedding)):
        return OUTPUT
    return "embedding" if is_close(theirs, embedding) else None


def _is_a_map(result: Tensor, maps: tuple[Tensor, ...]) -> bool:
    return any(is_close(result, x) or is_close(result, x.permute(0, 2, 3, 1)) for x in maps)


def _named_for_bundle(
    shapes: dict[str, tuple[int, ...]], output: str, needs_main_output: bool
) -> dict[str, tuple[int, ...]]:
    """A task reads the output called `output`. Unless one has that name, it is the first."""
    if output in shapes or not (needs_main_output or list(shapes) == ["output"]):
        return shapes
    (_, first), *rest = shapes.items()
    return {output: first, **dict(rest)}
