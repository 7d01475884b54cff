"""Names that graphs, bundles and commands share."""

from typing import Literal, get_args

INPUT = "images"
OUTPUT = "logits"

Input = Literal["uint8", "float"]
Output = Literal["logits", "embedding", "pyramid"]


Backend = Literal["onnxruntime", "tensorrt", "tensorrt-rtx", "fused", "openvino"]
BACKENDS: tuple[Backend, ...] = get_args(Backend)
