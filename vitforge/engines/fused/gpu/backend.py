"""The fused GPU kernels' entry in the table of backends."""

from importlib import metadata

from vitforge import __version__, host
from vitforge.bundle import Artifact, Bundle, Target
from vitforge.engines.backend import Backend, BuiltEngine
from vitforge.engines.cuda.driver import Gpu
from vitforge.engines.runner import Runner
from vitforge.errors import UnavailableError, UnsupportedError

_PURPOSE = "The fused GPU backend"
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

    def supports(self, bundle: Bundle) -> None:
        if (bundle.model.input, bundle.model.output) != ("uint8", "logits"):
            raise UnsupportedError(f"{_PURPOSE} takes uint8 and gives logits. Use another backend.")

    def build(self, bundle: Bundle, graph: Artifact, gpu_index: int = 0) -> BuiltEngine:
        _require_packages()
        from vitforge.engines.fused.gpu.runner import build_engine
        from vitforge.engines.fused.sources import sources_of

        data = build_engine(bundle, graph, gpu_index)
        return BuiltEngine(data, "json", sources_of(bundle, str(graph.precision)))

    def open(self, bundle: Bundle, engine: Artifact, gpu_index: int = 0) -> Runner:
        _require_packages()
        from vitforge.engines.fused.gpu.runner import open_engine

        return open_engine(bundle, engine, gpu_index)


def _require_packages() -> None:
    for package in ("torch", "triton"):
        host.require(package, _PURPOSE, host.install_extra("gpu"))
