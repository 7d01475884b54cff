"""The page of images whose class changed. It shows user images, so it stays out of bundles."""

import base64
import io
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from PIL import Image

from vitforge.bundle import ModelSpec, ParityReport
from vitforge.errors import ImageError
from vitforge.report.pages import render
from vitforge.tasks.results import Flip

SHOWN_PER_ENGINE = 200
THUMBNAIL = (224, 224)


def flips_page(
    model: ModelSpec, reports: Sequence[ParityReport], flips: dict[str, list[Flip]], root: Path
) -> str:
    def thumbnail(flip: Flip) -> str:
        """The crop that the model saw, with none of the file's metadata."""
        jpeg = io.BytesIO()
        with suppress(ImageError):  # it has gone since it was judged
            picture = Image.fromarray(model.preprocess.as_rgb(model.preprocess(flip.path)))
            picture.thumbnail(THUMBNAIL)
            picture.save(jpeg, "JPEG", quality=85)
        return "data:image/jpeg;base64," + base64.b64encode(jpeg.getvalue()).decode()

    def surest_first(report: ParityReport) -> list[Flip]:
        """Worst first: those where the reference most clearly preferred its own class."""
        return sorted(
            flips.get(report.name, []),
            key=lambda flip: flip.reference_probabilities[0] - flip.reference_probabilities[1],
        )

    return render(
        "flips.html",
        model=model,
        engines=[(report, surest_first(report)) for report in reports],
        shown=SHOWN_PER_ENGINE,
        thumbnail=thumbnail,
        name_of=lambda flip: flip.path.name if flip.path == root else flip.path.relative_to(root),
    )
