"""Record a model's forward pass as an ONNX graph.

The model runs once. A call that does not depend on the input is simply evaluated, so bias tables,
masks and pooling matrices arrive as constants; any other call must have a lowering. That gives a
graph with no shape arithmetic, the same on every torch version, in about the time of one forward.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from vitforge.export.lowering import LOWERINGS
from vitforge.graphs import OPSET, constant, tidy
from vitforge.models.pixels import as_tuple
from vitforge.names import INPUT, OUTPUT


def trace(model: nn.Module, example: Tensor, outputs: Iterable[str] = (OUTPUT,)) -> ir.Model:
    """The graph of `model` from INPUT (shaped as `example`, any batch) to `outputs`.

    Nodes are named `<module path>/<op type>`.
    """
    recorder = _Recorder(example)
    with ExitStack() as hooks, torch.no_grad():
        for name, module in model.named_modules():
            hooks.enter_context(module.register_forward_pre_hook(partial(recorder.enter, name)))
            hooks.enter_context(module.register_forward_hook(recorder.leave))
        with recorder:
            result = model(example)
    for name, tensor in zip(outputs, as_tuple(result), strict=True):
        output = recorder.value(tensor)
        output.name, output.dtype = name, ir.DataType.FLOAT
        output.shape = ir.Shape(["batch", *tensor.shape[1:]])
        recorder.graph.outputs.append(output)
    # IR version 9 is the newest that TensorRT 10.0 reads, and the oldest that holds opset 20.
    return tidy(ir.Model(recorder.graph, ir_version=9, producer_name="vitforge"))


class _Recorder(TorchFunctionMode):
    def __init__(self, example: Tensor) -> None:
        super().__init__()
        shape = ir.Shape(["batch", *example.shape[1:]])
        source = ir.val(INPUT, ir.DataType.from_numpy(example.numpy().dtype), shape)
        self.graph = ir.Graph([source], [], nodes=[], opset_imports={"": OPSET}, name="vitforge")
        # Each tensor is held beside its value, or Python would hand its id to another.
        self._traced: dict[int, tuple[Tensor, ir.Value]] = {id(example): (example, source)}
        self._scopes: list[str] = []
        self._uses: Counter[str] = Counter()

    def enter(self, name: str, *_: Any) -> None:
        self._scopes.append(name.partition(".")[2] or "model")

    def leave(self, *_: Any) -> None:
        self._scopes.pop()

    def value(self, tensor: Tensor) -> ir.Value:
        return self._traced[id(tensor)][1]

    def emit(self, op: str, *inputs: Any, outputs: int = 1, **attributes: Any) -> Any:
        """Append a node. Inputs are values, traced tensors or constants; None is left out."""
        name = f"{self._scopes[-1]}/{op}"
        self._uses[name] += 1
        if self._uses[name] > 1:
            name += f"_{self._uses[name]}"
        given = [x for x in inputs if x is not None]
        values = [self._operand(x, f"{name}.{position}") for position, x in enumerate(given)]
        node = ir.node(op, values, attributes, num_outputs=outputs, name=name)
        for position, output in enumerate(node.outputs):
            output.name = f"{name}:{position}"
        self.graph.append(node)
        return node.outputs[0] if outputs == 1 else node.outputs

    def _operand(self, operand: Any, name: str) -> ir.Value:
        if isinstance(operand, ir.Value):
            return operand
        if id(operand) in self._traced:
            return self.value(operand)
        array = operand.detach().numpy() if isinstance(operand, Tensor) else np.asarray(operand)
        return constant(self.graph, name, array)

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if not self._depends_on_input([*args, *kwargs.values()]) or _is_shape_query(func, result):
            return result
        name = func.__name__
        if name == "linear" and self._depends_on_input([*args[1:2], kwargs.get("weight")]):
            name = "linear with a computed weight"
        if name not in LOWERINGS:
            raise NotImplementedError(f"{self._scopes[-1]} calls {name}: no lowering")
        lowered = LOWERINGS[name](self.emit, *args, **kwargs)
        values = lowered if isinstance(result, tuple) else (lowered,)
        for tensor, value in zip(as_tuple(result), values, strict=True):
            self._traced[id(tensor)] = (tensor, self._operand(value, ""))
        return result

    def _depends_on_input(self, argument: Any) -> bool:
        """Calls such as torch.cat take their tensors in a list."""
        if isinstance(argument, list | tuple):
            return any(map(self._depends_on_input, argument))
        return id(argument) in self._traced


def _is_shape_query(func: Callable[..., Any], result: Any) -> bool:
    """Whether a call reads no values. One that does, such as item(), must not become a constant."""
    if func.__name__ == "__get__":  # a property, such as shape or dtype
        return not isinstance(result, Tensor)
    return func.__name__ in ("size", "dim", "is_floating_point")
