"""Load a sample's images for calibration and parity."""

import hashlib
import logging
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import TypeVar

from vitforge.data.decode_pool import DecodePool, results_in_order
from vitforge.data.folders import Sample, Target
from vitforge.data.preprocess import Pixels, Preprocess
from vitforge.errors import ImageError, InputError

log = logging.getLogger(__name__)

T = TypeVar("T")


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
    target: Target | None = None


class DistinctImages:
    """A sample's images, decoded afresh on each pass, without those that look the same.

    An unreadable one is logged once and kept in `unreadable`. At least `ahead` images are decoded
    in advance.
    """

    def __init__(self, sample: Sample, preprocess: Preprocess, ahead: int = 0) -> None:
        self._files, self._preprocess, self._ahead = sample.files, preprocess, ahead
        self.unreadable: set[Path] = set()
        self.fingerprints: set[str] = set()

    def __iter__(self) -> Iterator[LoadedImage]:
        self.fingerprints = set()
        for file, pixels in zip(self._files, self._decoded(), strict=True):
            if isinstance(pixels, ImageError):
                if file.path not in self.unreadable:
                    log.warning("Skipped: %s", pixels)
                self.unreadable.add(file.path)
                continue
            fingerprint = hashlib.sha256(pixels.data).hexdigest()[:16]
            if fingerprint not in self.fingerprints:
                self.fingerprints.add(fingerprint)
                yield LoadedImage(pixels, file.label, fingerprint, file.path, file.target)
        if not self.fingerprints:
            raise InputError(
                f"None of the {len(self._files)} images can be read. Give other images."
            )

    def _decoded(self) -> Iterator[Pixels | ImageError]:
        with closing(DecodePool(self._preprocess)) as pool:
            futures = (pool.submit(pool.pixels, file.path) for file in self._files)
            yield from results_in_order(futures, max(self._ahead, 2 * pool.threads))
