"""Run a head's convolution before the upsampling that precedes it, where that is less arithmetic.

Dense heads enlarge their coarse maps, concatenate them and convolve the result. Both steps are
linear, so each tap of the filter can be applied to the coarse map instead. The taps' results are
then enlarged, shifted and added up by two products with constant matrices, one for each axis.
The result is the same but for rounding, and UperNet's head does about half the multiply-adds.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from vitforge import graphs
from vitforge.engines.onnxruntime.runner import open_session, run_inputs

# The products that enlarge stay in float, where a multiply-add costs four 8-bit ones.
_FLOAT_COST = 4
# The new form moves more bytes, so it must cost no more than this share of the old.
_WORTHWHILE = 0.75

Matrix = NDArray[np.float32]


@dataclass(frozen=True)
class _Part:
    """One of the maps that a convolution reads, and its share of the filter: [O, C, ky, kx]."""

    value: ir.Value
    weight: Matrix


def convolve_before_upsampling(head: ir.Model) -> ir.Model:
    for conv in [node for node in head.graph if _is_plain_conv(node)]:
        parts = _parts(conv)
        if coarse := [part for part in parts if _is_cheaper_when_coarse(part)]:
            fine = [part for part in parts if all(part is not other for other in coarse)]
            graphs.replace_output(conv, _sum_of(conv, fine, _at_coarse_size(conv, coarse)))
    return graphs.tidy(head)


def _is_plain_conv(node: ir.Node) -> bool:
    """Whether it is a dense convolution over a map of known size, which it keeps."""
    if node.op_type != "Conv" or node.attributes.get_int("group", 1) != 1:
        return False
    x, *parameters = filter(None, node.inputs)
    return (
        all(value.const_value is not None for value in parameters)
        and x.dtype == ir.DataType.FLOAT
        and node.attributes.get_string("auto_pad", "NOTSET") == "NOTSET"
        and set(node.attributes.get_ints("strides", [1])) == {1}
        and len(_sizes(x)) == 3
        and _sizes(x)[1:] == _sizes(node.outputs[0])[1:]
    )


def _sizes(value: ir.Value) -> tuple[int, ...]:
    """Its shape after the batch; empty unless all of that is known."""
    sizes = tuple(value.shape or ())[1:]
    known = tuple(size for size in sizes if isinstance(size, int))
    return known if known == sizes else ()


def _parts(conv: ir.Node) -> list[_Part]:
    x, weight = graphs.operand(conv, 0), graphs.array_of(conv, 1)
    source, values = x.producer(), [x]
    if source and source.op_type == "Concat" and source.attributes.get_int("axis") in (1, -3):
        values = list(filter(None, source.inputs))
    if not all(map(_sizes, values)):
        return []
    ends = np.cumsum([_sizes(value)[0] for value in values])
    return list(map(_Part, values, np.split(weight, ends[:-1], axis=1)))


def _is_cheaper_when_coarse(part: _Part) -> bool:
    resize = part.value.producer()
    if resize is None or resize.op_type != "Resize" or "axes" in resize.attributes:
        return False
    coarse, (_, height, width) = _sizes(graphs.operand(resize, 0)), _sizes(part.value)
    if not coarse:
        return False
    (channels, rows, columns), (taps_y, taps_x) = coarse, part.weight.shape[2:]
    # These are multiply-adds for each output channel.
    per_place = channels * taps_y * taps_x
    enlarging = taps_y * rows * width * (taps_x * columns + height)
    cost = per_place * rows * columns + _FLOAT_COST * enlarging
    return bool(cost <= _WORTHWHILE * per_place * height * width)


def _at_coarse_size(conv: ir.Node, parts: list[_Part]) -> ir.Value:
    """The convolution of these parts, with no bias: [B, O, H, W]. Channels are last in between."""
    outputs, height, width = _sizes(conv.outputs[0])
    dilations = conv.attributes.get_ints("dilations", [1, 1])
    pads = conv.attributes.get_ints("pads", [0, 0])
    strips, by_rows = [], []
    for number, part in enumerate(parts):
        resize = part.value.producer()
        assert resize is not None
        x = graphs.operand(resize, 0)
        (channels, rows, columns), (taps_y, taps_x) = _sizes(x), part.weight.shape[2:]
        down, across = _enlarging_matrices(resize)
        by_rows += _shifted(down, taps_y, dilations[0], pads[0])
        by_columns = np.stack(_shifted(across, taps_x, dilations[1], pads[1]), -1)  # [W, w, kx]
        x = _step(conv, f"{number}", (rows, columns, channels), "Transpose", x, perm=[0, 2, 3, 1])
        for tap in range(taps_y):
            tag = f"{number}.{tap}"
            weight = part.weight[:, :, tap].transpose(1, 2, 0).reshape(channels, -1)  # [C, kx·O]
            y = _step(conv, tag, (rows, columns, taps_x * outputs), "MatMul", x, weight)
            y = _reshaped(conv, tag, y, (rows, columns * taps_x, outputs))
            matrix = by_columns.reshape(width, -1)
            strips.append(_step(conv, f"{tag}.across", (rows, width, outputs), "MatMul", matrix, y))
    by_row = np.concatenate(by_rows, axis=1)  # [H, the rows of every strip]
    count = by_row.shape[1]
    y = _step(conv, "strips", (count, width, outputs), "Concat", *strips, axis=1)
    y = _reshaped(conv, "strips", y, (count, width * outputs))
    y = _step(conv, "down", (height, width * outputs), "MatMul", by_row, y)
    y = _reshaped(conv, "down", y, (height, width, outputs))
    return _step(conv, "down", (outputs, height, width), "Transpose", y, perm=[0, 3, 1, 2])


def _sum_of(conv: ir.Node, fine: list[_Part], coarse: ir.Value) -> ir.Value:
    """Add the bias, and the convolution of the parts that stay at the full size."""
    sizes, bias = _sizes(coarse), list(filter(None, conv.inputs[2:]))
    if fine:
        weight, x = np.concatenate([part.weight for part in fine], axis=1), fine[0].value
        if len(fine) > 1:
            maps = (part.value for part in fine)
            x = _step(conv, "fine", (weight.shape[1], *sizes[1:]), "Concat", *maps, axis=1)
        attributes = {name: attribute.value for name, attribute in conv.attributes.items()}
        rest = _step(conv, "fine", sizes, "Conv", x, weight, *bias, **attributes)
        return _step(conv, "", sizes, "Add", rest, coarse)
    if bias:
        return _step(conv, "", sizes, "Add", coarse, graphs.array_of(conv, 2)[:, None, None])
    return coarse


def _enlarging_matrices(resize: ir.Node) -> tuple[Matrix, Matrix]:
    """[H, h] and [W, w], found by resizing maps that each have one row or one column of ones.

    That follows every mode and coordinate convention of Resize without restating any.
    """
    _, rows, columns = _sizes(graphs.operand(resize, 0))
    lines = np.zeros((1, rows + columns, rows, columns), np.float32)
    lines[0, :rows], lines[0, rows:] = np.eye(rows)[:, :, None], np.eye(columns)[:, None, :]
    x = ir.val("lines", ir.DataType.FLOAT, ir.Shape(lines.shape))
    graph = ir.Graph([x], [], nodes=[], opset_imports={"": graphs.OPSET}, name="resize")
    if len(resize.inputs) > 3:
        sizes = np.array([*lines.shape[:2], *_sizes(resize.outputs[0])[1:]])
        inputs = [x, None, None, graphs.constant(graph, "sizes", sizes)]
    else:
        inputs = [x, None, graphs.constant(graph, "scales", graphs.array_of(resize, 2))]
    graph.append(node := ir.Node("", "Resize", inputs, resize.attributes.values()))
    graph.outputs.extend(node.outputs)
    session = open_session(graphs.serialise(ir.Model(graph, ir_version=9)), threads=1)
    ((enlarged,),) = run_inputs(session, {"lines": lines}).values()
    return enlarged[:rows, :, 0].T, enlarged[rows:, 0, :].T


def _shifted(matrix: Matrix, taps: int, dilation: int, pad: int) -> list[Matrix]:
    """The rows of `matrix` that each tap reads, with zeros where it reads the padding."""
    padded = np.pad(matrix, ((pad, (taps - 1) * dilation - pad), (0, 0)))
    return [padded[tap * dilation :][: len(matrix)] for tap in range(taps)]


def _reshaped(conv: ir.Node, tag: str, x: ir.Value, sizes: tuple[int, ...]) -> ir.Value:
    return _step(conv, tag, sizes, "Reshape", x, np.array([-1, *sizes]))


def _step(
    conv: ir.Node, tag: str, sizes: tuple[int, ...], op: str, *inputs: Any, **attributes: Any
) -> ir.Value:
    """A new node whose result is typed and shaped, as calibration and the FP16 pass need."""
    value = graphs.insert_before(conv, op, *inputs, tag=tag, **attributes)
    value.dtype, value.shape = ir.DataType.FLOAT, ir.Shape(["batch", *sizes])
    return value
