"""An engine of a bundle, paired with the device that will run it."""

from dataclasses import dataclass

from vitforge import host
from vitforge.bundle import Artifact, Bundle, Target
from vitforge.engines.runner import Runner
from vitforge.engines.table import find_backend


@dataclass(frozen=True)
class Engine:
    """A bundle's engine together with the device here that can run it."""

    artifact: Artifact
    here: Target
    gpu_index: int = 0

    @property
    def precision(self) -> str:
        return str(self.artifact.precision)

    @property
    def name(self) -> str:
        return engine_name(self.artifact)

    def open(self, bundle: Bundle) -> Runner:
        """Load it, with no self-check."""
        backend = find_backend(self.here.backend, self.here.device)
        return backend.open(bundle, self.artifact, self.gpu_index)


def engine_name(artifact: Artifact) -> str:
    assert artifact.target is not None
    return f"{artifact.target.backend} {artifact.target.device} {artifact.precision}"


def machine_name(here: Target) -> str:
    """The hardware as a timing names it."""
    return str(here.hardware) if here.device == "cuda" else host.cpu_description()
