"""The info command: what a bundle holds, or what this machine can run."""

import importlib.util
from pathlib import Path
from typing import Any

from vitforge import __version__, host
from vitforge.bundle import Target, open_bundle
from vitforge.engines.request import Request, survey
from vitforge.report.summary import Summary, summarise


def info(bundle: str | Path, *, device: str | None = None) -> Summary:
    """Describe `bundle` without changing it or running anything in it."""
    return summarise(open_bundle(bundle), Request(device=device))


def describe_machine(device: str | None = None) -> dict[str, Any]:
    """Each backend on each kind of device: its version and hardware, or why it cannot run."""
    request = Request(device=device)
    return {
        "vitforge": __version__,
        "cpu": host.cpu_description(),
        "driver_cuda": ".".join(map(str, host.driver_cuda_version() or ())) or None,
        "can_export": importlib.util.find_spec("torch") is not None,
        "can_build_without_gpu": importlib.util.find_spec("tensorrt_rtx") is not None,
        "backends": [
            {
                "backend": b.name,
                "device": b.device,
                "can_run": isinstance(here, Target),
                "detail": str(here),
            }
            for b, here in survey(request.backends(), request.gpu_index).items()
        ],
    }
