"""The commands as functions, each in the file of its name. Only export and calibrate need torch."""

from vitforge.pipeline.bench import bench
from vitforge.pipeline.build import build, trtexec_commands
from vitforge.pipeline.calibrate import calibrate
from vitforge.pipeline.deploy import deploy
from vitforge.pipeline.export import export
from vitforge.pipeline.info import info
from vitforge.pipeline.pack import pack
from vitforge.pipeline.parity import parity
from vitforge.pipeline.report import report
from vitforge.pipeline.triton_repo import triton_repo

__all__ = [
    "bench",
    "build",
    "calibrate",
    "deploy",
    "export",
    "info",
    "pack",
    "parity",
    "report",
    "triton_repo",
    "trtexec_commands",
]
