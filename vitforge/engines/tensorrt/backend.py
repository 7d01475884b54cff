"""The entries of TensorRT's two editions in the table of backends."""

from contextlib import closing
from dataclasses import replace
from typing import Any

from vitforge.bundle import Artifact, Bundle, Target
from vitforge.engines.backend import Backend, BuiltEngine
from vitforge.engines.cuda.driver import Gpu
from vitforge.engines.cuda.requirements import require_driver_for
from vitforge.engines.runner import Runner
from vitforge.engines.tensorrt.build import build_plan, read_safe_graph, stored_timing_cache
from vitforge.engines.tensorrt.library import load_tensorrt, load_tensorrt_rtx, version_of
from vitforge.engines.tensorrt.runner import open_tensorrt
from vitforge.errors import UnavailableError

_TURING = (7, 5)


class TensorRt(Backend):
    """Times kernels on the GPU while it builds, so an engine fits one GPU model and one version."""

    name = "tensorrt"
    device = "cuda"
    precisions = ("fp16", "fp8", "int8", "fp32")

    def library(self) -> Any:
        return load_tensorrt()

    def probe(self, gpu_index: int = 0) -> Target:
        gpu = Gpu(gpu_index)
        require_driver_for(self.name, f"gpu,{self.name}")
        return Target(self.name, self.device, gpu.name, version_of(self.library()))

    def build(self, bundle: Bundle, graph: Artifact, gpu_index: int = 0) -> BuiltEngine:
        data = read_safe_graph(bundle, graph)
        cache = stored_timing_cache(bundle, self.build_target(gpu_index))
        with closing(Gpu(gpu_index)) as gpu, gpu.current():
            return build_plan(self.library(), data, bundle.model, cache)

    def open(self, bundle: Bundle, engine: Artifact, gpu_index: int = 0) -> Runner:
        return open_tensorrt(self.library(), bundle.read(engine), Gpu(gpu_index), bundle.model)


class TensorRtRtx(TensorRt):
    """Compiles for the GPU on loading, so it builds without one, for Ampere and later GPUs.

    Turing GPUs, such as the T4, need an engine of their own. Their version is marked `+sm75`, so
    that neither kind of engine is loaded on the other kind of GPU.
    """

    name = "tensorrt-rtx"

    def library(self) -> Any:
        return load_tensorrt_rtx()

    def probe(self, gpu_index: int = 0) -> Target:
        return replace(super().probe(gpu_index), version=self._version(gpu_index))

    def precisions_on(self, gpu_index: int = 0) -> tuple[str, ...]:
        """For Turing it has no FP32 product, and our 8-bit products are typed FP32 too."""
        return ("fp16",) if _is_turing(gpu_index) else self.precisions

    def build_target(self, gpu_index: int = 0) -> Target:
        return Target(self.name, self.device, version=self._version(gpu_index))

    def build(self, bundle: Bundle, graph: Artifact, gpu_index: int = 0) -> BuiltEngine:
        data = read_safe_graph(bundle, graph)
        return build_plan(self.library(), data, bundle.model, for_turing=_is_turing(gpu_index))

    def _version(self, gpu_index: int) -> str:
        return version_of(self.library()) + ("+sm75" if _is_turing(gpu_index) else "")


def _is_turing(gpu_index: int) -> bool:
    try:
        return Gpu(gpu_index).capability == _TURING
    except UnavailableError:
        return False
