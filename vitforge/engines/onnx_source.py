"""Read a bundle's ONNX graph for a backend to build from."""

from vitforge.bundle import Artifact, Bundle


def read_graph(bundle: Bundle, graph: Artifact) -> bytes:
    """Refuses a graph that keeps weights in side files, which a backend would look for anywhere."""
    from vitforge import graphs  # imports onnx, which running an engine does not need

    data = bundle.read(graph)
    graphs.parse(data)
    return data
