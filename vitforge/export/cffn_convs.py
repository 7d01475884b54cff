"""Write the linear layers around a CFFN's depthwise convolution as 1x1 convolutions.

Between a product and a convolution, TensorRT copies the hidden map, the largest tensor in a block.
Between convolutions it does not, and it fuses the biases, a ReLU and the residual into them.
"""

import numpy as np
import onnx_ir as ir

from vitforge import graphs

_THERE_AND_BACK = _CHANNELS_FIRST, _CHANNELS_LAST = (0, 3, 1, 2), (0, 2, 3, 1)


def cffn_as_convolutions(graph: ir.Graph) -> None:
    """Rewrite each `x + fc2(activation(conv(fc1(...))))` of an FP32 graph, in place."""
    for fc1 in graphs.backbone_nodes(graph, "MatMul"):
        chain = graphs.follow(
            fc1.outputs[0],
            *("Add", "Transpose", "Conv", "Transpose", "MatMul", "Add", "Add"),
            past=("Relu", "Gelu"),
        )
        if not chain:
            continue
        bias1, into_conv, _, out_of_conv, fc2, bias2, residual = chain
        is_linear = all(graphs.operand(n, 1).is_initializer() for n in (fc1, bias1, fc2, bias2))
        if not is_linear or (_order(into_conv), _order(out_of_conv)) != _THERE_AND_BACK:
            continue

        x = graphs.insert_before(fc1, "Transpose", graphs.operand(fc1, 0), perm=_CHANNELS_FIRST)
        graphs.replace_output(bias1, _pointwise(fc1, bias1, x))
        for transpose in (into_conv, out_of_conv):
            graphs.replace_output(transpose, graphs.operand(transpose, 0))
        branch = _pointwise(fc2, bias2, graphs.operand(fc2, 0))

        skip = graphs.operand(residual, 1 - residual.inputs.index(bias2.outputs[0]))
        skip = graphs.insert_before(residual, "Transpose", skip, tag="Skip", perm=_CHANNELS_FIRST)
        total = graphs.insert_before(residual, "Add", skip, branch)
        for reader in residual.outputs[0].consumers():
            # The next block's convolution takes the sum as it is, or TensorRT would write it twice.
            if reader.op_type == "Transpose" and _order(reader) == _CHANNELS_FIRST:
                graphs.replace_output(reader, total)
        graphs.replace_output(
            residual, graphs.insert_before(residual, "Transpose", total, perm=_CHANNELS_LAST)
        )


def _order(transpose: ir.Node) -> tuple[int, ...]:
    return tuple(transpose.attributes["perm"].as_ints())


def _pointwise(product: ir.Node, add_bias: ir.Node, x: ir.Value) -> ir.Value:
    weight = np.ascontiguousarray(graphs.array_of(product, 1).T)[:, :, None, None]
    bias = graphs.operand(add_bias, 1)
    return graphs.insert_before(product, "Conv", x, weight, bias, kernel_shape=(1, 1))
