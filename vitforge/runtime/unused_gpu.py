"""Why a machine's GPU is not running a bundle."""

from dataclasses import dataclass, replace

from vitforge import host
from vitforge.bundle import Bundle, Target
from vitforge.engines.cuda.driver import Gpu
from vitforge.engines.request import Request, survey
from vitforge.errors import GpuSetupError, UnavailableError
from vitforge.runtime.selection import runnable_engines


@dataclass(frozen=True)
class UnusedGpu:
    """`has_backend` says that a backend for it is installed, so the user meant it to be used."""

    reason: str
    has_backend: bool


def find_unused_gpu(bundle: Bundle, request: Request) -> UnusedGpu | None:
    """Call it when the engine chosen for `request` is on the CPU.

    It is None if there is no GPU, if the request rules the GPU out, or if a GPU engine passed
    parity and was only slower.
    """
    if not any(backend.device == "cuda" for backend in request.backends()):
        return None
    try:
        name = Gpu(request.gpu_index).name
    except UnavailableError as error:
        if not host.has_nvidia_gpu():
            return None
        return _unused("This machine's NVIDIA GPU", [str(error)], isinstance(error, GpuSetupError))

    on_gpu = replace(request, device=f"cuda:{request.gpu_index}")
    engines, manifest = runnable_engines(bundle, on_gpu), bundle.manifest
    verdicts = {engine.name: manifest.verdict(engine.artifact, engine.here) for engine in engines}
    if "pass" in verdicts.values():
        return None
    found = survey(on_gpu.backends(), request.gpu_index).values()
    reasons = [str(here) for here in found if isinstance(here, GpuSetupError)]
    if verdicts:
        states = "; ".join(f"{each}: {v or 'not checked'}" for each, v in verdicts.items())
        reasons.append(f"No engine has passed parity on it ({states}).")
    elif backends := [here.backend for here in found if isinstance(here, Target)]:
        reasons.append(
            f"No engine has been built for it by {' or '.join(backends)}: "
            f"{bundle.command('deploy', '--eval', 'DIR')} builds one, or says why it cannot."
        )
    return _unused(f"The {name}", reasons or [str(here) for here in found], bool(reasons))


def _unused(gpu: str, reasons: list[str], has_backend: bool) -> UnusedGpu:
    why = " ".join(dict.fromkeys(reasons))
    return UnusedGpu(f"{gpu} is not used. {why} To choose the CPU, give --device cpu.", has_backend)
