"""OpenVINO's entry in the table of backends."""

from vitforge import host
from vitforge.bundle import Artifact, Bundle, Target
from vitforge.engines.backend import BuiltEngine, PortableBackend
from vitforge.engines.onnx_source import read_graph
from vitforge.engines.openvino.runner import open_openvino, openvino_version
from vitforge.engines.runner import Runner


class OpenVino(PortableBackend):
    name = "openvino"
    device = "cpu"
    precisions = ("int8", "fp32")

    def probe(self, gpu_index: int = 0) -> Target:
        return Target(self.name, self.device, host.cpu_kind(), openvino_version())

    def build(self, bundle: Bundle, graph: Artifact, gpu_index: int = 0) -> BuiltEngine:
        from vitforge.engines.openvino.build import tokens_as_rows

        return BuiltEngine(tokens_as_rows(read_graph(bundle, graph)), "onnx")

    def open(self, bundle: Bundle, engine: Artifact, gpu_index: int = 0) -> Runner:
        return open_openvino(bundle.read(engine), bundle.model)
