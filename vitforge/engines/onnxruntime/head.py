"""Run a model's own head on the maps that its backbone gives in another backend."""

from typing import Any

from numpy.typing import NDArray

from vitforge.engines.onnxruntime.runner import open_session, run_inputs
from vitforge.engines.streams import Session
from vitforge.names import INPUT
from vitforge.outputs import Outputs


def with_head(backbone: Session, head: bytes, threads: int) -> Session:
    session = open_session(head, threads)

    def run(images: NDArray[Any]) -> Outputs:
        return run_inputs(session, backbone(images) | {INPUT: images})

    return run
