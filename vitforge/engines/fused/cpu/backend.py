"""The fused CPU kernels' entry in the table of backends."""

from vitforge import __version__, host
from vitforge.bundle import Artifact, Bundle, Target
from vitforge.engines.backend import BuiltEngine, PortableBackend
from vitforge.engines.runner import Runner


class FusedCpu(PortableBackend):
    """An engine is the bundle's program with its layers in 8 bits, and runs on any CPU."""

    name = "fused"
    device = "cpu"
    precisions = ("int8",)

    def probe(self, gpu_index: int = 0) -> Target:
        numba = host.require("numba", "The fused CPU backend", host.install_extra("runtime-cpu"))
        from vitforge.engines.fused.cpu.isa import instruction_set

        # The kernels are compiled from source on this machine, so all three affect the results.
        version = f"{__version__} (numba {numba.__version__}, {instruction_set().name})"
        return Target(self.name, self.device, host.cpu_kind(), version)

    def supports(self, bundle: Bundle) -> None:
        from vitforge.engines.fused.cpu.limits import require_supported
        from vitforge.engines.fused.sources import read_program

        require_supported(read_program(bundle))

    def build(self, bundle: Bundle, graph: Artifact, gpu_index: int = 0) -> BuiltEngine:
        from vitforge.engines.fused.program_file import serialise_program
        from vitforge.engines.fused.sources import program_for, sources_of

        precision = str(graph.precision)
        program, sources = (
            program_for(bundle, precision, on_gpu=False),
            sources_of(bundle, precision),
        )
        if not bundle.model.head_inputs:
            return BuiltEngine(serialise_program(program), "safetensors", sources)
        head = bundle.require("head", precision)
        data = serialise_program(program, bundle.read(head))
        return BuiltEngine(data, "safetensors", (*sources, head))

    def open(self, bundle: Bundle, engine: Artifact, gpu_index: int = 0) -> Runner:
        from vitforge.engines.fused.cpu.runner import open_program
        from vitforge.engines.fused.program_file import head_in, parse_program

        data, model = bundle.read(engine), bundle.model
        program = parse_program(data, model)
        return open_program(program, model, head_in(data) if model.head_inputs else None)
