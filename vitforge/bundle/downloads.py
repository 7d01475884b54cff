"""The cache of files downloaded from bundles at URLs.

Each URL has a folder, in which a file is named by its hash. A reader checks that hash every time,
so a damaged or deleted entry is only downloaded again. A folder keeps the files of the URL's latest
manifest alone, and only the URLs that were opened last keep their folders.
"""

import hashlib
import logging
import os
import shutil
import time
from collections.abc import Container
from contextlib import suppress
from pathlib import Path

from vitforge.caches import cache_folder, write_privately

log = logging.getLogger(__name__)

URLS_KEPT = 8
# A file is written in a scratch folder first. One this old was left by a process that was killed.
_ABANDONED_SECONDS = 600


def folder_for(shown_url: str) -> Path:
    """The URL comes without its secrets, so that signing it again keeps its folder."""
    return cache_folder("bundles") / hashlib.sha256(os.fsencode(shown_url)).hexdigest()[:32]


def keep(file: Path, data: bytes) -> None:
    try:
        write_privately(file, data)
    except OSError as error:
        log.warning(
            "A download cannot be cached (%s), so it will be fetched again next time. "
            "Set XDG_CACHE_HOME to a folder that can be written.",
            error,
        )


def prune(folder: Path, hashes: Container[str]) -> None:
    """Mark `folder` as the last used, and delete what is no longer worth keeping."""
    with suppress(OSError):  # the cache may be read-only, or another process may be pruning it
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        for entry in folder.iterdir():
            if not entry.is_dir() and entry.name not in hashes:
                entry.unlink()
            elif entry.is_dir() and time.time() - entry.stat().st_mtime > _ABANDONED_SECONDS:
                shutil.rmtree(entry)
        folder.touch()
        others = [other for other in folder.parent.iterdir() if other != folder]
        others.sort(key=lambda other: other.stat().st_mtime_ns, reverse=True)
        for other in others[URLS_KEPT - 1 :]:
            shutil.rmtree(other)
