"""Which backends can run on this machine, and opening an engine in one."""

import re
from dataclasses import dataclass
from importlib import metadata
from typing import Any, Literal

from vitforge import __version__, host
from vitforge.bundle import Artifact, Bundle, Target
from vitforge.engines.cuda.driver import Gpu
from vitforge.engines.onnxruntime.runner import CudaRunner, load_onnxruntime, open_on_cpu
from vitforge.engines.openvino.runner import open_openvino, openvino_version
from vitforge.engines.runner import Runner
from vitforge.engines.tensorrt.library import load_tensorrt, version_of
from vitforge.engines.tensorrt.runner import open_tensorrt
from vitforge.errors import InputError, UnavailableError
from vitforge.names import BACKENDS
from vitforge.precisions import PRECISIONS

DeviceKind = Literal["cpu", "cuda"]

# Each backend on each kind of device, with its precisions. Usually the fastest first, which is
# the order that decides between engines that have not been timed.
PLACES: dict[tuple[str, DeviceKind], tuple[str, ...]] = {
    ("tensorrt", "cuda"): ("fp16", "fp8", "int8", "fp32"),
    ("tensorrt-rtx", "cuda"): ("fp16", "fp8", "int8", "fp32"),
    ("fused", "cuda"): ("fp16", "fp8", "int8"),
    ("onnxruntime", "cuda"): ("fp16", "fp32"),
    ("openvino", "cpu"): ("int8", "fp32"),
    ("onnxruntime", "cpu"): ("int8", "fp32"),
}


@dataclass(frozen=True)
class Request:
    """What the user asked for. None leaves that part open."""

    precision: str | None = None
    backend: str | None = None
    device: str | None = None

    def __post_init__(self) -> None:
        for name, allowed in (("precision", PRECISIONS), ("backend", BACKENDS)):
            if getattr(self, name) not in (None, *allowed):
                raise InputError(
                    f"{getattr(self, name)!r} is not a {name}. Use one of {', '.join(allowed)}."
                )
        if self.device is not None and not re.fullmatch(r"cpu|cuda(:\d{1,4})?", self.device):
            raise InputError(f"{self.device!r} is not a device. Use cpu, cuda or cuda:N.")
        if not self.places():
            offered = "; ".join(f"{b} on {d}: {', '.join(p)}" for (b, d), p in PLACES.items())
            raise InputError(f"There is no such engine as {self}. There are {offered}.")

    @classmethod
    def for_each_device(
        cls, precision: str | None, backend: str | None, devices: str | None
    ) -> list["Request"]:
        """`devices` may list GPUs, as `cuda:0,1` or `cuda:0,cuda:1`."""
        if not re.fullmatch(r"cuda:\d+(, ?(cuda:)?\d+)+", devices or ""):
            return [cls(precision, backend, devices)]
        indices = dict.fromkeys(map(int, re.findall(r"\d+", devices or "")))
        return [cls(precision, backend, f"cuda:{index}") for index in indices]

    @property
    def gpu_index(self) -> int:
        return int((self.device or "").partition(":")[2] or 0)

    def places(self) -> list[tuple[str, DeviceKind]]:
        return [
            (backend, kind)
            for (backend, kind), precisions in PLACES.items()
            if self.backend in (None, backend)
            and (self.device or kind).startswith(kind)
            and self.precision in (None, *precisions)
        ]

    def __str__(self) -> str:
        parts = (self.precision, self.backend, self.device and f"on {self.device}")
        return " ".join(filter(None, parts))


def target_here(backend: str, kind: DeviceKind, gpu_index: int = 0) -> Target:
    """This machine as `backend` would run on it. Raises UnavailableError if it cannot."""
    if backend == "fused":
        gpu = Gpu(gpu_index)
        return Target(backend, kind, gpu.name, _fused_version(gpu))
    hardware = host.cpu_kind() if kind == "cpu" else Gpu(gpu_index).name
    if backend == "onnxruntime":
        return Target(backend, kind, hardware, load_onnxruntime(kind).__version__)
    if backend == "openvino":
        return Target(backend, kind, hardware, openvino_version())
    return Target(backend, kind, hardware, version_of(load_tensorrt(backend)))


def survey(
    places: list[tuple[str, DeviceKind]], gpu_index: int
) -> dict[tuple[str, DeviceKind], Target | UnavailableError]:
    """For each place, its target here or the reason that it cannot run."""
    found: dict[tuple[str, DeviceKind], Target | UnavailableError] = {}
    for place in places:
        try:
            found[place] = target_here(*place, gpu_index)
        except UnavailableError as error:
            found[place] = error
    return found


def open_runner(bundle: Bundle, engine: Artifact, here: Target, gpu_index: int) -> Runner:
    if here.backend == "fused":
        return load_fused().open_engine(bundle, engine, gpu_index)
    data = bundle.read(engine)
    if here.backend == "openvino":
        return open_openvino(data, bundle.model)
    if here.device == "cpu":
        return open_on_cpu(data, bundle.model)
    if here.backend == "onnxruntime":
        return CudaRunner(data, Gpu(gpu_index), bundle.model)
    return open_tensorrt(load_tensorrt(here.backend), data, Gpu(gpu_index), bundle.model)


def load_fused() -> Any:
    """By name, because it is the one backend that imports torch."""
    return host.require("vitforge.kernels.backend", "The fused backend", host.install_extra("gpu"))


def _fused_version(gpu: Gpu) -> str:
    """Its kernels are compiled from source on loading, so all three packages make the engine."""
    if gpu.capability < (8, 0):
        raise UnavailableError(f"The fused backend needs an Ampere GPU or later, not {gpu.name}.")
    try:
        torch, triton = metadata.version("torch"), metadata.version("triton")
    except metadata.PackageNotFoundError as error:
        raise UnavailableError(
            f"The fused backend needs {error.name}. {host.install_extra('gpu')}"
        ) from error
    return f"{__version__} (torch {torch}, triton {triton})"
