"""An image's row of a job's output, and classifying entries into rows."""

from collections.abc import Generator, Iterable
from contextlib import closing
from dataclasses import dataclass
from itertools import tee
from typing import Literal

import msgspec

from vitforge.data.decoding import Encoded
from vitforge.errors import ImageError, ReadError
from vitforge.runtime.classifier import Classifier
from vitforge.service.offline.entries import Entry
from vitforge.service.offline.storage import URL_READERS, Storages


class Row(msgspec.Struct, omit_defaults=True):
    """The classes, best first, or an error. A `read` error says nothing of the image.

    A row has both if an earlier run classified an image that is now `stale` or cannot be read.
    """

    path: str
    indices: list[int] | None = None
    labels: list[str] | None = None
    probabilities: list[float] | None = None
    error: str | None = None
    error_kind: Literal["image", "read", "stale"] | None = None


@dataclass(frozen=True)
class EngineFacts:
    """What a job must know of a classifier that may be on another machine."""

    name: str
    reason: str
    fingerprint: str
    classes: int
    random_weights: bool

    @classmethod
    def of(cls, classifier: Classifier) -> "EngineFacts":
        classifier.require_predictions()
        engine, model = (classifier.engine.name, classifier.reason), classifier.model
        return cls(*engine, classifier.fingerprint, len(model.classes.names), model.random_weights)


class _Fetch:
    """Calling it reads the image. After that, `entry` has the version that was read."""

    def __init__(self, storages: Storages, entry: Entry) -> None:
        self._storages, self.entry = storages, entry

    def __call__(self) -> Encoded:
        image, version = self._storages.fetch(self.entry)
        self.entry = self.entry._replace(version=version)
        return image


def classify(
    classifier: Classifier, entries: Iterable[Entry], top_k: int, has_urls: bool
) -> Generator[tuple[Entry, Row], None, None]:
    storages = Storages()
    sources, behind = tee(_Fetch(storages, entry) for entry in entries)
    with closing(
        classifier.predict_each(sources, top_k, readers=URL_READERS * has_urls)
    ) as results:
        for result, fetch in zip(results, behind, strict=True):
            path = as_text(fetch.entry.path)
            if isinstance(result, ImageError):
                row = Row(path, error=as_text(str(result)))
                row.error_kind = "read" if isinstance(result, ReadError) else "image"
            else:
                row = Row(path, result.indices, result.labels, result.probabilities)
            yield fetch.entry, row


def as_text(name: str) -> str:
    """A name's bytes that are not UTF-8 are spelt out, since no output format can hold them."""
    return name.encode(errors="surrogateescape").decode(errors="backslashreplace")
