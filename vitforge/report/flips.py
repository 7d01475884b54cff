"""The page of images whose answer changed. It shows user images, so it stays out of bundles."""

import base64
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from vitforge.bundle import ModelSpec, ParityReport
from vitforge.data.masks import as_jpeg, laid_over, palette
from vitforge.errors import ImageError
from vitforge.report.pages import render
from vitforge.tasks.results import Flip
from vitforge.tasks.table import task_of

THUMBNAIL = (224, 224)
_MARK = (255, 0, 64)


def flips_page(
    model: ModelSpec, reports: Sequence[ParityReport], flips: dict[str, list[Flip]], root: Path
) -> str:
    """`flips` has each engine's, worst first."""
    task, names = task_of(model), model.classes.names
    colours = {
        name: rgb.tobytes().hex() for name, rgb in zip(names, palette(len(names)), strict=False)
    }
    return render(
        "flips.html",
        model=model,
        task=task,
        engines=[(report, flips.get(report.name, [])) for report in reports],
        pictures=lambda flip: {name: _data_url(x) for name, x in _pictures(model, flip).items()},
        colours=colours if task.has_masks else {},
        score_format=".7g" if "values" in task.fields else ".1%",
        name_of=lambda flip: flip.path.name if flip.path == root else flip.path.relative_to(root),
    )


def _pictures(model: ModelSpec, flip: Flip) -> dict[str, Image.Image]:
    """By caption: the input that the model saw, or each mask over it and where they differ."""
    try:
        pixels = model.preprocess.as_rgb(model.preprocess(flip.path))
    except ImageError:  # it has gone since it was judged
        pixels = np.full((*model.preprocess.size, 3), 128, np.uint8)
    picture = Image.fromarray(pixels)
    picture.thumbnail(THUMBNAIL)
    if flip.masks is None:
        return {"": picture}
    wanted, answer = flip.masks
    # Any changed pixel marks its whole place in the thumbnail, so that a thin edge still shows.
    changed = Image.fromarray((wanted != answer).astype(np.float32))
    changed = changed.resize(picture.size, Image.Resampling.BOX)
    marked = np.array(picture.convert("L").convert("RGB")) // 2
    marked[np.asarray(changed) > 0] = _MARK
    classes = len(model.classes.names)
    return {
        "reference": laid_over(picture, wanted, classes),
        "engine": laid_over(picture, answer, classes),
        "where they differ": Image.fromarray(marked),
    }


def _data_url(picture: Image.Image) -> str:
    return "data:image/jpeg;base64," + base64.b64encode(as_jpeg(picture)).decode()
