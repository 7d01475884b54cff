"""Write a model as a fused program: its family's walk, and then the outputs that were asked for."""

import torch
from torch import nn

from vitforge.engines.fused.program import Head, MapOutput, Program, Step
from vitforge.models import steps
from vitforge.models.base import Model
from vitforge.models.catalogue import family_of
from vitforge.models.pixels import PixelModel


def write_program(folded: PixelModel) -> Program:
    model = folded.model
    assert isinstance(model, Model)
    names = {module: name for name, module in model.named_modules()}
    backbone = family_of(model.config).walk(model, names)
    found: list[Step] = []
    for number, stage in enumerate(backbone.stages):
        found += stage
        if folded.output == "pyramid" and (folded.stages is None or number in folded.stages):
            found.append(MapOutput(backbone.map_norms.get(number)))
    if folded.output == "embedding":
        found += [*backbone.before_pooling, Head(None)]
    elif folded.output == "logits":
        classifier = model.get_classifier()
        assert isinstance(classifier, nn.Linear)
        found += [*backbone.before_pooling, Head(steps.linear(classifier, names, torch.float32))]
    colours = steps.array(torch.stack([folded.offset.flatten(), folded.gain.flatten()]))
    return Program(model.config.size, colours, backbone.image_padding, backbone.stem, tuple(found))
