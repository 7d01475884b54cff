"""The fused GPU kernels' entry in the table of backends."""

from importlib import metadata
from typing import Any

from vitforge import __version__, host
from vitforge.bundle import Artifact, Bundle, ModelSpec, Target
from vitforge.engines.backend import Backend, BuiltEngine
from vitforge.engines.cuda.driver import Gpu
from vitforge.engines.runner import Runner
from vitforge.errors import UnavailableError

_PURPOSE = "The fused backend"
_AMPERE = (8, 0)


class FusedGpu(Backend):
    name = "fused"
    device = "cuda"
    precisions = ("fp16", "fp8", "int8")

    def probe(self, gpu_index: int = 0) -> Target:
        gpu = Gpu(gpu_index)
        if gpu.capability < _AMPERE:
            raise UnavailableError(f"{_PURPOSE} needs an Ampere GPU or later, not {gpu.name}.")
        try:
            torch, triton = metadata.version("torch"), metadata.version("triton")
        except metadata.PackageNotFoundError as error:
            remedy = host.install_extra("gpu")
            raise UnavailableError(f"{_PURPOSE} needs {error.name}. {remedy}") from error
        # The kernels are compiled from source on loading, so all three versions affect the results.
        version = f"{__version__} (torch {torch}, triton {triton})"
        return Target(self.name, self.device, gpu.name, version)

    def supports(self, model: ModelSpec) -> None:
        if (model.input, model.output) != ("uint8", "logits"):
            raise UnavailableError(f"{_PURPOSE} takes uint8 and gives logits. Use another backend.")

    def build(self, bundle: Bundle, graph: Artifact, gpu_index: int = 0) -> BuiltEngine:
        return BuiltEngine(_kernels().build_engine(bundle, graph, gpu_index), "json")

    def open(self, bundle: Bundle, engine: Artifact, gpu_index: int = 0) -> Runner:
        return _kernels().open_engine(bundle, engine, gpu_index)


def _kernels() -> Any:
    """Imported by name: the kernels are built from the torch models, which are a higher layer."""
    return host.require("vitforge.kernels.backend", _PURPOSE, host.install_extra("gpu"))
