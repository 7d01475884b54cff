"""Keep the kernels that tensorrt-rtx compiles as an engine loads, so that it compiles them once.

They fit one GPU model and driver, and running must never write to a bundle, so they go in the
user's cache folder. TensorRT checks a cache against the machine, and ignores one that does not fit.
"""

import hashlib
import logging
from pathlib import Path

from vitforge.caches import cache_folder, write_privately

log = logging.getLogger(__name__)


def cache_file(plan: bytes, gpu_name: str) -> Path:
    key = hashlib.sha256(plan)
    key.update(gpu_name.encode())
    return cache_folder("tensorrt-rtx") / f"{key.hexdigest()[:32]}.cache"


def write_cache(file: Path, data: bytes) -> None:
    try:
        write_privately(file, data)
    except OSError as error:
        log.warning(
            "tensorrt-rtx will compile its kernels again at every start, since they cannot be "
            "saved (%s). Set XDG_CACHE_HOME to a folder that can be written.",
            error,
        )
