"""Each way to run a bundle's model on the CPU, as a function from uint8 pixels to logits."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import torch
from onnxruntime.quantization import quantize_dynamic

import vitforge
from benchmarks import peers
from vitforge.bundle import Bundle
from vitforge.data.preprocess import Pixels
from vitforge.engines.openvino.runner import load_openvino
from vitforge.names import INPUT

Run = Callable[[Pixels], np.ndarray]
EAGER, OURS = "PyTorch eager", "vitforge"


def contenders(bundle: Bundle, work: Path) -> dict[str, Run]:
    stock, dynamic = (work / f"{bundle.path.name}.{kind}.onnx" for kind in ("stock", "dynamic"))
    graph = onnx.load_from_string(peers.stock_export(bundle, stock))
    del graph.graph.value_info[:]  # the quantiser transposes weights, then trips on their shapes
    quantize_dynamic(graph, dynamic, op_types_to_quantize=["MatMul", "Gemm"])
    model = peers.from_pixels(bundle).to(memory_format=torch.channels_last)
    torch.compiler.reset()  # past a few models, it would quietly stop compiling this class
    compiled = torch.compile(model, dynamic=False, options={"freezing": True})
    return {
        EAGER: in_torch(model),
        "torch.compile": in_torch(compiled),
        "ONNX Runtime FP32": in_onnxruntime(stock),
        "ONNX Runtime dynamic INT8": in_onnxruntime(dynamic),
        **in_openvino(stock, "f32"),
        **in_openvino(stock, None),
        **{
            f"{OURS} {precision.upper()}, {backend}": vitforge.load(
                bundle.path, precision, backend, "cpu"
            ).logits
            for backend in ("onnxruntime", "openvino")
            for precision in ("fp32", "int8")
        },
    }


def in_torch(model: Callable[[torch.Tensor], torch.Tensor]) -> Run:
    @torch.no_grad()
    def run(batch: Pixels) -> np.ndarray:
        return model(torch.from_numpy(batch)).numpy()

    return run


def in_onnxruntime(path: Path) -> Run:
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    return lambda batch: session.run(None, {INPUT: batch})[0]


def in_openvino(path: Path, precision: str | None) -> dict[str, Run]:
    """Left to itself, it takes BF16 where the CPU has it.

    As its guide advises, the shape is static; one image runs under the latency hint, and several
    run as parallel requests under the throughput hint.
    """
    openvino = load_openvino()
    core, settings = openvino.Core(), {"INFERENCE_PRECISION_HINT": precision} if precision else {}
    model = core.read_model(path)
    model.reshape([1, *(size.get_length() for size in list(model.input().partial_shape)[1:])])
    alone, together = (
        core.compile_model(model, "CPU", settings | {"PERFORMANCE_HINT": hint})
        for hint in ("LATENCY", "THROUGHPUT")
    )
    queue, rows = openvino.AsyncInferQueue(together), {}
    queue.set_callback(
        lambda request, row: rows.update({row: request.get_output_tensor().data.copy()})
    )

    def run(batch: Pixels) -> np.ndarray:
        if len(batch) == 1:
            return alone(batch)[0]
        for row in range(len(batch)):
            queue.start_async(batch[row : row + 1], row)
        queue.wait_all()
        return np.concatenate([rows[row] for row in range(len(batch))])

    used = alone.get_property("INFERENCE_PRECISION_HINT").get_type_name()
    return {f"OpenVINO {used.replace('f32', 'fp32').upper()}": run}
