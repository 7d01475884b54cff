"""Join a backbone's graph to that of the model's own head, and part them again.

A head reads the backbone's outputs by their names. See names.HEAD_PREFIX for the head's own.
"""

from collections.abc import Iterable

import onnx_ir as ir

from vitforge import graphs


def joined(backbone: ir.Model, head: ir.Model) -> ir.Model:
    """`backbone` gains all of `head`, and gives the head's outputs in place of its own.

    An input of the head that the backbone neither takes nor gives becomes a new input.
    """
    graph, other = backbone.graph, head.graph
    given = {value.name: value for value in (*graph.inputs, *graph.outputs)}
    inputs, outputs = list(other.inputs), list(other.outputs)
    nodes, weights = list(other), list(other.initializers.values())
    for held in (other.inputs, other.outputs, other.initializers, graph.outputs):
        held.clear()
    other.remove(nodes)
    graph.extend(nodes)
    graph.outputs.extend(outputs)
    for weight in weights:
        graph.register_initializer(weight)
    for value in inputs:
        if value.name in given:
            value.replace_all_uses_with(given[value.name])
        else:
            graph.inputs.append(value)
    backbone.opset_imports.update(head.opset_imports)
    return backbone


def without_head(model: ir.Model, head_inputs: Iterable[str]) -> ir.Model:
    """The backbone of a joined graph, giving those of `head_inputs` that the head reads."""
    graph = model.graph
    values = {value.name: value for node in graph for value in node.outputs}
    graph.outputs.clear()
    graph.outputs.extend(values[name] for name in head_inputs if name in values)
    return graphs.tidy(model)
