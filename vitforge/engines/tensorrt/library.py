"""Import TensorRT in either edition, and capture its log."""

import logging
from functools import cache
from typing import Any

from vitforge import host
from vitforge.errors import UnavailableError

log = logging.getLogger(__name__)

_OLDEST = (10, 3)


def is_rtx(trt: Any) -> bool:
    return trt.__name__ == "tensorrt_rtx"


def load_tensorrt() -> Any:
    remedy = "Install NVIDIA TensorRT 10.3 or later: `pip install tensorrt`."
    trt = host.require("tensorrt", "The tensorrt backend", remedy)
    if tuple(map(int, trt.__version__.split(".")[:2])) < _OLDEST:
        raise UnavailableError(f"TensorRT {trt.__version__} is too old. {remedy}")
    return trt


def load_tensorrt_rtx() -> Any:
    remedy = host.install_extra("tensorrt-rtx")
    return host.require("tensorrt_rtx", "The tensorrt-rtx backend", remedy)


def version_of(trt: Any) -> str:
    """Major, minor and patch: as much as trtexec reports of itself."""
    return ".".join(trt.__version__.split(".")[:3])


@cache
def logger_for(trt: Any) -> Any:
    """TensorRT keeps the first logger that it is given, so one must outlive every engine."""

    class Logger(trt.ILogger):
        def __init__(self) -> None:
            trt.ILogger.__init__(self)
            self.errors: list[str] = []

        def log(self, severity: Any, message: str) -> None:
            if severity in (trt.ILogger.INTERNAL_ERROR, trt.ILogger.ERROR):
                self.errors = [*self.errors[-4:], message]
            log.debug("%s: %s", severity, message)

        def take_errors(self) -> str:
            errors, self.errors = self.errors, []
            return "\n".join(errors) or "TensorRT gave no reason."

    return Logger()
