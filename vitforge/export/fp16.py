"""Type a graph as FP16. A strongly typed TensorRT network takes its precision from nowhere else."""

import onnx_ir as ir

from vitforge import graphs
from vitforge.export.cffn_convs import cffn_as_convolutions
from vitforge.export.window_rows import windows_by_position

FLOAT, HALF = ir.DataType.FLOAT, ir.DataType.FLOAT16


def to_fp16(model: ir.Model) -> ir.Model:
    """Make a backbone's FP32 graph into the one that TensorRT builds, in place.

    A float graph is first laid out as suits TensorRT. One with 8-bit layers keeps its layout,
    because the CPU engines are made from it too.
    """
    if not graphs.eight_bit_products(model.graph):
        windows_by_position(model.graph)
        cffn_as_convolutions(model.graph)
    return retype(graphs.tidy(model))


def retype(model: ir.Model) -> ir.Model:
    """Retype an FP32 graph in place, but for its norms, 8-bit products and outputs.

    A variance overflows FP16 once values pass 256. `stash_type` asks for FP32 statistics, but in
    a strongly typed network a norm computes in its input's type, so the casts are written out.

    TensorRT writes an 8-bit product's sums in the product's type, and scales them only in the next
    kernel. Five products of the largest INT8 codes already pass FP16's limit. The bias stays in
    FP32 as well, since it cancels the zero point and can reach thousands.
    """
    graph = model.graph
    kept = {node for node in graph if _is_norm(node)}
    for product in graphs.eight_bit_products(graph):
        kept |= {*product.predecessors(), product, graphs.sole_reader(product)}
    graphs.convert_weights(graph, FLOAT, HALF, keep={x for node in kept for x in node.inputs})
    for node in list(graph):
        if node.op_type == "Cast":
            node.attributes["to"] = ir.AttrInt64("to", HALF.value)
        for position, value in enumerate(node.inputs):
            source = value.producer() if value else None
            is_float = source is not None and source.op_type != "QuantizeLinear"
            if value and is_float and (source in kept) != (node in kept):
                to = FLOAT if node in kept else HALF
                cast = graphs.insert_before(node, "Cast", value, tag=str(position), to=to.value)
                node.replace_input_with(position, cast)

    for position, result in enumerate(list(graph.outputs)):
        name, result.name, result.type = result.name, f"{result.name}.inner", None
        cast_back = ir.node("Cast", [result], {"to": FLOAT.value}, name=f"{name}/Cast")
        graph.append(cast_back)
        graph.outputs[position] = output = cast_back.outputs[0]
        output.name, output.dtype, output.shape, result.shape = name, FLOAT, result.shape, None
    return model


def _is_norm(node: ir.Node) -> bool:
    """LayerNorm, or a step of `x / max(ReduceL2(x), eps)`, whose eps would be zero in FP16."""
    if node.op_type in ("Max", "Div"):
        return any(s.op_type in ("ReduceL2", "Max") and _is_norm(s) for s in node.predecessors())
    return node.op_type in ("LayerNormalization", "ReduceL2")
