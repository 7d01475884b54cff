"""Files in the user's cache folder. Losing one costs only time, and processes may share them."""

import os
import tempfile
from pathlib import Path


def cache_root() -> str:
    return os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")


def cache_folder(purpose: str) -> Path:
    return Path(cache_root(), "vitforge", purpose)


def read_cache(file: Path) -> bytes:
    """Empty if the file cannot be read."""
    try:
        return file.read_bytes()
    except OSError:
        return b""


def write_privately(file: Path, data: bytes) -> None:
    """Whole or not at all, since other processes may be reading it. It may raise OSError."""
    file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)  # it holds weights or native code
    with tempfile.TemporaryDirectory(dir=file.parent) as scratch:
        staged = Path(scratch, file.name)
        staged.write_bytes(data)
        staged.replace(file)
