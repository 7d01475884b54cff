"""Bring the user's own transform and saved outputs into parity, so that it starts at the file."""

import hashlib
import logging
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from vitforge.bundle import ModelSpec
from vitforge.data.decoding import decode
from vitforge.data.loading import LoadedImage, batched
from vitforge.data.output_errors import LIMIT, OutputErrors, describe_mismatch
from vitforge.data.saved_outputs import SavedOutputs, read_saved_outputs
from vitforge.data.transforms import Transform, apply_transform
from vitforge.engines.runner import Batch, Runner
from vitforge.outputs import Outputs
from vitforge.progress import track
from vitforge.verify.parity import BATCH

log = logging.getLogger(__name__)


class TransformRunner:
    """Answers our pixels with `module`'s outputs for the user's transform of their files.

    `module` takes normalised floats. Every image must first have passed through `noting`.
    """

    def __init__(self, module: Runner, transform: Transform, model: ModelSpec) -> None:
        self._module, self._transform, self._model = module, transform, model
        self._paths: dict[bytes, Path] = {}

    def noting(self, images: Iterable[LoadedImage]) -> Iterator[LoadedImage]:
        for image in images:
            self._paths[_digest(self._model.as_input(image.pixels[None])[0])] = image.path
            yield image

    def run(self, batch: Batch, crowded: bool = False) -> Outputs:
        recipe = self._model.preprocess
        pictures = (
            decode(
                self._paths[_digest(row)], bit_depth=recipe.bit_depth, background=recipe.background
            )
            for row in np.asarray(batch)
        )
        return self._module.run(np.stack([apply_transform(self._transform, p) for p in pictures]))

    def close(self) -> None:
        self._module.close()


def read_expected(file: str | Path, folders: Sequence[str | Path]) -> SavedOutputs:
    saved = read_saved_outputs(Path(file), [Path(folder) for folder in folders])
    if saved.absent:
        log.warning(
            "%d rows of %s name no image (first: %s).", len(saved.absent), file, saved.absent[0]
        )
    return saved


def find_mismatch(
    saved: SavedOutputs, reference: Runner, model: ModelSpec, limit: int | None
) -> str | None:
    """How the reference, on our pixels, differs from the first `limit` saved outputs, if so."""
    measure, rows = OutputErrors(saved, model.output_shapes), range(len(saved.paths))[:limit]
    errors: list[float] = []
    for batch in batched(track(rows, f"Checking {saved.file.name}", len(rows)), BATCH):
        pixels = np.stack([model.preprocess(saved.paths[row]) for row in batch])
        errors += measure.of(reference.run(model.as_input(pixels)), batch).tolist()
    worst = int(np.argmax(errors))
    if errors[worst] <= LIMIT:
        log.info("The FP32 model gives the outputs of %d images in %s.", len(rows), saved.file)
        return None
    count = sum(error > LIMIT for error in errors)
    return f"on {count} of {len(rows)} images, {describe_mismatch(saved, worst, errors[worst])}"


def _digest(pixels: np.ndarray) -> bytes:
    return hashlib.sha256(np.ascontiguousarray(pixels).data).digest()
