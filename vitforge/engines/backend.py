"""What vitforge needs from a backend. `table.py` lists the implementations."""

from dataclasses import dataclass
from typing import Literal, Protocol

from vitforge.bundle import Artifact, Bundle, Target
from vitforge.engines.runner import Runner

DeviceKind = Literal["cpu", "cuda"]


@dataclass(frozen=True)
class BuiltEngine:
    """An engine that is not yet in the bundle.

    `data` is the engine's file, or None if the backend runs the graph's own file unchanged.
    `sources` are the artifacts besides the graph that it was made from: replacing one voids it.
    `tuning` is a cache that the bundle keeps for the next build for the same target.
    """

    data: bytes | None
    suffix: str
    sources: tuple[Artifact, ...] = ()
    tuning: bytes | None = None


class Backend(Protocol):
    """One backend on one kind of device. Subclass it to inherit the default methods.

    Every command imports every backend's module, so import heavy packages (onnx, torch, the
    backend's own library) inside the methods. CPU backends ignore `gpu_index`. A GPU backend
    is pickled, since `supports`, `build` and `open` are called in a process of their own.
    """

    name: str
    device: DeviceKind
    # Usually the fastest first: this order decides between engines that have not been timed.
    precisions: tuple[str, ...]

    def probe(self, gpu_index: int = 0) -> Target:
        """The hardware and version that would run an engine here. Results are recorded under it.

        Raises UnavailableError, with the remedy, if the backend cannot run on this machine.
        """

    def precisions_on(self, gpu_index: int = 0) -> tuple[str, ...]:
        """Those of `precisions` that it can build for this machine's GPU."""
        return self.precisions

    def supports(self, bundle: Bundle) -> None:
        """Raise UnsupportedError, with the reason, if the backend cannot take this bundle's model.

        It is called before each `build`. A build then says so and goes on, and fails only if no
        backend that was asked for is left.
        """
        return

    def build_target(self, gpu_index: int = 0) -> Target:
        """Where an engine built here is valid: by default, on this hardware and version only.

        Raises UnavailableError if no engine can be built on this machine.
        """
        return self.probe(gpu_index)

    def build(self, bundle: Bundle, graph: Artifact, gpu_index: int = 0) -> BuiltEngine:
        """Make the engine for `graph`'s precision, from any of the bundle's artifacts.

        An EngineError or UnavailableError is reported, and the other engines are still built.
        """

    def open(self, bundle: Bundle, engine: Artifact, gpu_index: int = 0) -> Runner:
        """Load one of this backend's engines. The runner must not read the bundle again."""

    def also_reads(self, bundle: Bundle, engine: Artifact) -> tuple[Artifact, ...]:
        """The artifacts besides `engine` that `open` needs, which a packed bundle must hold."""
        return ()


class PortableBackend(Backend, Protocol):
    """A backend whose engines are valid on any hardware and under any version, as ONNX is."""

    def build_target(self, gpu_index: int = 0) -> Target:
        self.probe(gpu_index)
        return Target(self.name, self.device)
