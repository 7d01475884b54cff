"""The fused GPU kernels' entry in the table of backends."""

import os
import shutil
import sysconfig
from importlib import metadata
from pathlib import Path

from vitforge import __version__, host
from vitforge.bundle import Artifact, Bundle, Target
from vitforge.engines.backend import Backend, BuiltEngine
from vitforge.engines.cuda.driver import Gpu
from vitforge.engines.cuda.requirements import require_driver_for
from vitforge.engines.runner import Runner
from vitforge.errors import GpuSetupError, UnavailableError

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
        require_driver_for("torch", "gpu")
        _require_c_compiler()
        # The kernels are compiled from source on loading, so all three versions affect the results.
        version = f"{__version__} (torch {torch}, triton {triton})"
        return Target(self.name, self.device, gpu.name, version)

    def supports(self, bundle: Bundle) -> None:
        from vitforge.engines.fused.gpu.limits import require_supported, require_supported_model
        from vitforge.engines.fused.sources import read_program

        require_supported_model(bundle.model)
        require_supported(read_program(bundle))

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

    def also_reads(self, bundle: Bundle, engine: Artifact) -> tuple[Artifact, ...]:
        """An engine holds only tilings. The statistics say which layers run in 8 bits."""
        from vitforge.engines.fused.sources import sources_of

        statistics = bundle.manifest.find("statistics", engine.precision)
        return *sources_of(bundle, str(engine.precision)), *filter(None, [statistics])


def _require_packages() -> None:
    for package in ("torch", "triton"):
        host.require(package, _PURPOSE, host.install_extra("gpu"))


def _require_c_compiler() -> None:
    """Triton builds a small Python extension to launch its kernels, on the machine that runs them.

    These are the places where it looks for the compiler and for Python's headers.
    """
    stated = os.environ.get("CC")
    # Debian's system Python has a scheme of its own, which points away from its headers.
    scheme = sysconfig.get_default_scheme().replace("posix_local", "posix_prefix")
    if not any(map(shutil.which, [stated] if stated else ["gcc", "clang"])):
        lack = (
            f"CC names {stated}, which is not a program" if stated else "there is no gcc or clang"
        )
    elif not (header := Path(sysconfig.get_path("include", scheme), "Python.h")).exists():
        lack = f"there is no {header}"
    else:
        return
    raise GpuSetupError(
        f"{_PURPOSE} needs a C compiler and Python's headers, for Triton, but {lack}. "
        "On Debian or Ubuntu, run `apt-get install gcc libc6-dev python3-dev`."
    )
