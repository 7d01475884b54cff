"""A bundle's graph in each precision: the backbone's, joined to the model's own head if any."""

import onnx_ir as ir
import torch
from torch import nn

from vitforge import graphs
from vitforge.bundle import ModelSpec
from vitforge.engines.head_graphs import joined
from vitforge.export.fp16 import to_fp16
from vitforge.export.head_fp16 import head_to_fp16
from vitforge.export.tracing import trace
from vitforge.export.upsampled_convs import convolve_before_upsampling
from vitforge.models.pixels import PixelModel
from vitforge.names import HEAD_PREFIX, NORMALISED


def trace_backbone(folded: PixelModel, spec: ModelSpec) -> ir.Model:
    return trace(folded, _example(spec), spec.backbone_shapes)


def standalone_head(head: bytes, spec: ModelSpec) -> bytes:
    """The head as a bundle holds it. It reads the engine's input for the normalised image."""
    model = convolve_before_upsampling(graphs.parse(head))
    if all(value.name != NORMALISED for value in model.graph.inputs):
        return graphs.serialise(model)
    recipe = spec.preprocess
    normalising = PixelModel(nn.Identity(), recipe.mean, recipe.std, input=spec.input)
    first = trace(normalising, _example(spec), [NORMALISED])
    for value in list(first.graph.initializers.values()):
        value.name = f"{HEAD_PREFIX}{value.name}"
    own_nodes, whole = list(first.graph), joined(first, model)
    for node in own_nodes:
        node.name = f"{HEAD_PREFIX}{node.name}"
        node.outputs[0].name = f"{node.name}:0"
    return graphs.serialise(whole)


def as_one(backbone: ir.Model, head: ir.Model | None) -> bytes:
    return graphs.serialise(joined(backbone, head) if head else backbone)


def in_fp16(backbone: ir.Model, head: ir.Model | None) -> bytes:
    """Either may already hold 8-bit layers."""
    return as_one(to_fp16(backbone), head and head_to_fp16(head))


def _example(spec: ModelSpec) -> torch.Tensor:
    return torch.zeros(spec.input_shape(1), dtype=getattr(torch, spec.input_dtype.name))
