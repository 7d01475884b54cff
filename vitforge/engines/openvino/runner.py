"""Run an ONNX graph in OpenVINO on the CPU.

It fuses the element-wise work around each product, which ONNX Runtime runs pass by pass.
"""

import os
import queue
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from importlib import metadata
from typing import Any

from numpy.typing import NDArray

from vitforge import host
from vitforge.bundle import ModelSpec
from vitforge.engines.streams import StreamRunner
from vitforge.errors import EngineError, UnavailableError
from vitforge.outputs import Outputs, join_batches

# Importing openvino sends telemetry to Intel. This is the first release that can opt out of it.
_OLDEST = (2026, 5)
_PURPOSE = "The openvino backend"
# The bytes with which an ONNX weight names a side file. OpenVINO would look for that file in the
# working folder.
_SIDE_FILE = b"\x0a\x08location\x12"


def openvino_version() -> str:
    """Read from the package's metadata, without importing it."""
    remedy = host.install_extra("openvino")
    for package in ("openvino", "openvino-telemetry"):
        try:
            found = metadata.version(package)
        except metadata.PackageNotFoundError as error:
            raise UnavailableError(f"{_PURPOSE} needs {package}. {remedy}") from error
        if tuple(map(int, found.split(".")[:2])) < _OLDEST:
            raise UnavailableError(f"{package} {found} is too old. {remedy}")
    return metadata.version("openvino")


def load_openvino() -> Any:
    os.environ.setdefault("OPENVINO_TELEMETRY_OPTOUT", "1")
    return host.require("openvino", _PURPOSE, host.install_extra("openvino"))


def open_openvino(graph: bytes, model: ModelSpec) -> StreamRunner:
    if _SIDE_FILE in graph:
        raise EngineError("The graph keeps weights in side files, as ours never do. Export again.")
    return StreamRunner(partial(_Session, load_openvino(), graph, model), model)


class _Session:
    """Compiled for one image, since static shapes are what let it fuse."""

    def __init__(self, openvino: Any, graph: bytes, model: ModelSpec, threads: int) -> None:
        streams = host.core_count() if threads == 1 else 1
        settings = {
            # Left to itself it takes BF16 where the CPU has it, which doubles the INT8 error.
            "INFERENCE_PRECISION_HINT": "f32",
            "NUM_STREAMS": streams,
            "INFERENCE_NUM_THREADS": streams * threads,
            "ENABLE_CPU_PINNING": False,  # decoding shares these cores
        }
        with _explained("load"):
            network = (core := openvino.Core()).read_model(model=graph)
            network.reshape(list(model.input_shape(1)))
            self._compiled = core.compile_model(network, "CPU", settings)
        self._outputs = list(model.output_shapes)
        self._idle: queue.SimpleQueue[Any] = queue.SimpleQueue()

    def __call__(self, images: NDArray[Any]) -> Outputs:
        with _explained("run"):
            try:
                request = self._idle.get_nowait()
            except queue.Empty:
                request = self._compiled.create_infer_request()
            results = [request.infer(image[None]) for image in images]
        self._idle.put(request)
        return join_batches({name: x[name] for name in self._outputs} for x in results)


@contextmanager
def _explained(action: str) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise EngineError(f"OpenVINO could not {action} the graph: {error}") from error
