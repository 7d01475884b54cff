"""Keep the kernels that tensorrt-rtx compiles as an engine loads, so that it compiles them once.

They fit one GPU model and driver, and running must never write to a bundle, so they go in the
user's cache folder. TensorRT checks a cache against the machine, and ignores one that does not fit.
"""

import hashlib
import logging
import os
import tempfile
from pathlib import Path

log = logging.getLogger(__name__)


def cache_root() -> str:
    return os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")


def cache_file(plan: bytes, gpu_name: str) -> Path:
    key = hashlib.sha256(plan)
    key.update(gpu_name.encode())
    return Path(cache_root(), "vitforge", "tensorrt-rtx", f"{key.hexdigest()[:32]}.cache")


def read_cache(file: Path) -> bytes:
    try:
        return file.read_bytes()
    except OSError:
        return b""


def write_cache(file: Path, data: bytes) -> None:
    """Whole or not at all, since other processes may be reading it."""
    try:
        file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)  # it holds native code
        with tempfile.TemporaryDirectory(dir=file.parent) as scratch:
            staged = Path(scratch, file.name)
            staged.write_bytes(data)
            staged.replace(file)
    except OSError as error:
        log.warning(
            "tensorrt-rtx will compile its kernels again at every start, since they cannot be "
            "saved (%s). Set XDG_CACHE_HOME to a folder that can be written.",
            error,
        )
