"""Find out whether the answers of earlier runs still hold."""

import os
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from vitforge.data.loading import batched
from vitforge.host import is_url
from vitforge.service.offline.entries import Entry
from vitforge.service.offline.listing import Listing, entry_of
from vitforge.service.offline.storage import URL_READERS
from vitforge.service.offline.urls import in_local_archive


class Earlier(NamedTuple):
    """An image that has an answer. `listed` is its number in this run's listing, if it is there."""

    id: int
    identity: str
    path: str
    version: str
    listed: int | None


class Finding(NamedTuple):
    """`path` leads to the image from here. `version` is None if it is gone, or empty if unknown."""

    earlier: Earlier
    path: str
    version: str | None


def look_again(images: Iterable[Earlier], listing: Listing) -> Iterator[Finding]:
    """A URL that this run neither names nor walks over is left out: its secrets were not kept."""
    with ThreadPoolExecutor(URL_READERS) as pool:
        for some in batched(images, 32 * URL_READERS):
            remote: list[tuple[Earlier, Entry]] = []
            for each in some:
                if not is_url(each.identity):
                    yield _on_disk(each, listing)
                elif each.listed is not None:
                    remote.append((each, listing.entry(each.listed)))
                elif entry := listing.within_walked(each.identity):
                    remote.append((each, entry))
                elif member := in_local_archive(each.identity):
                    archive, url = member
                    is_same = entry_of(each.path, listing.disk).identity == each.identity
                    exists = os.path.exists(archive)
                    yield Finding(each, each.path if is_same else url, "" if exists else None)
            versions = pool.map(listing.storages.version, [entry for _, entry in remote])
            for (each, _), version in zip(remote, versions, strict=True):
                yield Finding(each, each.path, version)


def _on_disk(earlier: Earlier, listing: Listing) -> Finding:
    now = entry_of(earlier.path, listing.disk)
    if now.identity != earlier.identity:  # it was named from another folder, or a link has moved
        now = listing.disk.entry(earlier.identity)
    return Finding(earlier, now.path, now.version or None)
