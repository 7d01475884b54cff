"""Search for the recipe that explains some evidence: a user's transform, or their saved outputs.

A candidate is a dict of the fields that `make_recipe` takes. The search changes one choice at a
time, always from the closest candidate so far.
"""

import heapq
import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol, get_args

import numpy as np
from numpy.typing import NDArray

from vitforge.data.preprocess import Preprocess
from vitforge.data.recipe_options import make_recipe
from vitforge.data.resizing import FILTERS, TENSOR_RESIZERS
from vitforge.errors import InputError, UnavailableError
from vitforge.options import CropOffset, GreyFormula, Placement, Rounding

Fields = dict[str, Any]

# Choices that move a picture by one pixel, and only at some shapes.
_FINE = {"rounding": Rounding, "crop_offset": CropOffset, "placement": Placement}
# How many times the search starts again, with a picture that disproved its last answer.
_ROUNDS = 3


class Evidence(Protocol):
    @property
    def shapes(self) -> Sequence[tuple[int, int]]:
        """The (width, height) of each picture that there is evidence for."""

    def errors(self, recipe: Preprocess, pictures: Sequence[int]) -> NDArray[np.float64]:
        """How far `recipe` is from the evidence on each of these pictures. Up to 1 is a match."""


@dataclass(frozen=True)
class Candidate:
    """`error` is that of its worst picture, which is number `picture`."""

    fields: Fields
    recipe: Preprocess
    error: float
    picture: int

    @property
    def matches(self) -> bool:
        return self.error <= 1


class RecipeSearch:
    """`moves` are changes to try besides those of resizing. `fixed` fields never change."""

    def __init__(
        self, evidence: Evidence, size: tuple[int, int], moves: Sequence[Fields], fixed: Fields
    ) -> None:
        self._evidence, self._size, self._moves, self._fixed = evidence, size, moves, fixed

    def run(
        self, starts: Sequence[Fields], pictures: Sequence[int], checks: Sequence[int], budget: int
    ) -> Candidate:
        """A recipe that matches on `checks`, or the closest of `budget` tried on `pictures`."""
        pictures = list(pictures)
        for _ in range(_ROUNDS):
            best = self._closest(starts, pictures, budget)
            if not best.matches:
                break
            best = self._tried(self._settled(best.fields), [*pictures, *checks])
            if best.matches:
                break
            starts, pictures = [best.fields], [*pictures, best.picture]
        return best

    def first_match(self, candidates: Iterable[Fields], pictures: Sequence[int]) -> Fields | None:
        """The first that matches on all of `pictures`. Each is dropped at its first mismatch."""
        seen: set[Preprocess | None] = {None}
        for fields in candidates:
            if (recipe := self.recipe(fields)) not in seen:
                seen.add(recipe)
                if all(self._tried(fields, [picture]).matches for picture in pictures):
                    return fields
        return None

    def recipe(self, fields: Fields) -> Preprocess | None:
        """None if the fields do not go together, or need a library that is not installed."""
        try:
            recipe = self._made(fields)
            recipe.require_libraries()
        except (InputError, UnavailableError):
            return None
        return recipe

    def _made(self, fields: Fields) -> Preprocess:
        replaced = {"resize": None} if "crop" in self._fixed else {}
        return make_recipe(self._size, fields | replaced | self._fixed)

    def _tried(self, fields: Fields, pictures: Sequence[int]) -> Candidate:
        recipe, pictures = self._made(fields), list(dict.fromkeys(pictures))
        errors = np.nan_to_num(self._evidence.errors(recipe, pictures), nan=np.inf)
        return Candidate(fields, recipe, float(errors.max()), pictures[errors.argmax()])

    def _closest(self, starts: Sequence[Fields], pictures: list[int], budget: int) -> Candidate:
        tried: dict[Any, Candidate] = {}
        frontier: list[tuple[float, int, Fields]] = []
        pending: Iterable[Fields] = starts
        while len(tried) < budget:
            for fields in pending:
                if not (recipe := self.recipe(fields)):
                    continue
                if (key := self._identity(recipe, pictures)) not in tried:
                    tried[key] = candidate = self._tried(fields, pictures)
                    if candidate.matches:
                        return candidate
                    heapq.heappush(frontier, (candidate.error, len(tried), fields))
            if not frontier:
                break
            pending = self._neighbours(heapq.heappop(frontier)[-1])
        if not tried:
            self._made(starts[0]).require_libraries()  # says what is wrong with the fixed fields
        return min(tried.values(), key=lambda candidate: candidate.error)

    def _identity(self, recipe: Preprocess, pictures: Sequence[int]) -> Any:
        """Equal for two recipes that give the same pixels on these pictures."""
        if recipe.pad_first:
            return recipe
        places = tuple(recipe.geometry(self._evidence.shapes[n]) for n in pictures)
        return replace(recipe, rounding=None, crop_offset="round", placement=None), places

    def _neighbours(self, fields: Fields) -> Iterator[Fields]:
        # A new resizer or fit is first tried as its own library does it.
        coarse = {name: value for name, value in fields.items() if name not in _FINE}
        for resizer, filters in FILTERS.items():
            for filter, antialias in itertools.product(filters, (True, False)):
                if antialias or resizer in TENSOR_RESIZERS:
                    change = {"resizer": resizer, "interpolation": filter, "antialias": antialias}
                    yield from (coarse | change, fields | change)
        yield from _fine_variants(fields)
        yield from (coarse | move for move in self._moves)
        rows, columns = self._made(fields).resize
        yield from (fields | {"resize": (rows + step, columns + step)} for step in (-1, 1))
        if self._made(fields).channels == "grey":
            for formula, is_last in itertools.product(get_args(GreyFormula), (False, True)):
                yield fields | {"grey_formula": formula, "grey_last": is_last}

    def _settled(self, fields: Fields) -> Fields:
        """Decide the one-pixel choices, each on a picture whose shape tells them apart."""
        rivals: dict[Preprocess, Fields] = {}
        for variant in (fields, *_fine_variants(fields)):
            if (recipe := self.recipe(variant)) and not recipe.pad_first:
                rivals.setdefault(recipe, variant)
        for picture, shape in enumerate(self._evidence.shapes):
            groups: dict[Any, dict[Preprocess, Fields]] = defaultdict(dict)
            for recipe, variant in rivals.items():
                groups[recipe.geometry(shape)][recipe] = variant
            if len(groups) > 1:
                rivals = min(
                    groups.values(),
                    key=lambda group: self._evidence.errors(next(iter(group)), [picture])[0],
                )
        # Of those that no picture tells apart, the one nearest to its library's habits wins.
        return min(rivals.values(), key=self._departures, default=fields)

    def _departures(self, fields: Fields) -> int:
        recipe = self._made(fields)
        usual = self._made({name: value for name, value in fields.items() if name not in _FINE})
        return sum(getattr(recipe, name) != getattr(usual, name) for name in _FINE)


def _fine_variants(fields: Fields) -> Iterator[Fields]:
    for values in itertools.product(*map(get_args, _FINE.values())):
        yield fields | dict(zip(_FINE, values, strict=True))
