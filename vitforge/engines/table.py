"""The table of backends. A new backend is a folder beside this file and one line here."""

from vitforge.engines.backend import Backend
from vitforge.engines.fused.cpu.backend import FusedCpu
from vitforge.engines.fused.gpu.backend import FusedGpu
from vitforge.engines.onnxruntime.backend import OnnxRuntimeCpu, OnnxRuntimeCuda
from vitforge.engines.openvino.backend import OpenVino
from vitforge.engines.tensorrt.backend import TensorRt, TensorRtRtx
from vitforge.errors import InputError

# Usually the fastest first: this order decides between engines that have not been timed.
BACKENDS: tuple[Backend, ...] = (
    TensorRt(),
    TensorRtRtx(),
    FusedGpu(),
    OnnxRuntimeCuda(),
    FusedCpu(),
    OpenVino(),
    OnnxRuntimeCpu(),
)
BACKEND_NAMES = tuple(dict.fromkeys(backend.name for backend in BACKENDS))


def find_backend(name: str, device: str) -> Backend:
    """The entry for `name` on the kind of device `device`, which is cpu or cuda."""
    for backend in BACKENDS:
        if (backend.name, backend.device) == (name, device):
            return backend
    raise InputError(f"There is no {name} backend on {device}.")
