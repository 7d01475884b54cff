"""Each command: call its Python function, print the result, and return the exit status.

Imports are local, so that `predict` loads none of the building machinery.
"""

import json
import logging
import signal
import sys
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from vitforge.cli.status import BY_VERDICT, Status
from vitforge.cli.streams import reader_has_gone
from vitforge.errors import InputError
from vitforge.progress import printable, track

if TYPE_CHECKING:
    from vitforge.report.summary import Summary
    from vitforge.runtime.classifier import Classifier

log = logging.getLogger(__name__)


def print_json(result: dict[str, Any]) -> None:
    print(json.dumps(result, indent=2))


def deploy(as_json: bool, **options: Any) -> Status:
    from vitforge import pipeline
    from vitforge.pipeline.report import REPORT

    summary = _show(as_json, pipeline.deploy(**options))
    log.info("The report is %s.", Path(summary.bundle, REPORT))
    return BY_VERDICT[summary.verdict]


def export(as_json: bool, **options: Any) -> Status:
    from vitforge import pipeline

    _show(as_json, pipeline.export(**options))
    return Status.DONE


def calibrate(as_json: bool, **options: Any) -> Status:
    from vitforge import pipeline

    _show(as_json, pipeline.calibrate(**options))
    return Status.DONE


def build(as_json: bool, print_command: bool = False, **options: Any) -> Status:
    from vitforge import pipeline

    if not print_command:
        return Status.FAILED if _show(as_json, pipeline.build(**options)).errors else Status.DONE
    lines = pipeline.trtexec_commands(**options)
    _print(as_json, {"commands": lines}, lambda: print("\n".join(lines)))
    return Status.DONE


def parity(as_json: bool, junit: str | None = None, **options: Any) -> Status:
    from vitforge import pipeline
    from vitforge.cli import tables
    from vitforge.report import pages

    if junit:
        pages.check_destination(Path(junit), pages.JUNIT)
    result = pipeline.parity(**options)
    if junit:
        pages.check_destination(Path(junit), pages.JUNIT)  # the run may have written there
        pages.save(Path(junit), result.junit().decode())
    fields = asdict(result.worst) | asdict(result) | {"verdict": result.verdict}
    _print(as_json, fields, lambda: tables.show_parity(result))
    return BY_VERDICT[result.verdict]


def bench(as_json: bool, **options: Any) -> Status:
    from vitforge import pipeline
    from vitforge.cli import tables

    result = pipeline.bench(**options)
    _print(as_json, asdict(result), lambda: tables.show_bench(result))
    return Status.DONE


def info(as_json: bool, bundle: str | None, device: str | None = None) -> Status:
    from vitforge import pipeline
    from vitforge.cli import tables
    from vitforge.pipeline.info import describe_machine

    if bundle is None:
        machine = describe_machine(device)
        _print(as_json, machine, lambda: tables.show_machine(machine))
    else:
        summary = pipeline.info(bundle, device=device)
        if not as_json:
            tables.show_layers(summary)
        _show(as_json, summary)
    return Status.DONE


def pack(as_json: bool, **options: Any) -> Status:
    from vitforge import pipeline

    _show(as_json, pipeline.pack(**options))
    return Status.DONE


def predict(as_json: bool, **options: Any) -> Status:
    if "output" not in options:
        return _predict_to_stdout(as_json, **options)
    from vitforge.service.offline import job

    result = job.predict(**options)
    line = (
        f"{printable(result.output)}: {result.images:,} images ({result.resumed:,} from earlier "
        f"runs), {result.bad_images:,} bad, {result.failed_reads:,} not read."
    )
    retry = " Run it again to retry those." if result.failed_reads else ""
    stale = f" {result.stale:,} rows are of images that have gone or changed." * bool(result.stale)
    files = f" Their files are in {printable(result.folder)}." if result.folder else ""
    _print(as_json, asdict(result), lambda: print(line + files + retry + stale))
    return Status.BAD_INPUT if result.bad_images or result.failed_reads else Status.DONE


def serve(as_json: bool, **options: Any) -> Status:
    # The server takes SIGHUP to mean reload. Before it starts and after it ends, that would kill.
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    from vitforge.service.online import server

    def announce(url: str, classifiers: dict[str, "Classifier"]) -> None:
        print_json({"url": url, "models": {n: _about(each) for n, each in classifiers.items()}})
        sys.stdout.flush()

    server.serve(**options, on_ready=announce if as_json else None)
    return Status.DONE


def triton_repo(as_json: bool, **options: Any) -> Status:
    from vitforge import pipeline
    from vitforge.cli import tables

    result = pipeline.triton_repo(**options)
    _print(
        as_json, asdict(result), lambda: tables.show_triton_server_model(result, options["bundle"])
    )
    return Status.DONE


def report(as_json: bool, **options: Any) -> Status:
    from vitforge import pipeline

    path = str(pipeline.report(**options))
    _print(as_json, {"report": path}, lambda: print(printable(path)))
    return Status.DONE


def _predict_to_stdout(
    as_json: bool,
    bundle: str,
    paths: list[str],
    lists: Sequence[str] = (),
    top_k: int | None = None,
    overlay: bool = False,
    ray: str | bool = False,
    **engine: Any,
) -> Status:
    import msgspec

    from vitforge.cli.predictions import describe
    from vitforge.runtime.classifier import load
    from vitforge.service.offline.job import plan_work
    from vitforge.service.offline.listing import Listing
    from vitforge.service.offline.rows import classify

    if ray or overlay:
        option = "--ray" if ray else "--overlay"
        raise InputError(f"{option} writes its results to files. Say where with -o.")
    rows, status = [], Status.DONE
    with closing(Listing(paths, lists)) as listing, load(bundle, **engine) as classifier:
        work = plan_work(classifier.model, top_k, overlay=False)
        if "arrays" in work.fields:
            raise InputError("This model's outputs are too large to print. Name a folder with -o.")
        if "mask" in work.fields:
            log.info("Listing the classes in each mask. To write the masks, name a folder with -o.")
        fields = [name for name in work.fields if name != "mask"]
        work = replace(work, fields=fields, has_urls=listing.has_urls)
        with closing(classify(classifier, listing, work)) as results:
            for _, row, _ in track(results, "Classifying", len(listing)) if as_json else results:
                if reader_has_gone():  # such as `head`, which has all that it wants
                    return status or Status.READER_GONE
                if row.error:
                    log.error("error: %s", printable(row.error))
                    status = Status.BAD_INPUT
                if as_json:
                    rows.append(msgspec.to_builtins(row))
                elif not row.error:
                    print(printable(row.path), *describe(row, work.top_k), sep="\n  ")
    if as_json:
        print_json({**_about(classifier), "predictions": rows})
    return status


def _about(classifier: "Classifier") -> dict[str, Any]:
    about = {"engine": classifier.engine.name, "reason": classifier.reason}
    return {**about, "random_weights": classifier.model.random_weights}


def _show(as_json: bool, summary: "Summary") -> "Summary":
    from vitforge.cli import tables

    for error in summary.errors:
        log.error("error: %s", error)
    _print(as_json, asdict(summary), lambda: tables.show_summary(summary))
    return summary


def _print(as_json: bool, result: dict[str, Any], show: Callable[[], None]) -> None:
    if as_json:
        print_json(result)
    else:
        show()
