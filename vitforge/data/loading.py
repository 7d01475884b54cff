"""Decode and preprocess many images in parallel, in order and in bounded memory."""

import hashlib
import logging
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import TypeVar

from vitforge import host
from vitforge.data.decoding import ImageInput
from vitforge.data.folders import Sample
from vitforge.data.preprocess import Pixels, Preprocess
from vitforge.errors import ImageError, InputError

log = logging.getLogger(__name__)

T = TypeVar("T")


def _load_images(
    sources: Iterable[ImageInput], preprocess: Preprocess, ahead: int = 0
) -> Iterator[Pixels | ImageError]:
    """Yield each source's pixels, or its error, decoding at least `ahead` images in advance."""

    def load(source: ImageInput) -> Pixels | ImageError:
        try:
            return preprocess(source)
        except ImageError as error:
            return error

    workers = host.core_count()
    pending: deque[Future[Pixels | ImageError]] = deque()
    # Threads suffice: Pillow releases the GIL while it decodes and resizes.
    pool = ThreadPoolExecutor(workers, thread_name_prefix="vitforge-decode")
    try:
        for source in sources:
            pending.append(pool.submit(load, source))
            if len(pending) > max(ahead, 2 * workers):
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def batched(items: Iterable[T], size: int) -> Iterator[list[T]]:
    iterator = iter(items)
    while batch := list(islice(iterator, size)):
        yield batch


@dataclass(frozen=True)
class LoadedImage:
    """`fingerprint` identifies what the model sees, whatever the file's name or metadata."""

    pixels: Pixels
    label: int | None
    fingerprint: str
    path: Path


class DistinctImages:
    """A sample's images, decoded afresh on each pass, without those that look the same.

    An unreadable one is named once and kept in `unreadable`.
    """

    def __init__(self, sample: Sample, preprocess: Preprocess, ahead: int = 0) -> None:
        self._files, self._preprocess, self._ahead = sample.files, preprocess, ahead
        self.unreadable: set[Path] = set()
        self.fingerprints: set[str] = set()

    def __iter__(self) -> Iterator[LoadedImage]:
        self.fingerprints = set()
        loaded = _load_images((file.path for file in self._files), self._preprocess, self._ahead)
        for file, pixels in zip(self._files, loaded, strict=True):
            if isinstance(pixels, ImageError):
                if file.path not in self.unreadable:
                    log.warning("Skipped: %s", pixels)
                self.unreadable.add(file.path)
                continue
            fingerprint = hashlib.sha256(pixels.data).hexdigest()[:16]
            if fingerprint not in self.fingerprints:
                self.fingerprints.add(fingerprint)
                yield LoadedImage(pixels, file.label, fingerprint, file.path)
        if not self.fingerprints:
            raise InputError(
                f"None of the {len(self._files)} images can be read. Give other images."
            )
