"""Open a bundle, in a folder or at a URL, and read its files. Nothing here changes a bundle."""

import hashlib
import os
import re
import shlex
from dataclasses import dataclass
from pathlib import Path

import msgspec

from vitforge.bundle import downloads
from vitforge.bundle.manifest import FORMAT_VERSION, Manifest
from vitforge.bundle.migration import migrated
from vitforge.bundle.records import Artifact, ModelSpec
from vitforge.bundle.remote import RemoteFolder
from vitforge.caches import read_cache
from vitforge.errors import BundleError
from vitforge.host import is_url, local_path
from vitforge.precisions import CALIBRATED
from vitforge.redaction import redact

MANIFEST = "manifest.json"
# New files wait here under their hash until the manifest that lists them is in place.
INCOMING = "incoming"


@dataclass
class Bundle:
    path: Path
    manifest: Manifest

    @property
    def model(self) -> ModelSpec:
        return self.manifest.model

    @property
    def place(self) -> str:
        """What messages call it: its folder, or its URL without any secret."""
        return str(self.path)

    def command(self, verb: str, *options: str) -> str:
        """A vitforge command on this bundle, ready to paste.

        A packed bundle cannot be mended in place, so its commands are for the full one.
        """
        subject = ["MODEL", "-o"] if verb == "export" else []
        if self.manifest.is_packed and verb != "info":
            line = shlex.join(["vitforge", verb, *subject, "FULL_BUNDLE", *options])
            return f"`{line}` (then pack that bundle again)"
        return f"`{shlex.join(['vitforge', verb, *subject, self.place, *options])}`"

    def require_full(self) -> None:
        if self.manifest.is_packed:
            raise BundleError(
                f"{self.place} is a packed bundle: it can run its engines, but lacks the weights "
                "and graphs that this command needs. Run the command on the full bundle, and "
                "then pack that again."
            )

    def require(self, kind: str, precision: str | None = None) -> Artifact:
        artifact = self.manifest.find(kind, precision)
        if artifact is None:
            self.require_full()
            name = f"{precision} {kind}" if precision else kind
            raise BundleError(f"{self.place} has no {name}. Run {self._remake(kind, precision)}.")
        return artifact

    def read(self, artifact: Artifact) -> bytes:
        """The artifact's bytes, checked against its hash."""
        for path in self._places_of(artifact):
            if not path.resolve().is_relative_to(self.path.resolve()):
                raise BundleError(
                    f"{path} is a link that leads out of the bundle. {self.remedy(artifact)}"
                )
            try:
                return self._checked(artifact, path.read_bytes(), str(path))
            except (FileNotFoundError, NotADirectoryError):
                continue
        raise BundleError(f"{self.path / artifact.file} is missing. {self.remedy(artifact)}")

    def has_file(self, artifact: Artifact) -> bool:
        """Whether its file is there, at its full size. Unlike `is_intact`, it reads nothing."""
        paths = self._places_of(artifact)
        return any(path.is_file() and path.stat().st_size == artifact.size for path in paths)

    def is_intact(self, artifact: Artifact) -> bool:
        try:
            self.read(artifact)
        except BundleError:
            return False
        return True

    def remedy(self, artifact: Artifact) -> str:
        """What to do if the artifact's file is lost or damaged."""
        if self.manifest.is_packed:
            return "Restore it, or pack the full bundle again."
        # An engine that is its graph's own file comes back only with that graph.
        is_graph = artifact.kind == "engine" and not artifact.file.startswith("engines/")
        kind = "graph" if is_graph else artifact.kind
        return f"Restore it, or run {self._remake(kind, artifact.precision)}."

    def _places_of(self, artifact: Artifact) -> tuple[Path, Path]:
        return self.path / INCOMING / artifact.sha256, self.path / artifact.file

    def _checked(self, artifact: Artifact, data: bytes, name: str) -> bytes:
        if not _matches(artifact, data):
            raise BundleError(
                f"{name} does not match its hash in the manifest ({len(data):,} bytes; "
                f"{artifact.size:,} expected): it was cut short or changed. {self.remedy(artifact)}"
            )
        return data

    def _remake(self, kind: str, precision: str | None) -> str:
        if kind != "engine" and precision in CALIBRATED:
            return self.command("calibrate", "--images", "DIR", "--precision", precision)
        return self.command("build" if kind == "engine" else "export")


@dataclass
class RemoteBundle(Bundle):
    """A bundle at a URL. A file is downloaded when it is first read, and cached in `path`."""

    folder: RemoteFolder

    @property
    def place(self) -> str:
        return self.folder.shown

    def read(self, artifact: Artifact) -> bytes:
        entry, name = self.path / artifact.sha256, f"{artifact.file} of {self.place}"
        if _matches(artifact, cached := read_cache(entry)):
            return cached
        if (data := self.folder.read(artifact.file)) is None:
            raise BundleError(f"{name} is missing. {self.remedy(artifact)}")
        downloads.keep(entry, self._checked(artifact, data, name))
        return data

    def has_file(self, artifact: Artifact) -> bool:
        return self.folder.has(artifact.file, artifact.size)


def open_bundle(place: str | Path) -> Bundle:
    """`place` is a folder or an fsspec URL. The manifest is read afresh on every call."""
    if (path := local_path(place)) is None:
        return _open_remote(RemoteFolder(str(place)))
    try:
        text = (path / MANIFEST).read_bytes()
    except (FileNotFoundError, NotADirectoryError):
        text = None
    return Bundle(path, parse_manifest(text, str(path)))


def served_name(place: str | Path) -> str:
    """A bundle's name on a server: its folder's, its link's, or the last part of its URL's path."""
    if is_url(text := os.fspath(place)):
        return re.findall(r"[^/:@]+", redact(text).partition("?")[0])[-1]
    return os.path.basename(os.path.abspath(place))


class _Header(msgspec.Struct):
    format_version: int


def parse_manifest(text: bytes | None, place: str) -> Manifest:
    """`text` is None if the bundle at `place` has no manifest."""
    if text is None:
        raise BundleError(
            f"{place} is not a bundle: it has no {MANIFEST}. "
            "Make one with `vitforge deploy` or `vitforge export`."
        )
    name = f"{MANIFEST} of {place}" if is_url(place) else Path(place, MANIFEST)
    try:
        version = msgspec.json.decode(text, type=_Header).format_version
        if version > FORMAT_VERSION:
            raise BundleError(
                f"{place} has bundle format {version}, and this release reads up to "
                f"{FORMAT_VERSION}. Upgrade vitforge."
            )
        manifest = migrated(msgspec.json.decode(text, type=Manifest))
    except msgspec.DecodeError as error:
        raise BundleError(
            f"{name} is damaged or is not vitforge's ({error}). "
            "Restore it, or export to another folder."
        ) from error
    for artifact in manifest.artifacts:
        is_plain = re.fullmatch(r"(engines/)?\w[\w.-]*", artifact.file)
        if not is_plain or not re.fullmatch(r"[0-9a-f]{64}", artifact.sha256):
            raise BundleError(
                f"{name} lists {artifact.file!r}, which is not a file inside the "
                "bundle with a SHA-256 hash. Restore the manifest, or export to another folder."
            )
    return manifest


def _open_remote(folder: RemoteFolder) -> RemoteBundle:
    manifest = parse_manifest(folder.read(MANIFEST), folder.shown)
    cache = downloads.folder_for(folder.shown)
    downloads.prune(cache, {artifact.sha256 for artifact in manifest.artifacts})
    return RemoteBundle(cache, manifest, folder)


def _matches(artifact: Artifact, data: bytes) -> bool:
    return hashlib.sha256(data).hexdigest() == artifact.sha256
