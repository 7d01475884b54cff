"""Classify many images into one file, resuming wherever an earlier run stopped."""

import logging
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path

from vitforge.data.loading import batched
from vitforge.errors import InputError
from vitforge.options import TOP_K
from vitforge.progress import printable, track
from vitforge.runtime.classifier import load, require_top_k
from vitforge.service.offline.entries import Entry, is_url
from vitforge.service.offline.formats import writer_for
from vitforge.service.offline.journal import check_output, open_journal
from vitforge.service.offline.listing import Listing, Place
from vitforge.service.offline.rows import EngineFacts, Row, classify
from vitforge.service.redaction import redact

log = logging.getLogger(__name__)

ROWS_PER_COMMIT = 16
ERRORS_SHOWN = 10


@dataclass(frozen=True)
class JobResult:
    """The output has `images` rows. `resumed` of them were there before this run.

    `stale` counts the rows of earlier runs whose images have since gone or changed.
    """

    output: str
    images: int
    resumed: int
    bad_images: int
    failed_reads: int
    engine: str
    reason: str
    random_weights: bool
    stale: int = 0


def predict(
    bundle: str | Path,
    paths: Place | Sequence[Place],
    output: str | Path,
    *,
    lists: Sequence[Place] = (),
    top_k: int = TOP_K,
    ray: str | bool = False,
    precision: str | None = None,
    backend: str | None = None,
    device: str | None = None,
) -> JobResult:
    """Write a row for each image to `output`, whose suffix is .jsonl, .csv or .parquet.

    `paths` are files, folders, globs and fsspec URLs, and `lists` are files that name an image a
    line. `ray` is a cluster's address, or True to find or start one.
    """
    require_top_k(top_k)
    if is_url(os.fspath(output)):
        shown = redact(os.fspath(output))
        raise InputError(f"The output must be a local file, not {shown}. Copy it there after.")
    write = writer_for(Path(output))
    check_output(Path(output))
    with ExitStack() as held:
        paths = [paths] if isinstance(paths, str | os.PathLike) else paths
        listing = held.enter_context(closing(Listing(paths, lists)))
        choice = (bundle, precision, backend, device)
        if ray:
            from vitforge.service.offline.cluster import open_cluster

            cluster = held.enter_context(open_cluster(None if ray is True else ray, *choice))
            engine = cluster.engine
        else:
            engine = EngineFacts.of(classifier := held.enter_context(load(*choice)))
        journal = held.enter_context(open_journal(Path(output)))
        journal.require_job(engine.fingerprint, top_k)
        if left := journal.enlist(listing):
            work = (journal.pending(listing), top_k, listing.has_urls)
            results = cluster.classify(left, *work) if ray else classify(classifier, *work)
            held.enter_context(closing(results))
            tracked = track(_telling_errors(results), f"Classifying {left:,} images", left)
            for some in batched(tracked, ROWS_PER_COMMIT):
                journal.record(some)
        journal.write_output(write, min(top_k, engine.classes))
        counts = journal.counts()
    return JobResult(
        output=str(output),
        images=counts.total(),
        resumed=counts.total() - left,
        bad_images=counts["image"],
        failed_reads=counts["read"],
        engine=engine.name,
        reason=engine.reason,
        random_weights=engine.random_weights,
        stale=counts["stale"],
    )


def _telling_errors(results: Iterable[tuple[Entry, Row]]) -> Iterator[tuple[Entry, Row]]:
    """Log the first few errors, so that a job whose every read fails is noticed at once."""
    shown = 0
    for entry, row in results:
        if row.error and (shown := shown + 1) <= ERRORS_SHOWN:
            log.warning("%s", printable(row.error))
        yield entry, row
