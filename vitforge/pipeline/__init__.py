"""The stages, each a function over a bundle folder. Only `export` and `calibrate` need torch."""

from vitforge.pipeline.building import build, trtexec_commands
from vitforge.pipeline.calibrating import calibrate
from vitforge.pipeline.checking import parity
from vitforge.pipeline.deploying import deploy
from vitforge.pipeline.exporting import export
from vitforge.pipeline.publishing import triton_repo
from vitforge.pipeline.reporting import report
from vitforge.pipeline.summary import info
from vitforge.pipeline.timing import bench

__all__ = [
    "bench",
    "build",
    "calibrate",
    "deploy",
    "export",
    "info",
    "parity",
    "report",
    "triton_repo",
    "trtexec_commands",
]
