"""Find a folder's images and draw a seeded sample of them."""

import hashlib
import logging
import os
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from vitforge.data.decoding import MAX_BYTES, SUFFIXES
from vitforge.errors import InputError

log = logging.getLogger(__name__)

_SYSTEM_FOLDERS = ("__MACOSX", "@eaDir")


@dataclass(frozen=True)
class MaskFile:
    """An image's label mask. With `white_is_class`, it writes class 1 of two as 255."""

    path: Path
    white_is_class: bool = False


# A label that is not one class: the indices of several, a regression's values, or a mask.
Target = frozenset[int] | tuple[float, ...] | MaskFile


@dataclass(frozen=True)
class ImageFile:
    path: Path
    label: int | None = None
    target: Target | None = None


@dataclass(frozen=True)
class Sample:
    """Distinct files in a seeded order. `digests` are of their bytes; `found` counts all files."""

    files: tuple[ImageFile, ...]
    digests: tuple[str, ...]
    found: int

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, part: slice) -> "Sample":
        return Sample(self.files[part], self.digests[part], self.found)

    @cached_property
    def key(self) -> str:
        """Changes with any image's content or label, and not with the folder's place."""
        lines = sorted(
            f"{d} {_label_text(f)}" for d, f in zip(self.digests, self.files, strict=True)
        )
        return hashlib.sha256("\n".join(lines).encode()).hexdigest()


def find_images(root: Path) -> list[Path]:
    """The image files under `root`, sorted; or `root` itself if it is a file."""
    if root.is_file():
        return [root]
    if not root.is_dir():
        raise InputError(f"{root} does not exist. Name a folder of images.")
    paths = []
    for path in sorted(walk_images(root)):
        if has_image_suffix(path.name):
            paths.append(path)
        else:
            log.warning("Skipped: %s is a dead link, or a folder that cannot be listed.", path)
    if not paths:
        raise InputError(f"{root} holds no images. Name a folder with JPEG, PNG or WebP files.")
    return paths


def draw_sample(files: Sequence[ImageFile], limit: int | None) -> Sample:
    """Up to `limit` files of distinct content, taken from each class (or folder) in turn."""
    groups: dict[int | Path, list[ImageFile]] = defaultdict(list)
    for file in _shuffled(files):
        groups[file.path.parent if file.label is None else file.label].append(file)
    chosen: dict[str, ImageFile] = {}
    for file in _in_turn(list(groups.values())):
        if len(chosen) == limit:
            break
        chosen.setdefault(_digest(file.path), file)
    return Sample(tuple(chosen.values()), tuple(chosen), len(files))


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name in _SYSTEM_FOLDERS


def has_image_suffix(name: str) -> bool:
    return os.path.splitext(name)[1].lower() in SUFFIXES


def walk_images(folder: Path, ancestors: frozenset[str] = frozenset()) -> Iterator[Path]:
    """The image files under `folder`, leaving out the folders whose real paths are `ancestors`.

    Symbolic links are followed, since data sets are often made of them, but each real folder is
    listed once. A dead link, or a folder that cannot be listed, may stand for images. It is yielded
    like one, so that the attempt to read it names it.
    """
    seen, pending = set(ancestors), deque([folder])
    top = Path(os.path.realpath(folder))
    while pending:
        current = pending.popleft()
        if (real := os.path.realpath(current)) in seen or Path(real) in top.parents:
            continue
        seen.add(real)
        folders, links = [], []
        try:
            with os.scandir(current) as entries:
                for entry in entries:
                    if is_hidden(entry.name):
                        continue
                    if entry.is_dir(follow_symlinks=False):
                        folders.append(Path(entry))
                    elif entry.is_symlink() and not os.path.isfile(entry):
                        links.append(Path(entry))
                    elif has_image_suffix(entry.name):
                        yield Path(entry)
        except OSError:
            yield current
        pending.extendleft(sorted(folders, reverse=True))
        # Links wait until last, so that a folder goes by its own name where it has one here.
        pending.extend(sorted(links))


def _shuffled(files: Iterable[ImageFile]) -> list[ImageFile]:
    # Ordered by a hash of the name, so that adding one file does not redraw the whole sample.
    return sorted(files, key=lambda file: hashlib.sha256(os.fsencode(file.path.name)).digest())


def _in_turn(groups: list[list[ImageFile]]) -> Iterator[ImageFile]:
    turns: dict[int, list[ImageFile]] = defaultdict(list)
    for group in groups:
        for turn, file in enumerate(group):
            turns[turn].append(file)
    return (file for files in turns.values() for file in files)


def _label_text(file: ImageFile) -> str:
    if isinstance(file.target, MaskFile):
        return _digest(file.target.path)
    if isinstance(file.target, frozenset):
        return str(sorted(file.target))
    return str(file.target or file.label)


def _digest(path: Path) -> str:
    try:
        with path.open("rb") as file:
            if os.fstat(file.fileno()).st_size <= MAX_BYTES:
                return hashlib.sha256(file.read()).hexdigest()
    except OSError:
        pass
    return f"unreadable {path!r}"  # kept, so that decoding reports and counts it
