"""Names that graphs, bundles and commands share."""

from typing import Literal, get_args

INPUT = "images"
OUTPUT = "logits"

Input = Literal["uint8", "float"]
Output = Literal["logits", "embedding", "pyramid"]

Precision = Literal["fp32", "fp16", "int8", "fp8"]
PRECISIONS: tuple[Precision, ...] = get_args(Precision)
CALIBRATED = ("int8", "fp8")
# FP8 runs only on Ada, Hopper and later, so it is made on request.
DEFAULT_PRECISIONS = ("fp32", "fp16", "int8")

Backend = Literal["onnxruntime", "tensorrt", "tensorrt-rtx", "fused", "openvino"]
BACKENDS: tuple[Backend, ...] = get_args(Backend)
