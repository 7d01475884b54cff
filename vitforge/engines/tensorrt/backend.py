"""The entries of TensorRT's two editions in the table of backends."""

from contextlib import closing
from typing import Any

from vitforge.bundle import Artifact, Bundle, Target
from vitforge.engines.backend import Backend, BuiltEngine
from vitforge.engines.cuda.driver import Gpu
from vitforge.engines.cuda.requirements import require_driver_for
from vitforge.engines.onnx_source import read_graph
from vitforge.engines.runner import Runner
from vitforge.engines.tensorrt.build import build_plan, stored_timing_cache
from vitforge.engines.tensorrt.library import load_tensorrt, load_tensorrt_rtx, version_of
from vitforge.engines.tensorrt.runner import open_tensorrt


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
        data = read_graph(bundle, graph)
        cache = stored_timing_cache(bundle, self.build_target(gpu_index))
        with closing(Gpu(gpu_index)) as gpu, gpu.current():
            return build_plan(self.library(), data, bundle.model, cache)

    def open(self, bundle: Bundle, engine: Artifact, gpu_index: int = 0) -> Runner:
        return open_tensorrt(self.library(), bundle.read(engine), Gpu(gpu_index), bundle.model)


class TensorRtRtx(TensorRt):
    """Compiles for the GPU on loading, so it builds without one and an engine fits any."""

    name = "tensorrt-rtx"

    def library(self) -> Any:
        return load_tensorrt_rtx()

    def build_target(self, gpu_index: int = 0) -> Target:
        return Target(self.name, self.device, version=version_of(self.library()))

    def build(self, bundle: Bundle, graph: Artifact, gpu_index: int = 0) -> BuiltEngine:
        return build_plan(self.library(), read_graph(bundle, graph), bundle.model)
