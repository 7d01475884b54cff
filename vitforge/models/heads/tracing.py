"""Export a user's head to ONNX, with the backbone's maps as its inputs.

The whole module is traced while its backbone's layers give those inputs in place of their own
results. Nothing then reads what the backbone computed, so that is dropped from the graph.
"""

import logging
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stderr
from dataclasses import dataclass
from io import StringIO
from typing import Any

import onnx_ir as ir
import torch
import torch.nn.functional as F
from onnx_ir.passes.common import ClearMetadataAndDocStringPass
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from vitforge import graphs, host
from vitforge.errors import InputError
from vitforge.models.heads.live import LiveModule
from vitforge.models.heads.taps import Site, Tap, feeding
from vitforge.models.ops import pooling_matrix
from vitforge.names import HEAD_PREFIX, NORMALISED, head_input_name

log = logging.getLogger(__name__)

# The size of these operators' results depends on the values that they are given.
_DATA_DEPENDENT = ("NonZero", "NonMaxSuppression", "Unique", "Compress")
_SHAPE_ONLY = ("Reshape", "Squeeze", "Unsqueeze", "Flatten", "Identity", "Cast", "Transpose")
_FIXED_SHAPES = (
    "An engine's shapes are fixed, so return the scores and boxes before any threshold or "
    "non-maximum suppression, and apply those to the engine's outputs. --output pyramid gives "
    "the backbone alone."
)


@dataclass(frozen=True)
class Head:
    """`inputs` are the maps that `graph` takes, with their shapes for one image.

    It also takes the normalised image, if the head reads that.
    """

    graph: ir.Model
    inputs: dict[str, tuple[int, ...]]

    def last_operator(self, output: str) -> str:
        """The ONNX operator that gives `output` its values, such as Softmax."""
        node = next(x for x in self.graph.graph.outputs if x.name == output).producer()
        while node is not None and node.op_type in (*_SHAPE_ONLY, "Resize"):
            node = graphs.operand(node, 0).producer()
        return node.op_type if node else ""


def trace_head(
    live: LiveModule,
    layers: Mapping[str, nn.Module],
    taps: Mapping[Site, Tap],
    example: Tensor,
    maps: Sequence[Tensor],
    outputs: Sequence[str],
) -> Head:
    host.require("onnxscript", "Exporting a model's own head", host.install_extra("cpu", "gpu"))
    log.info("Exporting the head of the %s", type(live.module).__name__)
    names = [head_input_name(stage) for stage in range(len(maps))]
    inputs = [x.contiguous() for x in (*maps, example)]
    batch = torch.export.Dim("batch")
    with _quietly(), _explained():
        program = torch.export.export(
            _Fed(live, lambda given: feeding(layers, taps, given)),
            (inputs,),
            dynamic_shapes=([{0: batch}] * len(inputs),),
            strict=False,
        )
        _drop_unread(program)
        exported = torch.onnx.export(
            program,
            input_names=[*names, NORMALISED],
            opset_version=graphs.OPSET,
            dynamo=True,
            verbose=False,
        )
    assert exported is not None
    model = exported.model
    _require_fixed_shapes(model.graph)
    _keep_read_inputs(model.graph, deepest=model.graph.inputs[len(maps) - 1])
    _rename(graphs.tidy(model), dict(zip(outputs, live.shapes.values(), strict=True)))
    # torch records each node's source file and line, which are the user's own business.
    ClearMetadataAndDocStringPass()(model)
    model.producer_name, model.producer_version = "vitforge", None
    kept = {value.name for value in model.graph.inputs}
    shapes = {name: tuple(x.shape[1:]) for name, x in zip(names, maps, strict=True) if name in kept}
    return Head(model, shapes)


class _Fed(nn.Module):
    def __init__(self, live: LiveModule, feed: Callable[[Sequence[Tensor]], Any]) -> None:
        super().__init__()
        self.live, self._feed = live, feed

    def forward(self, inputs: list[Tensor]) -> tuple[Tensor, ...]:
        *maps, images = inputs
        with self._feed(maps), _ExactPooling():
            return self.live(images.clone())


class _ExactPooling(TorchFunctionMode):
    """ONNX has no adaptive pooling. Where bins overlap, torch would write a gather for each."""

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is F.adaptive_avg_pool2d and args[0].ndim == 4:
            return _adaptive_avg_pool2d(*args, **(kwargs or {}))
        return func(*args, **(kwargs or {}))


def _adaptive_avg_pool2d(x: Tensor, output_size: Any) -> Tensor:
    wanted = (output_size,) * 2 if isinstance(output_size, int) else output_size
    sides = [(side, bins or side) for side, bins in zip(x.shape[2:], wanted, strict=True)]
    if all(side % bins == 0 for side, bins in sides):
        return F.adaptive_avg_pool2d(x, output_size)
    by_row, by_column = (_constant_pooling_matrix(side, bins) for side, bins in sides)
    return by_row @ x @ by_column.T


def _constant_pooling_matrix(side: int, bins: int) -> Tensor:
    return pooling_matrix(side, bins, torch.device("cpu")).float()


def _batched(shape: Sequence[Any]) -> ir.Shape:
    return ir.Shape(["batch", *shape])


def _drop_unread(program: torch.export.ExportedProgram) -> None:
    """torch keeps assertions about the backbone's tensors, and so the tensors that they read."""
    for node in list(program.graph.nodes):
        if "assert" in str(node.target) and not node.users:
            program.graph.erase_node(node)
    program.graph.eliminate_dead_code()
    program.graph_module.recompile()


def _require_fixed_shapes(graph: ir.Graph) -> None:
    for node in graph:
        has_branches = any(a.type == ir.AttributeType.GRAPH for a in node.attributes.values())
        if node.op_type in _DATA_DEPENDENT or has_branches:
            raise InputError(
                f"The head has a {node.op_type} step, so its shapes depend on the picture. "
                + _FIXED_SHAPES
            )


def _keep_read_inputs(graph: ir.Graph, deepest: ir.Value) -> None:
    """The last stage always stays, since an engine runs the whole backbone anyway."""
    for value in list(graph.inputs):
        for node in value.consumers():
            span = [node.attributes.get_int(end, 0) for end in ("start", "end")]
            if node.op_type == "Shape" and span == [0, 1]:  # any input gives the batch size
                node.replace_input_with(0, deepest)
        if value is not deepest and not value.uses():
            graph.inputs.remove(value)


def _rename(model: ir.Model, outputs: Mapping[str, tuple[int, ...]]) -> None:
    """Name everything apart from the backbone's graph, and the outputs as the bundle does."""
    graph = model.graph
    for value in list(graph.initializers.values()):
        value.name = HEAD_PREFIX + str(value.name).removeprefix("live.module.")
    for number, node in enumerate(graph):
        node.name = f"{HEAD_PREFIX}{number}/{node.op_type}"
        for position, value in enumerate(node.outputs):
            value.name = f"{node.name}:{position}"
    for position, (name, shape) in enumerate(outputs.items()):
        # One tensor may be two outputs, or be an input itself, so each output gets its own node.
        node = ir.node("Identity", [graph.outputs[position]], name=f"{HEAD_PREFIX}{name}")
        graph.append(node)
        graph.outputs[position] = output = node.outputs[0]
        output.name, output.dtype, output.shape = name, ir.DataType.FLOAT, _batched(shape)
    for value in graph.inputs:
        assert value.shape is not None
        value.shape = _batched(value.shape[1:])


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # this traces the user's code, which may raise anything
        cause: BaseException = error
        while cause.__cause__ is not None:
            cause = cause.__cause__
        reason = f"{type(cause).__name__}: {str(cause).strip().splitlines()[0][:300]}"
        if "DataDependent" in reason or "data-dependent" in str(cause):
            raise InputError(
                f"The head's shapes or branches depend on the picture ({reason}). {_FIXED_SHAPES}"
            ) from error
        raise InputError(
            f"torch cannot export the module for any batch size ({reason}). Its forward must use "
            "tensor operations only, with no loop over the images and no NumPy. --output pyramid "
            "gives the backbone alone."
        ) from error


@contextmanager
def _quietly() -> Iterator[None]:
    """The exporter warns about its own internals, and prints a partial graph when it fails."""
    before = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(), redirect_stderr(StringIO()):
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(before)
