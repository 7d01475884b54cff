"""Find the recipe with which a model gives a user's saved outputs, or check a stated one."""

import itertools
import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from vitforge.data import decoding
from vitforge.data.output_errors import LIMIT, OutputErrors, describe_mismatch
from vitforge.data.preprocess import IMAGENET_MEAN, IMAGENET_STD, PICTURE_FILLS, Preprocess
from vitforge.data.recipe_options import as_flags, options_for
from vitforge.data.recipe_search import Candidate, Fields, RecipeSearch
from vitforge.data.saved_outputs import SavedOutputs
from vitforge.errors import ImageError, InputError, WrongResultError
from vitforge.outputs import Outputs, join_batches

log = logging.getLogger(__name__)

Run = Callable[[NDArray[np.float32]], Outputs]

# The most recipes tried, images that confirm one, and images whose shapes are looked at.
_BUDGET, _CHECKS, _SHAPES = 200, 16, 2000
_BATCH = 4
_CROPS = (0.875, 0.9, 224 / 232, 1, 0.95, 0.8)
_NORMALISATIONS = (
    (IMAGENET_MEAN, IMAGENET_STD),
    (0.5, 0.5),
    (0, 1),
    (0, 1 / 255),
    ((0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)),  # CLIP's
)
_RARE_STDS = [std for _, std in _NORMALISATIONS[3:]]
_GREY_NORMALISATIONS = ((0.485, 0.229), (0.449, 0.226))
_RESIZERS = (
    {"interpolation": "bilinear"},
    {"interpolation": "bicubic"},
    {"resizer": "opencv", "interpolation": "bilinear"},
    {"resizer": "opencv", "interpolation": "bicubic"},
)
# How many of `_fits` are tried with every usual resizer and normalisation.
_USUAL_FITS = 8
_FILLS = (0, 114, 128, 255, (124, 116, 104), *PICTURE_FILLS)


class RecipeMismatchError(WrongResultError):
    """A stated recipe does not give the saved outputs. `found` is one that does, if any."""

    def __init__(self, message: str, found: Preprocess | None = None) -> None:
        super().__init__(message)
        self.found = found


def recipe_of_outputs(
    saved: SavedOutputs,
    run: Run,
    size: tuple[int, int],
    fixed: Fields,
    stated: Preprocess | None,
    *,
    is_binding: bool,
) -> Preprocess:
    """`stated`, if it gives the saved outputs. Otherwise one that does, with the `fixed` fields.

    If `stated` is the user's own word, `is_binding` makes any other an error that names it.
    """
    evidence = _OutputEvidence(saved, run, size, fixed)
    colours = _colours(stated)
    if stated:
        errors = evidence.errors(stated, evidence.checks)
        if errors.max() <= 1:
            return stated
        mismatch = evidence.describe(evidence.checks[errors.argmax()], errors.max())

    log.info("Searching for the recipe that gives %s.", saved.file)
    fits = _fits(size)
    search = RecipeSearch(evidence, size, [*fits, *colours], fixed)
    starts = [colours[0] | fit | resizer for fit in fits[:4] for resizer in _RESIZERS[:3]]
    starts += [fit | colour for colour in colours for fit in fits[:3]]
    found = search.run(starts, evidence.searched, evidence.checks, _BUDGET)
    if not found.matches:
        # A model with few outputs can be as far off with one wrong choice as with three, which
        # misleads the search. One picture is enough to rule out each of the usual combinations.
        usual = [c for c in colours if c["channels"] != "grey" and c["std"] not in _RARE_STDS]
        product = itertools.product(usual, fits[:_USUAL_FITS], _RESIZERS)
        if start := search.first_match((a | b | c for a, b, c in product), evidence.searched):
            found = search.run([start], evidence.searched, evidence.checks, _BUDGET)
    flags = as_flags(options_for(found.recipe))
    if stated and is_binding:
        remedy = f"They match with `{flags}`." if found.matches else "No other was found to."
        raise RecipeMismatchError(
            f"With {stated}, {mismatch}. {remedy} Nothing was written.",
            found.recipe if found.matches else None,
        )
    if not found.matches:
        raise WrongResultError(
            f"No recipe gives the saved outputs. With the closest, `{flags}`, "
            f"{evidence.describe(found.picture, found.error)}. Check that they are these weights', "
            f"in eval mode. If the input is not {size[0]}x{size[1]} give --size, and if the "
            "normalisation is your data's own give --mean and --std. Or give transform=."
        )
    _require_decisive(search, evidence, found)
    return found.recipe


def _require_decisive(search: RecipeSearch, evidence: "_OutputEvidence", found: Candidate) -> None:
    """Square pictures cannot tell a crop from a squash, nor few digits two filters apart."""
    other_filter = "bicubic" if found.recipe.interpolation == "bilinear" else "bilinear"
    changes: list[Fields] = [{"fit": fit} for fit in ("cover", "squash", "letterbox")]
    for change in (*changes, {"interpolation": other_filter}):
        rival = search.recipe(found.fields | change)
        if rival is None or rival == found.recipe:
            continue
        pictures = (evidence.searched, evidence.checks)
        if all(evidence.errors(rival, each).max() <= 1 for each in pictures):
            raise InputError(
                f"{evidence.saved.file} fits more than one recipe, as it does if all its pictures "
                "are square or it has few digits. Add wide and tall pictures, or give the options "
                f"that are yours: `{as_flags(options_for(found.recipe))}` or "
                f"`{as_flags(options_for(rival))}` or another that equals them on those pictures."
            )


def _fits(size: tuple[int, int]) -> list[Fields]:
    """The usual ways to fit a picture, commonest first."""

    def fit(name: str, crop: float = 1, fill: object = 0, **more: object) -> Fields:
        resize = tuple(int(side / crop + 1e-6) for side in size)
        return {"fit": name, "resize": resize, "fill": fill, "pad_first": False, **more}

    return [
        *(fit("squash"), fit("cover", _CROPS[0]), fit("letterbox")),
        *(fit("cover", crop) for crop in _CROPS[1:]),
        *(fit("cover") | {"resize": min(size) + more} for more in (16, 32, 64)),
        *(fit("squash", crop) for crop in _CROPS[:2]),
        *(fit("letterbox", fill=fill) for fill in _FILLS[1:]),
        *(fit("letterbox", fill=fill, placement="corner") for fill in _FILLS[:2]),
        *(fit("letterbox", fill=fill, pad_first=True) for fill in (0, 255)),
    ]


def _colours(stated: Preprocess | None) -> list[Fields]:
    pairs = [(stated.mean, stated.std)] if stated else []
    reversed_imagenet = (IMAGENET_MEAN[::-1], IMAGENET_STD[::-1])
    return [
        {"channels": channels, "mean": mean, "std": std}
        for channels, more in (
            ("rgb", ()),
            ("bgr", (reversed_imagenet,)),
            ("grey", _GREY_NORMALISATIONS),
        )
        for mean, std in (*pairs, *_NORMALISATIONS[: None if channels == "rgb" else 3], *more)
    ]


class _OutputEvidence:
    """The saved outputs. `searched` pictures try every recipe, and `checks` confirm the best."""

    def __init__(self, saved: SavedOutputs, run: Run, size: tuple[int, int], fixed: Fields) -> None:
        self.saved, self._run = saved, run
        self._decoding: Fields = {name: fixed.get(name) for name in ("bit_depth", "background")}
        example = run(np.zeros((1, 3, *size), np.float32))
        self._errors = OutputErrors(saved, {name: x.shape[1:] for name, x in example.items()})
        self._picture = lru_cache(maxsize=8)(self._decoded)

        self._rows: list[int] = []
        self.shapes: list[tuple[int, int]] = []
        is_colour = []
        for row, path in enumerate(saved.paths[:_SHAPES]):
            with suppress(ImageError):  # parity names the unreadable ones
                header = decoding.read_header(decoding.read_file(path, ""), decoding.MAX_PIXELS)
                is_turned = header.format == "JPEG" and decoding.orientation(header) > 4
                self.shapes.append((header.height, header.width) if is_turned else header.size)
                self._rows.append(row)
                is_colour.append(header.mode != "L")
        if not self._rows:
            raise InputError(f"None of the images that {saved.file} names can be read.")

        # The most telling pictures are in colour, and plainly wider or taller than the input.
        skews = [np.log(width * size[0] / (height * size[1])) for width, height in self.shapes]
        order = sorted(
            range(len(skews)), key=lambda n: (not is_colour[n], not 0.15 < abs(skews[n]) < 0.8)
        )
        opposite = next((n for n in order if skews[n] * skews[order[0]] < 0), order[0])
        order = list(dict.fromkeys([order[0], opposite, *order]))
        # A model with few outputs says little about each picture, so it is shown more of them.
        width = sum(values.size for values in example.values())
        self.searched, self.checks = order[: max(2, 6 // width)], order[:_CHECKS]

    def errors(self, recipe: Preprocess, pictures: Sequence[int]) -> NDArray[np.float64]:
        pixels = np.stack([recipe.fit_image(self._picture(number)) for number in pictures])
        batches = np.split(pixels, range(_BATCH, len(pixels), _BATCH))
        outputs = join_batches(self._run(recipe.normalise(batch)) for batch in batches)
        return self._errors.of(outputs, [self._rows[number] for number in pictures]) / LIMIT

    def describe(self, picture: int, error: float) -> str:
        return describe_mismatch(self.saved, self._rows[picture], error * LIMIT)

    def _decoded(self, number: int) -> Image.Image:
        return decoding.decode(self.saved.paths[self._rows[number]], **self._decoding)
