"""The images that a stage works on."""

import logging
from pathlib import Path

from vitforge.bundle import ModelSpec
from vitforge.data.folders import ImageFile, Sample, draw_sample, find_images
from vitforge.errors import InputError
from vitforge.options import LabelOptions
from vitforge.tasks.table import task_of

log = logging.getLogger(__name__)


def sample_images(
    folder: str | Path,
    limit: int | None,
    model: ModelSpec | None = None,
    labels: str | Path | None = None,
    options: LabelOptions | None = None,
) -> Sample:
    """Up to `limit` distinct images. With `model`, they are labelled as its task reads labels."""
    if limit is not None and limit < 1:
        raise InputError(f"The image limit must be 1 or more, not {limit}.")
    if model is None:
        files = [ImageFile(path) for path in find_images(Path(folder))]
    else:
        label_file = Path(labels) if labels else None
        files = task_of(model).read_labels(
            model, Path(folder), label_file, options or LabelOptions()
        )
    sample = draw_sample(files, limit)
    if len(sample) < len(files):
        why = "a seeded sample" if len(sample) == limit else "the rest are copies"
        log.warning("Using %d of the %d images in %s: %s.", len(sample), len(files), folder, why)
    return sample
