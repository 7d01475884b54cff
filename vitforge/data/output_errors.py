"""Measure a model's outputs against a user's saved ones, which may be rounded or be probabilities.

Probabilities are compared as logarithms. Otherwise a confident answer would hide any difference.
"""

import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from vitforge.data.saved_outputs import SavedOutputs, Table
from vitforge.errors import InputError
from vitforge.outputs import Outputs
from vitforge.precisions import FP32

# The relative error that an image may have, beyond what rounding in the file explains.
LIMIT = FP32.gate.logit_error
_FLOAT32_STEP = float(np.finfo(np.float32).eps)
_FLOAT32_TINY = float(np.finfo(np.float32).tiny)


class OutputErrors:
    """`shapes` are the model's outputs for one image. The file may hold only some of them."""

    def __init__(self, saved: SavedOutputs, shapes: Mapping[str, tuple[int, ...]]) -> None:
        self._theirs = {
            name: (values.reshape(-1, *shapes[name] or (1,)), _rounding(values))
            for name, values in _outputs_in(saved, shapes).items()
        }

    def of(self, outputs: Outputs, rows: Sequence[int]) -> NDArray[np.float64]:
        """The relative error of each image, given the outputs for those `rows` of the file."""
        worst = np.zeros(len(rows))
        for name, (values, rounding) in self._theirs.items():
            theirs = values[list(rows)]
            margin = rounding[list(rows)].reshape(theirs.shape)
            ours = outputs[name].astype(float).reshape(theirs.shape)
            lengths = _lengths(ours)
            # A lone logit may be near zero, so no image's is taken as smaller than the average.
            scale = np.maximum(lengths, np.sqrt(np.mean(np.square(lengths)))) + _FLOAT32_TINY
            with np.errstate(all="ignore"):
                forms = [
                    np.nan_to_num(_lengths(x - x.clip(low, high)) / scale, nan=np.inf)
                    for x, low, high in _forms(ours, theirs, margin)
                ]
            worst = np.maximum(worst, min(forms, key=np.sum))
        return worst


def describe_mismatch(saved: SavedOutputs, row: int, error: float) -> str:
    text = (
        f"the answers differ from {saved.file.name}: {saved.paths[row].name} has a relative error "
        f"of {error:.2g}, and the limit is {LIMIT:g}"
    )
    if error < 100 * LIMIT:
        text += " (outputs saved in half precision or TF32 are this far off: save them in FP32)"
    return text


def _forms(ours: Table, theirs: Table, margin: Table) -> Iterator[tuple[Table, Table, Table]]:
    """For each thing that `theirs` could be: ours in that form, and the range that they allow."""
    low, high = theirs - margin, theirs + margin
    yield ours, low, high
    shifted = ours - ours.max(1, keepdims=True)
    log_softmax = shifted - np.log(np.exp(shifted).sum(1, keepdims=True))
    has_classes = ours.shape[1] > 1
    if theirs.max() <= 0 and has_classes:
        yield log_softmax, low, high
    if theirs.min() >= 0 and theirs.max() <= 1:
        least, most = low.clip(0, 1), high.clip(0, 1)
        yield ours, np.log(least / (1 - least)), np.log(most / (1 - most))  # sigmoids
        if has_classes:
            yield log_softmax, np.log(least), np.log(most)
    if has_classes and np.allclose(_lengths(theirs), 1, atol=0.01):  # embeddings of unit length
        lengths = _lengths(ours).reshape(-1, *[1] * (ours.ndim - 1))
        yield ours, low * lengths, high * lengths


def _lengths(values: Table) -> NDArray[np.float64]:
    return np.linalg.norm(values.reshape(len(values), -1), axis=1)


def _rounding(values: Table) -> Table:
    """How far each value may be from what was computed, given how few digits they all have."""
    step = _FLOAT32_STEP * np.abs(values) + _FLOAT32_TINY
    leading = 10.0 ** np.floor(np.log10(np.abs(values) + _FLOAT32_TINY))
    margin = np.zeros_like(values)
    for unit in (np.ones_like(values), leading):  # decimal places, and then significant figures
        for digits in range(12 if unit is not leading else 6):
            last = unit * 10.0**-digits
            if np.all(np.abs(values - np.rint(values / last) * last) <= step):
                margin = np.maximum(margin, last / 2)
                break
    return margin + step


def _outputs_in(saved: SavedOutputs, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, Table]:
    widths = {name: math.prod(shape) for name, shape in shapes.items()}
    # Whole numbers are classes or decisions, which most wrong recipes would leave unchanged.
    tables = {heading: table for heading, table in saved.tables.items() if np.any(table % 1)}
    found = {n: tables[n] for n in widths if n in tables and tables[n].shape[1] == widths[n]}
    total = sum(widths.values())
    if not found and (fits := [table for table in tables.values() if table.shape[1] == total]):
        parts = np.split(fits[0], np.cumsum(list(widths.values()))[:-1], axis=1)
        found = dict(zip(widths, parts, strict=True))
    if not found:
        held = max((table.shape[1] for table in tables.values()), default=0)
        wanted = ", ".join(f"{name} {list(shape)}" for name, shape in shapes.items())
        raise InputError(
            f"{saved.file} has {held or 'no'} fractional values an image, and the model gives "
            f"{total}: {wanted}. Save all of an output, as logits or probabilities, and not "
            "just the top classes."
        )
    for table in found.values():
        if not (is_finite := np.isfinite(table).all(1)).all():
            image = saved.paths[is_finite.argmin()].name
            raise InputError(f"{saved.file} has NaN or infinity for {image}. Remove that row.")
    return found
