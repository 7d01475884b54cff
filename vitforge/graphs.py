"""Reading, writing and editing ONNX graphs, for the stages that rewrite them."""

from collections.abc import Container
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from numpy.typing import NDArray
from onnx_ir.passes.common import RemoveUnusedNodesPass

from vitforge.errors import BundleError, InputError
from vitforge.names import HEAD_PREFIX

OPSET = 20
MAX_BYTES = 2_100_000_000  # protobuf's limit, less room for the nodes


def parse(data: bytes) -> ir.Model:
    model = ir.from_proto(onnx.load_model_from_string(data))
    for name, value in model.graph.initializers.items():
        if isinstance(value.const_value, ir.ExternalTensor):
            raise BundleError(
                f"The graph takes {name!r} from the side file {value.const_value.location!r}, but "
                "a bundle's graphs hold their own weights. Run `vitforge export` again."
            )
    return model


def serialise(model: ir.Model) -> bytes:
    weights = (value.const_value for value in model.graph.initializers.values())
    if (size := sum(tensor.nbytes for tensor in weights if tensor is not None)) > MAX_BYTES:
        raise InputError(
            f"The graph's weights and window masks take {size / 1e9:.1f} GB, and an ONNX file "
            f"holds {MAX_BYTES / 1e9:.1f}. Use a smaller --size."
        )
    return ir.to_proto(model).SerializeToString(deterministic=True)


def tidy(model: ir.Model) -> ir.Model:
    """Drop the nodes and weights that nothing reads."""
    return RemoveUnusedNodesPass()(model).model


def constant(graph: ir.Graph, name: str, array: NDArray[Any] | np.generic) -> ir.Value:
    value = ir.val(name, const_value=ir.tensor(np.asarray(array), name=name))
    graph.register_initializer(value)
    return value


def operand(node: ir.Node, position: int) -> ir.Value:
    value = node.inputs[position]
    assert value is not None
    return value


def array_of(node: ir.Node, position: int) -> NDArray[Any]:
    """The data of a node's constant input."""
    tensor = operand(node, position).const_value
    assert tensor is not None
    return tensor.numpy()


def set_array(node: ir.Node, position: int, array: NDArray[Any]) -> None:
    """Replace the data of a node's constant input."""
    value = operand(node, position)
    value.const_value = ir.tensor(array, name=value.name)


def source_of(node: ir.Node, position: int = 0) -> ir.Node:
    """The node that computes one of `node`'s inputs."""
    producer = operand(node, position).producer()
    assert producer is not None
    return producer


def sole_reader(node: ir.Node) -> ir.Node:
    (reader,) = node.outputs[0].consumers()
    return reader


def insert_before(
    anchor: ir.Node,
    op: str,
    *inputs: ir.Value | NDArray[Any] | np.generic,
    tag: str = "",
    domain: str = "",
    **attributes: Any,
) -> ir.Value:
    """Put a node named `<anchor>/<tag><op>` ahead of `anchor`. Arrays become initializers."""
    graph, name = anchor.graph, f"{anchor.name}/{tag}{op}"
    assert isinstance(graph, ir.Graph)
    values = [
        x if isinstance(x, ir.Value) else constant(graph, f"{name}.{position}", x)
        for position, x in enumerate(inputs)
    ]
    node = ir.node(op, values, attributes, domain=domain, name=name)
    node.outputs[0].name = f"{name}:0"
    graph.insert_before(anchor, node)
    return node.outputs[0]


def replace_output(node: ir.Node, value: ir.Value) -> None:
    """Make every reader of `node`'s output read `value`; `tidy` then drops the node."""
    node.outputs[0].replace_all_uses_with(value)


def is_head(node: ir.Node) -> bool:
    """A model's own head may hold anything, so the passes for our backbones skip its nodes."""
    return (node.name or "").startswith(HEAD_PREFIX)


def backbone_nodes(graph: ir.Graph, op_type: str | None = None) -> list[ir.Node]:
    """A list, so that the graph can be edited while it is walked."""
    return [node for node in graph if not is_head(node) and op_type in (None, node.op_type)]


def follow(value: ir.Value, *op_types: str, past: Container[str] = ()) -> list[ir.Node]:
    """The chain of nodes of `op_types` that starts at `value`, stepping over the types in `past`.

    It is empty if the graph goes another way, or if anything else reads a value along it.
    """
    chain: list[ir.Node] = []
    while len(chain) < len(op_types):
        if len(value.uses()) != 1 or value.is_graph_output():
            return []
        (node,) = value.consumers()
        if node.op_type == op_types[len(chain)] and not is_head(node):
            chain.append(node)
        elif node.op_type not in past or is_head(node):
            return []
        value = node.outputs[0]
    return chain


def convert_weights(
    graph: ir.Graph, before: ir.DataType, after: ir.DataType, keep: Container[ir.Value | None] = ()
) -> None:
    """Retype the initializers of type `before`, other than those in `keep`."""
    for value in graph.initializers.values():
        tensor = value.const_value
        if tensor is not None and tensor.dtype == before and value not in keep:
            value.const_value = ir.tensor(tensor.numpy().astype(after.numpy()), name=value.name)
            value.dtype = after


def eight_bit_products(graph: ir.Graph) -> list[ir.Node]:
    """The backbone's MatMuls whose operands are both dequantised."""
    return [
        node
        for node in backbone_nodes(graph, "MatMul")
        if [source.op_type for source in node.predecessors()] == ["DequantizeLinear"] * 2
    ]


def can_overflow(graph: ir.Graph) -> bool:
    """Whether an 8-bit product is typed FP16, as 0.1.0 wrote them. Its scales give it its type."""
    scales = (array_of(source_of(product), 1) for product in eight_bit_products(graph))
    return any(scale.dtype == np.float16 for scale in scales)


def widen(graph: ir.Graph) -> None:
    """Type the backbone of an FP16 graph as FP32, with no casts but its input's."""
    head_weights = {value for node in graph if is_head(node) for value in node.inputs}
    convert_weights(graph, ir.DataType.FLOAT16, ir.DataType.FLOAT, keep=head_weights)
    for cast in backbone_nodes(graph, "Cast"):
        before, after = operand(cast, 0), cast.outputs[0]
        if before.is_graph_input():
            cast.attributes["to"] = ir.AttrInt64("to", ir.DataType.FLOAT.value)
            continue
        if after.is_graph_output():
            graph.outputs[graph.outputs.index(after)] = before
            before.name, before.type, before.shape = after.name, after.type, after.shape
        replace_output(cast, before)
        graph.remove(cast, safe=True)
