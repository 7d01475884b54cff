"""Each way to run a bundle's model on the CPU, as a function from uint8 pixels to logits."""

import re
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import torch
from torch import nn

import vitforge
from benchmarks import peers
from benchmarks.openvino_peer import compile_stock
from vitforge.bundle import Bundle
from vitforge.data.preprocess import Pixels
from vitforge.engines.onnxruntime.runner import load_onnxruntime
from vitforge.engines.openvino.runner import load_openvino
from vitforge.names import INPUT

Run = Callable[[Pixels], np.ndarray]
EAGER, DYNAMIC, OURS = "PyTorch eager", "ONNX Runtime dynamic INT8", "vitforge"
OUR_ENGINES = (
    *(("fp32", "onnxruntime"), ("int8", "onnxruntime"), ("fp32", "openvino"), ("int8", "openvino")),
    ("int8", "fused"),
)


def contenders(bundle: Bundle, plain: nn.Module, work: Path, only: str = "") -> dict[str, Run]:
    """Those whose names match `only`, and `plain` in PyTorch, which is the reference."""
    stock, dynamic = (work / f"{bundle.path.name}.{kind}.onnx" for kind in ("stock", "dynamic"))
    graph = onnx.load_from_string(peers.stock_export(bundle, stock, plain=plain))
    model = peers.from_pixels(bundle, plain=plain).to(memory_format=torch.channels_last)

    def compiled() -> Run:
        torch.compiler.reset()  # past a few models, it would quietly stop compiling this class
        return in_torch(torch.compile(model, dynamic=False, options={"freezing": True}))

    def quantised() -> Run:
        load_onnxruntime()  # with its telemetry off
        from onnxruntime.quantization import quantize_dynamic

        del graph.graph.value_info[
            :
        ]  # the quantiser transposes weights, then trips on their shapes
        quantize_dynamic(graph, dynamic, op_types_to_quantize=["MatMul", "Gemm"])
        return in_onnxruntime(dynamic)

    def ours(precision: str, backend: str) -> Run:
        return vitforge.load(bundle.path, precision, backend, "cpu").logits

    usual = load_openvino().Core().get_property("CPU", "INFERENCE_PRECISION_HINT").get_type_name()
    makers = {
        "torch.compile": compiled,
        "ONNX Runtime FP32": partial(in_onnxruntime, stock),
        DYNAMIC: quantised,
        **{
            f"OpenVINO {p.replace('f32', 'fp32').upper()}": partial(in_openvino, stock, p)
            for p in ("f32", usual)
        },
        **{
            f"{OURS} {p.upper()}, {backend}": partial(ours, p, backend)
            for p, backend in OUR_ENGINES
        },
    }
    return {EAGER: in_torch(model)} | {
        n: make() for n, make in makers.items() if re.search(only, n)
    }


def in_torch(model: Callable[[torch.Tensor], torch.Tensor]) -> Run:
    @torch.no_grad()
    def run(batch: Pixels) -> np.ndarray:
        return model(torch.from_numpy(batch)).numpy()

    return run


def in_onnxruntime(path: Path) -> Run:
    session = load_onnxruntime().InferenceSession(path, providers=["CPUExecutionProvider"])
    return lambda batch: session.run(None, {INPUT: batch})[0]


def in_openvino(path: Path, precision: str) -> Run:
    """One image runs under the latency hint, and several as parallel requests."""
    alone, together = (compile_stock(path, hint, precision) for hint in ("LATENCY", "THROUGHPUT"))
    queue, rows = load_openvino().AsyncInferQueue(together), {}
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

    return run
