"""An image's row of a job's output, and classifying entries into rows."""

from collections.abc import Generator, Iterable
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from itertools import tee
from typing import Literal

import msgspec

from vitforge.errors import ImageError, ReadError
from vitforge.runtime.classifier import Classifier
from vitforge.service.offline.storage import Entry, fetch

# Reads from object storage wait on the network, not on a core.
URL_READERS = 32


class Row(msgspec.Struct, omit_defaults=True):
    """Either the classes, best first, or an error. A `read` error says nothing of the image."""

    path: str
    indices: list[int] | None = None
    labels: list[str] | None = None
    probabilities: list[float] | None = None
    error: str | None = None
    error_kind: Literal["image", "read"] | None = None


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


def classify(
    classifier: Classifier, entries: Iterable[Entry], top_k: int, has_urls: bool
) -> Generator[tuple[Entry, Row], None, None]:
    ahead, behind = tee(entries)
    sources = (partial(fetch, entry) for entry in ahead)
    with closing(
        classifier.predict_each(sources, top_k, readers=URL_READERS * has_urls)
    ) as results:
        for result, entry in zip(results, behind, strict=True):
            path = _as_text(entry.path)
            if isinstance(result, ImageError):
                row = Row(path, error=_as_text(str(result)))
                row.error_kind = "read" if isinstance(result, ReadError) else "image"
            else:
                row = Row(path, result.indices, result.labels, result.probabilities)
            yield entry, row


def _as_text(name: str) -> str:
    """A name's bytes that are not UTF-8 are spelt out, since no output format can hold them."""
    return name.encode(errors="surrogateescape").decode(errors="backslashreplace")
