"""Open a bundle and read its files. Nothing here writes."""

import hashlib
import os
import re
import shlex
from dataclasses import dataclass
from pathlib import Path

import msgspec

from vitforge.bundle.manifest import FORMAT_VERSION, Manifest
from vitforge.bundle.migration import migrated
from vitforge.bundle.records import Artifact, ModelSpec
from vitforge.errors import BundleError
from vitforge.precisions import CALIBRATED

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

    def command(self, verb: str, *options: str) -> str:
        """A vitforge command on this bundle, ready to paste."""
        subject = ["MODEL", "-o"] if verb == "export" else []
        return f"`{shlex.join(['vitforge', verb, *subject, str(self.path), *options])}`"

    def require(self, kind: str, precision: str | None = None) -> Artifact:
        artifact = self.manifest.find(kind, precision)
        if artifact is None:
            name = f"{precision} {kind}" if precision else kind
            raise BundleError(f"{self.path} has no {name}. Run {self._remake(kind, precision)}.")
        return artifact

    def read(self, artifact: Artifact) -> bytes:
        """The artifact's bytes, checked against its hash."""
        # An engine that is its graph's own file comes back only with that graph.
        kind = (
            artifact.kind
            if artifact.file.startswith("engines/") or artifact.kind != "engine"
            else "graph"
        )
        remedy = f"Restore it, or run {self._remake(kind, artifact.precision)}."
        final = self.path / artifact.file
        for path in (self.path / INCOMING / artifact.sha256, final):
            if not path.resolve().is_relative_to(self.path.resolve()):
                raise BundleError(f"{path} is a link that leads out of the bundle. {remedy}")
            try:
                data = path.read_bytes()
            except (FileNotFoundError, NotADirectoryError):
                continue
            if hashlib.sha256(data).hexdigest() != artifact.sha256:
                raise BundleError(
                    f"{path} does not match its hash in the manifest ({len(data):,} bytes; "
                    f"{artifact.size:,} expected): it was cut short or changed. {remedy}"
                )
            return data
        raise BundleError(f"{final} is missing. {remedy}")

    def is_intact(self, artifact: Artifact) -> bool:
        try:
            self.read(artifact)
        except BundleError:
            return False
        return True

    def _remake(self, kind: str, precision: str | None) -> str:
        if kind != "engine" and precision in CALIBRATED:
            return self.command("calibrate", "--images", "DIR", "--precision", precision)
        return self.command("build" if kind == "engine" else "export")


def served_name(path: str | Path) -> str:
    """A bundle's name on a server: its folder's, or the link's that leads to it."""
    return os.path.basename(os.path.abspath(path))


class _Header(msgspec.Struct):
    format_version: int


def open_bundle(path: str | Path) -> Bundle:
    path = Path(path)
    try:
        text = (path / MANIFEST).read_bytes()
        version = msgspec.json.decode(text, type=_Header).format_version
        if version > FORMAT_VERSION:
            raise BundleError(
                f"{path} has bundle format {version}, and this release reads up to "
                f"{FORMAT_VERSION}. Upgrade vitforge."
            )
        manifest = migrated(msgspec.json.decode(text, type=Manifest))
    except (FileNotFoundError, NotADirectoryError) as error:
        raise BundleError(
            f"{path} is not a bundle: it has no {MANIFEST}. "
            "Make one with `vitforge deploy` or `vitforge export`."
        ) from error
    except msgspec.DecodeError as error:
        raise BundleError(
            f"{path / MANIFEST} is damaged or is not vitforge's ({error}). "
            "Restore it, or export to another folder."
        ) from error
    for artifact in manifest.artifacts:
        is_plain = re.fullmatch(r"(engines/)?\w[\w.-]*", artifact.file)
        if not is_plain or not re.fullmatch(r"[0-9a-f]{64}", artifact.sha256):
            raise BundleError(
                f"{path / MANIFEST} lists {artifact.file!r}, which is not a file inside the "
                "bundle with a SHA-256 hash. Restore the manifest, or export to another folder."
            )
    return Bundle(path, manifest)
