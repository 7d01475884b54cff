"""Change a bundle in one atomic step.

New files are synced into `incoming/` under their hashes; replacing the manifest commits; only then
do they take their real names. Readers look in both places, so a kill at any point leaves either
the old state or the new one whole. The next writer finishes the renaming, and deletes what only
the old manifest (kept in `incoming/` until then) lists.
"""

import hashlib
import logging
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from vitforge.bundle.manifest import FORMAT_VERSION, Manifest
from vitforge.bundle.reading import INCOMING, MANIFEST, Bundle, open_bundle
from vitforge.bundle.records import Artifact, ModelSpec, ParityReport, SelfCheck, Target, Timing
from vitforge.errors import BundleError
from vitforge.host import local_path, require_local
from vitforge.redaction import redact

log = logging.getLogger(__name__)

LOCK = ".vitforge.lock"


@dataclass
class Draft(Bundle):
    """A bundle as it will be once the edit commits. If `is_throwaway`, it is never committed.

    `rewritten` has each old hash that `rewrite` replaced, with the artifact's new form.
    """

    is_throwaway: bool = False
    rewritten: list[tuple[str, Artifact]] = field(default_factory=list)

    def reusable(
        self, kind: str, precision: str | None, recipe: str, target: Target | None = None
    ) -> Artifact | None:
        """The artifact already made by `recipe` from the current sources, if it is intact."""
        held = self.manifest.find(kind, precision, target)
        return held if held and held.recipe == recipe and self.is_intact(held) else None

    def add(
        self, kind: str, file: str, data: bytes, sources: list[Artifact], **fields: Any
    ) -> Artifact:
        hashes = tuple(source.sha256 for source in sources)
        artifact = Artifact.of(kind, file, data, sources=hashes, **fields)
        if artifact not in self.manifest.artifacts or not self.is_intact(artifact):
            self.stage(data)
            self.manifest = self.manifest.with_artifact(artifact)
        return artifact

    def rewrite(self, artifact: Artifact, data: bytes) -> None:
        """Give a file other bytes that compute the same. Unlike `add`, it voids nothing."""
        new = Artifact.of(artifact.kind, artifact.file, data)
        self.stage(data)
        self.manifest = self.manifest.with_rewritten(artifact.sha256, new)
        self.rewritten.append((artifact.sha256, new))

    def stage(self, data: bytes) -> None:
        """Write a file, which the commit keeps if the manifest then lists its hash."""
        _write_whole(self.path / INCOMING / hashlib.sha256(data).hexdigest(), data, self.path)

    def add_as_engine(self, graph: Artifact, target: Target, recipe: str) -> Artifact:
        """List a graph's own file as an engine, for a backend that runs it unchanged."""
        engine = replace(
            graph, kind="engine", target=target, sources=(graph.sha256,), recipe=recipe, details={}
        )
        self.manifest = self.manifest.with_artifact(engine)
        return engine

    def record(self, result: SelfCheck | ParityReport | Timing) -> None:
        self.manifest = self.manifest.with_result(result)


@contextmanager
def edit_bundle(
    path: str | Path, *, model: ModelSpec | None = None, allow_read_only: bool = False
) -> Iterator[Draft]:
    """Lock the bundle and yield a draft, which commits unless the block raises.

    With `model`, the bundle is created if need be, and loses what depended on another model.
    With `allow_read_only`, an unwritable bundle yields a draft that is thrown away.
    """
    path = folder_of(path)
    is_new = not path.exists()
    if model is None:
        bundle = open_bundle(path)
        if allow_read_only and not os.access(path, os.W_OK):
            log.warning("%s is read-only, so these results are not recorded in it.", path)
            yield Draft(path, bundle.manifest, is_throwaway=True)
            return
    else:
        check_output_folder(path)
    try:
        with _locked(path), _transaction(path, model) as draft:
            yield draft
    finally:
        if is_new and not (path / MANIFEST).exists():
            with suppress(OSError):
                (path / LOCK).unlink(missing_ok=True)
                path.rmdir()


def folder_of(bundle: str | Path) -> Path:
    """For the commands that cannot work on a bundle at a URL."""
    if (path := local_path(bundle)) is None:
        raise BundleError(
            f"{redact(str(bundle))} is a URL, and this command needs the bundle in a folder on "
            "this machine. Copy it here first."
        )
    return path


def check_output_folder(path: Path) -> None:
    """Refuse anything but a bundle, an empty folder, or what a killed first export left."""
    require_local(path)
    if (path / MANIFEST).exists():
        open_bundle(path)
    elif path.exists():
        ours = {LOCK, INCOMING} if (path / LOCK).exists() else set()
        if not path.is_dir() or set(os.listdir(path)) - ours:
            raise BundleError(
                f"{path} exists and is not a bundle, so it is left as it is. "
                "Name a new or empty folder."
            )


@contextmanager
def _locked(path: Path) -> Iterator[None]:
    lock = FileLock(path / LOCK)
    with _explained(path):
        path.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire(blocking=False)
        except Timeout:
            log.warning("Waiting for another command to finish writing %s.", path)
            lock.acquire()
    try:
        yield
    finally:
        lock.release()


@contextmanager
def _transaction(path: Path, model: ModelSpec | None) -> Iterator[Draft]:
    before = open_bundle(path).manifest if model is None else _manifest_in(path)
    _settle(path)
    if before is None:
        assert model is not None
        draft = Draft(path, Manifest(FORMAT_VERSION, model))
    else:
        draft = Draft(path, before.with_model(model) if model else before)
    try:
        yield draft
        if draft.manifest != before:
            if (path / MANIFEST).exists():
                _write_whole(path / INCOMING / MANIFEST, (path / MANIFEST).read_bytes(), path)
            _write_whole(path / MANIFEST, draft.manifest.as_json(), path)
    finally:
        _settle(path)


def _settle(path: Path) -> None:
    """Give committed files their names, delete those they replace, and discard the rest.

    The manifest is read back, not passed in: an interrupt can land on either side of the commit.
    """
    incoming = path / INCOMING
    if not incoming.exists():
        return
    current, previous = (_files(_manifest_in(folder)) for folder in (path, incoming))
    with _explained(path):
        for file in sorted(current.keys() | previous.keys()):
            final = path / file
            if not final.parent.resolve().is_relative_to(path.resolve()):
                raise BundleError(f"{final.parent} leads out of the bundle. Remove the link.")
            if file not in current:
                final.unlink(missing_ok=True)
            elif (staged := incoming / current[file]).exists():
                final.parent.mkdir(exist_ok=True)
                if any(other > file and current[other] == staged.name for other in current):
                    _write_whole(final, staged.read_bytes(), path)  # a later file is equal to it
                else:
                    os.replace(staged, final)
                _sync_folder(final.parent)
        shutil.rmtree(incoming)


def _manifest_in(folder: Path) -> Manifest | None:
    return open_bundle(folder).manifest if (folder / MANIFEST).exists() else None


def _files(manifest: Manifest | None) -> dict[str, str]:
    return {artifact.file: artifact.sha256 for artifact in manifest.artifacts} if manifest else {}


def _write_whole(target: Path, data: bytes, root: Path) -> None:
    partial = root / INCOMING / "partial"
    with _explained(root):
        partial.parent.mkdir(exist_ok=True)
        with partial.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, target)
        _sync_folder(target.parent)


def _sync_folder(folder: Path) -> None:
    if os.name == "posix":  # Windows cannot open a folder
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextmanager
def _explained(root: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise BundleError(
            f"Cannot write to {root}: {error.strerror or error}. What it held is still usable. "
            "Free some space or fix the permissions, and run the command again."
        ) from error
