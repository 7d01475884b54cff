"""The stock export in OpenVINO, set up as its guide advises: the fastest route without vitforge."""

import io
import threading
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from vitforge.data.preprocess import Preprocess
from vitforge.engines.openvino.runner import load_openvino


def compile_stock(path: Path, hint: str, precision: str | None = None) -> Any:
    """For one image, since static shapes are faster. By default it takes BF16 where it can."""
    core = load_openvino().Core()
    model = core.read_model(path)
    model.reshape([1, *(size.get_length() for size in list(model.input().partial_shape)[1:])])
    settings = {"INFERENCE_PRECISION_HINT": precision} if precision else {}
    return core.compile_model(model, "CPU", settings | {"PERFORMANCE_HINT": hint})


class JpegClassifier:
    """For a pool of threads: each decodes with Pillow, and has an inference request of its own."""

    def __init__(self, stock: Path, preprocess: Preprocess) -> None:
        self._compiled, self._preprocess = compile_stock(stock, "THROUGHPUT"), preprocess
        self._own = threading.local()

    def __call__(self, jpeg: bytes) -> dict[str, list[float]]:
        if not hasattr(self._own, "request"):
            self._own.request = self._compiled.create_infer_request()
        image = Image.open(io.BytesIO(jpeg))
        pixels = self._preprocess.fit_image(image if image.mode == "RGB" else image.convert("RGB"))
        self._own.request.start_async(pixels[None])
        self._own.request.wait()
        logits = self._own.request.get_output_tensor().data[0]
        weights, best = np.exp(logits - logits.max()), np.argsort(-logits)[:5]
        return {"indices": best.tolist(), "probabilities": (weights[best] / weights.sum()).tolist()}
