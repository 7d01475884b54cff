"""Write a packed bundle to a folder or a URL, in place of an earlier one and of nothing else.

A folder is changed as any bundle is. An object store has no renaming and no lock, so there each
file's name holds its hash: new files never overwrite the old, and writing the manifest commits.
"""

import logging
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from vitforge.bundle.manifest import Manifest
from vitforge.bundle.reading import MANIFEST, open_bundle, parse_manifest
from vitforge.bundle.records import Artifact
from vitforge.bundle.remote import RemoteFolder
from vitforge.bundle.writing import check_output_folder, edit_bundle
from vitforge.errors import BundleError, InputError
from vitforge.host import local_path

log = logging.getLogger(__name__)

_HASHED_NAME = re.compile(r"(engines/)?[\w.-]+\.sha256-[0-9a-f]{16}\.\w+")


def check_destination(place: str | Path) -> None:
    """Refuse anything but a packed bundle, or a place that is new or empty."""
    if (path := local_path(place)) is None:
        _earlier_at(RemoteFolder(str(place)))
    else:
        _earlier_in(path)


def write_packed(place: str | Path, manifest: Manifest, contents: Mapping[str, bytes]) -> None:
    """`contents` has each artifact's bytes, by its hash."""
    if (path := local_path(place)) is None:
        _upload(RemoteFolder(str(place)), manifest, contents)
        return
    with edit_bundle(path, model=manifest.model) as draft:
        for file in sorted(_files(manifest) - _files(_earlier_in(path))):
            if (path / file).exists():
                raise BundleError(
                    f"{path / file} is not part of the bundle there, and packing would overwrite "
                    "it. Move it, or name another folder."
                )
        for data in contents.values():
            draft.stage(data)
        draft.manifest = manifest


def _upload(folder: RemoteFolder, manifest: Manifest, contents: Mapping[str, bytes]) -> None:
    earlier = _earlier_at(folder)
    manifest = replace(manifest, artifacts=tuple(map(_named_by_hash, manifest.artifacts)))
    for file, sha256 in {each.file: each.sha256 for each in manifest.artifacts}.items():
        folder.write(file, contents[sha256])
    folder.write(MANIFEST, manifest.as_json())
    try:
        for file in sorted((_files(earlier) - _files(manifest)).intersection(folder.files())):
            folder.delete(file)
    except BundleError as error:
        log.warning("The new bundle is in place, but the old one's files remain. %s", error)


def _named_by_hash(artifact: Artifact) -> Artifact:
    if _HASHED_NAME.fullmatch(artifact.file):
        return artifact
    stem, _, suffix = artifact.file.rpartition(".")
    return replace(artifact, file=f"{stem}.sha256-{artifact.sha256[:16]}.{suffix}")


def _earlier_in(path: Path) -> Manifest | None:
    check_output_folder(path)
    return _if_packed(open_bundle(path).manifest, str(path)) if (path / MANIFEST).exists() else None


def _earlier_at(folder: RemoteFolder) -> Manifest | None:
    if folder.is_web:
        raise InputError(
            f"{folder.shown} is a web address, which can be read but not written. Pack to a "
            "folder, and copy that to the web server."
        )
    if MANIFEST in (files := folder.files()):
        return _if_packed(parse_manifest(folder.read(MANIFEST), folder.shown), folder.shown)
    # A first upload that was cut short leaves only files that are named by their hashes.
    if not all(map(_HASHED_NAME.fullmatch, files)):
        raise BundleError(
            f"{folder.shown} holds other files, so it is left as it is. Name a new or empty folder."
        )
    return None


def _if_packed(manifest: Manifest, place: str) -> Manifest:
    if not manifest.is_packed:
        raise BundleError(
            f"{place} is a full bundle, whose weights and graphs packing would delete, so it is "
            "left as it is. Name a new or empty folder."
        )
    return manifest


def _files(manifest: Manifest | None) -> set[str]:
    return {artifact.file for artifact in manifest.artifacts} if manifest else set()
