"""Run a bundle on many images, into one file of rows, resuming wherever an earlier run stopped."""

import logging
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from pathlib import Path

from vitforge.bundle import ModelSpec, open_bundle
from vitforge.data.folders import has_image_suffix
from vitforge.data.loading import batched
from vitforge.errors import InputError
from vitforge.host import is_url
from vitforge.progress import printable, track
from vitforge.redaction import redact
from vitforge.runtime.classifier import load
from vitforge.service import answers
from vitforge.service.offline.formats import SUFFIXES, writer_for
from vitforge.service.offline.journal import check_output, journal_path, open_journal
from vitforge.service.offline.listing import Listing, Place
from vitforge.service.offline.result_files import INDEX, ResultFiles, check_folder
from vitforge.service.offline.rows import EngineFacts, Result, Work, classify
from vitforge.tasks.table import task_of

log = logging.getLogger(__name__)

ROWS_PER_COMMIT = 16
ERRORS_SHOWN = 10


@dataclass(frozen=True)
class JobResult:
    """The output has `images` rows. `resumed` of them were there before this run.

    `stale` counts the rows of earlier runs whose images have since gone or changed.
    `folder` holds the masks or arrays, for a task whose results are files.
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
    folder: str | None = None


def predict(
    bundle: str | Path,
    paths: Place | Sequence[Place],
    output: str | Path,
    *,
    lists: Sequence[Place] = (),
    top_k: int | None = None,
    overlay: bool = False,
    ray: str | bool = False,
    precision: str | None = None,
    backend: str | None = None,
    device: str | None = None,
) -> JobResult:
    """Write a row for each image to `output`, whose suffix is .jsonl, .csv or .parquet.

    `paths` are files, folders, globs and fsspec URLs, and `lists` are files that name an image a
    line. `ray` is a cluster's address, or True to find or start one.

    Masks go in a folder beside `output`. Or `output` is that folder, and the rows go in it as
    index.jsonl. `overlay` also writes each mask laid over its picture.
    """
    if is_url(os.fspath(output)):
        shown = redact(os.fspath(output))
        raise InputError(f"The output must be a local file, not {shown}. Copy it there after.")
    opened = open_bundle(bundle)
    model = opened.model
    work = plan_work(model, top_k, overlay)
    rows, folder = _destinations(Path(output), work)
    write = writer_for(rows)
    check_output(rows)
    if folder:
        check_folder(folder, journal_path(rows))
    with ExitStack() as held:
        paths = [paths] if isinstance(paths, str | os.PathLike) else paths
        listing = held.enter_context(closing(Listing(paths, lists, folder)))
        work = replace(work, has_urls=listing.has_urls)
        choice = (bundle, precision, backend, device)
        if ray:
            from vitforge.service.offline.cluster import open_cluster

            cluster = held.enter_context(open_cluster(None if ray is True else ray, *choice))
            engine = cluster.engine
        else:
            engine = EngineFacts.of(classifier := held.enter_context(load(*choice)))
        if engine.model != model:
            raise InputError(f"{opened.place} changed as the job began. Run the command again.")
        journal = held.enter_context(open_journal(rows))
        journal.require_job(engine.fingerprint, work.top_k)
        files = journal.result_files(folder, work.file_fields) if folder else None
        if left := journal.enlist(listing, files):
            entries = journal.pending(listing)
            results = (
                cluster.classify(left, entries, work)
                if ray
                else classify(classifier, entries, work)
            )
            held.enter_context(closing(results))
            tracked = track(_telling_errors(results), f"Classifying {left:,} images", left)
            for some in batched(_saved(tracked, files), ROWS_PER_COMMIT):
                journal.record(some)
        journal.write_output(lambda file, each: write(file, each, model, work))
        counts = journal.counts()
    return JobResult(
        output=str(rows if folder else output),
        images=counts.total(),
        resumed=counts.total() - left,
        bad_images=counts["image"],
        failed_reads=counts["read"],
        engine=engine.name,
        reason=engine.reason,
        random_weights=model.random_weights,
        stale=counts["stale"],
        folder=str(folder) if folder else None,
    )


def plan_work(model: ModelSpec, top_k: int | None, overlay: bool) -> Work:
    """Options that the model's task has no use for are refused."""
    task = task_of(model)
    task.require_predictions(model)
    if overlay and not task.has_masks:
        raise InputError(f"--overlay draws masks, and this bundle's task is {task.name}. Drop it.")
    return Work(answers.answer_fields(model, overlay, in_rows=True), task.top_k(top_k), False)


def _destinations(output: Path, work: Work) -> tuple[Path, Path | None]:
    """The file of rows, and the folder for the files that they name."""
    if not work.file_fields:
        return output, None
    if output.suffix.lower() in SUFFIXES:
        return output, output.with_name(
            f"{output.name}.{'masks' if 'mask' in work.fields else 'arrays'}"
        )
    if has_image_suffix(output.name):
        raise InputError(f"Each image gets a file of its own, so name a folder, not {output}.")
    return output / INDEX, output


def _saved(results: Iterable[Result], files: ResultFiles | None) -> Iterator[Result]:
    for result in results:
        if files:
            files.save(result)
        yield result


def _telling_errors(results: Iterable[Result]) -> Iterator[Result]:
    """Log the first few errors, so that a job whose every read fails is noticed at once."""
    shown = 0
    for result in results:
        if result.row.error and (shown := shown + 1) <= ERRORS_SHOWN:
            log.warning("%s", printable(result.row.error))
        yield result
