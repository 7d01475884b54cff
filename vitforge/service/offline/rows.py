"""An image's row of a job's output, and making entries into rows."""

from collections.abc import Generator, Iterable
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from itertools import tee
from typing import Any, Literal, NamedTuple

import msgspec

from vitforge.bundle import ModelSpec
from vitforge.data.decoding import Encoded
from vitforge.errors import ImageError, ReadError
from vitforge.outputs import Outputs
from vitforge.runtime.classifier import Classifier
from vitforge.service.answers import SUFFIXES, answer
from vitforge.service.offline.entries import Entry
from vitforge.service.offline.storage import URL_READERS, Storages
from vitforge.tasks.task import PictureSize


class Row(msgspec.Struct, omit_defaults=True):
    """The fields of a Prediction, or an error. A `read` error says nothing of the image.

    A row has both if an earlier run classified an image that is now `stale` or cannot be read.
    `mask`, `overlay` and `arrays` are the paths of files, from the folder that holds the rows.
    """

    path: str
    indices: list[int] | None = None
    labels: list[str] | None = None
    probabilities: list[float] | None = None
    positives: list[str] | None = None
    values: list[float] | None = None
    shares: list[float] | None = None
    outputs: dict[str, Any] | None = None
    mask: str | None = None
    overlay: str | None = None
    arrays: str | None = None
    error: str | None = None
    error_kind: Literal["image", "read", "stale"] | None = None


class Result(NamedTuple):
    """`files` holds the bytes of the row's files, by field. They have no names yet."""

    entry: Entry
    row: Row
    files: dict[str, bytes]


@dataclass(frozen=True)
class Work:
    """What to make of each image: the row's `fields`, with `top_k` classes ranked."""

    fields: list[str]
    top_k: int | None
    has_urls: bool

    @property
    def file_fields(self) -> list[str]:
        return [name for name in self.fields if name in SUFFIXES]


@dataclass(frozen=True)
class EngineFacts:
    """What a job must know of a classifier that may be on another machine."""

    name: str
    reason: str
    fingerprint: str
    model: ModelSpec

    @classmethod
    def of(cls, classifier: Classifier) -> "EngineFacts":
        engine = (classifier.engine.name, classifier.reason)
        return cls(*engine, classifier.fingerprint, classifier.model)


class _Fetch:
    """Calling it reads the image. After that, `entry` has the version that was read.

    With `keep`, the bytes are held until they are taken.
    """

    def __init__(self, storages: Storages, entry: Entry, keep: bool) -> None:
        self._storages, self.entry, self._keep = storages, entry, keep
        self._image: Encoded | None = None

    def __call__(self) -> Encoded:
        image, version = self._storages.fetch(self.entry)
        self.entry = self.entry._replace(version=version)
        self._image = image if self._keep else None
        return image

    def take(self) -> Encoded | None:
        image, self._image = self._image, None
        return image


def classify(
    classifier: Classifier, entries: Iterable[Entry], work: Work
) -> Generator[Result, None, None]:
    storages, predict = Storages(), classifier.predictor(work.top_k)

    def finish(fetch: _Fetch, outputs: Outputs, size: PictureSize) -> dict[str, Any]:
        return answer(classifier.model, predict(outputs, size), work.fields, fetch.take())

    ahead, behind = tee(_Fetch(storages, entry, "overlay" in work.fields) for entry in entries)
    images = ((fetch, partial(finish, fetch)) for fetch in ahead)
    with closing(classifier.map(images, URL_READERS * work.has_urls)) as results:
        for result, fetch in zip(results, behind, strict=True):
            path = as_text(fetch.entry.path)
            if isinstance(result, ImageError):
                fetch.take()
                row, files = Row(path, error=as_text(str(result))), {}
                row.error_kind = "read" if isinstance(result, ReadError) else "image"
            else:
                files = {name: result.pop(name) for name in work.file_fields}
                row = Row(path, **result)
            yield Result(fetch.entry, row, files)


def as_text(name: str) -> str:
    """A name's bytes that are not UTF-8 are spelt out, since no output format can hold them."""
    return name.encode(errors="surrogateescape").decode(errors="backslashreplace")
