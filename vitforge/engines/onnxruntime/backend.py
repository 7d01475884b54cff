"""ONNX Runtime's entries in the table of backends."""

from collections.abc import Iterable

from vitforge import host
from vitforge.bundle import Artifact, Bundle, Target
from vitforge.engines.backend import BuiltEngine, PortableBackend
from vitforge.engines.cuda.driver import Gpu
from vitforge.engines.cuda.requirements import require_driver_for
from vitforge.engines.onnx_source import read_graph
from vitforge.engines.onnxruntime.runner import CudaRunner, load_onnxruntime, open_on_cpu
from vitforge.engines.runner import Runner
from vitforge.precisions import INT8


class OnnxRuntimeCpu(PortableBackend):
    name = "onnxruntime"
    device = "cpu"
    precisions = ("int8", "fp32")

    def probe(self, gpu_index: int = 0) -> Target:
        return Target(self.name, self.device, host.cpu_kind(), load_onnxruntime().__version__)

    def build(self, bundle: Bundle, graph: Artifact, gpu_index: int = 0) -> BuiltEngine:
        from vitforge.engines.onnxruntime.build import int8_engine

        data = read_graph(bundle, graph)
        if graph.precision != INT8.name:
            return BuiltEngine(None, "onnx")
        if not (head_inputs := bundle.model.head_inputs):
            return BuiltEngine(int8_engine(data), "onnx")
        head = bundle.require("head", INT8.name)
        return BuiltEngine(_with_cpu_head(data, head_inputs, bundle.read(head)), "onnx", (head,))

    def open(self, bundle: Bundle, engine: Artifact, gpu_index: int = 0) -> Runner:
        return open_on_cpu(bundle.read(engine), bundle.model)


class OnnxRuntimeCuda(PortableBackend):
    name = "onnxruntime"
    device = "cuda"
    precisions = ("fp16", "fp32")

    def probe(self, gpu_index: int = 0) -> Target:
        gpu = Gpu(gpu_index)
        require_driver_for("onnxruntime-gpu", "gpu", "runtime-gpu")
        return Target(self.name, self.device, gpu.name, load_onnxruntime("cuda").__version__)

    def build(self, bundle: Bundle, graph: Artifact, gpu_index: int = 0) -> BuiltEngine:
        read_graph(bundle, graph)  # only to check it: the graph runs unchanged
        return BuiltEngine(None, "onnx")

    def open(self, bundle: Bundle, engine: Artifact, gpu_index: int = 0) -> Runner:
        return CudaRunner(bundle.read(engine), Gpu(gpu_index), bundle.model)


def _with_cpu_head(graph: bytes, head_inputs: Iterable[str], head: bytes) -> bytes:
    from vitforge import graphs
    from vitforge.engines.head_graphs import joined, without_head
    from vitforge.engines.onnxruntime.build import int8_engine

    backbone = int8_engine(graphs.serialise(without_head(graphs.parse(graph), head_inputs)))
    return graphs.serialise(joined(graphs.parse(backbone), graphs.parse(head)))
