"""Run an engine beside a reference on the same images, and count where they part."""

import hashlib
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import compress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from vitforge.bundle import ModelSpec
from vitforge.data.loading import LoadedImage, batched
from vitforge.engines.runner import Batch, Logits, Runner, softmax
from vitforge.precisions import Gate
from vitforge.verify.gate import Counts

BATCH = 32
UNLABELLED = -1


class CachingRunner:
    """A runner that answers a batch it has seen from a temporary file.

    Engines are judged one at a time, to spare GPU memory, yet the reference runs only once.
    """

    def __init__(self, runner: Runner) -> None:
        self._runner, self._offsets = runner, dict[bytes, int]()
        self._file = tempfile.TemporaryFile()  # noqa: SIM115

    def run(self, batch: Batch) -> Logits:
        key = hashlib.sha256(np.ascontiguousarray(batch).data).digest()
        if key in self._offsets:
            self._file.seek(self._offsets[key])
            return np.load(self._file)
        logits = self._runner.run(batch)
        self._offsets[key] = self._file.seek(0, 2)
        np.save(self._file, logits)
        return logits

    def close(self) -> None:
        self._file.close()
        self._runner.close()


class VaryingBatches:
    """Runs each batch as one image, then two, then the rest."""

    def __init__(self, runner: Runner) -> None:
        self._runner = runner

    def run(self, batch: Batch) -> Logits:
        parts = [batch[:1], batch[1:3], batch[3:]]
        return np.concatenate([self._runner.run(part) for part in parts if len(part)])

    def close(self) -> None:
        self._runner.close()


@dataclass(frozen=True)
class Flip:
    """An image whose class changed. Each side's probabilities are of (`answer`, `wanted`)."""

    path: Path
    label: int | None
    answer: int
    wanted: int
    probabilities: tuple[float, float]
    reference_probabilities: tuple[float, float]


def compare(
    runner: Runner,
    reference: Runner,
    images: Iterable[LoadedImage],
    gate: Gate,
    model: ModelSpec,
    calibrated_on: frozenset[str] = frozenset(),
    *,
    from_files: Callable[[list[Path]], Batch] | None = None,
    flips: list[Flip] | None = None,
) -> Counts:
    """Images whose fingerprint is in `calibrated_on` are left out, and counted as such.

    With `from_files`, the runner gets its input from that, and only the reference gets Pillow's.
    Each image whose class changed is added to `flips`.
    """
    widths = model.output_widths
    counts = Counts(squared_error=[0.0] * len(widths), squared_reference=[0.0] * len(widths))
    for batch in batched(images, min(BATCH, model.max_batch)):
        pixels = model.as_input(np.stack([image.pixels for image in batch]))
        labels = np.array([UNLABELLED if image.label is None else image.label for image in batch])
        fresh = np.array([image.fingerprint not in calibrated_on for image in batch])
        counts.calibration_images += int((~fresh).sum())
        if judged := list(compress(batch, fresh)):
            expected = reference.run(pixels)[fresh]
            logits = runner.run(
                from_files([x.path for x in judged]) if from_files else pixels[fresh]
            )
            count(counts, logits, expected, labels[fresh], gate, widths)
            if flips is not None and model.classes.names:
                flips += _flips(judged, logits, expected)
    return counts


def _flips(images: list[LoadedImage], logits: Logits, expected: Logits) -> Iterator[Flip]:
    for image, ours, theirs in zip(images, logits, expected, strict=True):
        answer, wanted = int(ours.argmax()), int(theirs.argmax())
        if answer != wanted and np.isfinite([ours, theirs]).all():
            shares = softmax(np.stack([ours, theirs]))[:, [answer, wanted]].tolist()
            yield Flip(image.path, image.label, answer, wanted, *map(tuple, shares))


def count(
    counts: Counts,
    logits: Logits,
    expected: Logits,
    labels: NDArray[np.int64],
    gate: Gate,
    widths: Sequence[int],
) -> None:
    """Add one batch to `counts`."""
    finite = np.isfinite(logits).all(1) & np.isfinite(expected).all(1)
    counts.images += len(logits)
    counts.non_finite += int((~finite).sum())
    counts.flips += int((~finite).sum())
    counts.labelled += int((labels != UNLABELLED).sum())
    out, ref, labels = logits[finite].astype(float), expected[finite].astype(float), labels[finite]
    for output, end in enumerate(np.cumsum(widths)):
        part = np.s_[:, end - widths[output] : end]
        counts.squared_error[output] += float(np.square(out[part] - ref[part]).sum())
        counts.squared_reference[output] += float(np.square(ref[part]).sum())

    answer, wanted, best = out.argmax(1), ref.argmax(1), ref.max(1)
    gap = best - ref[np.arange(len(ref)), answer]
    flipped = answer != wanted
    tied = flipped & (gap < gate.rounding * np.abs(best))
    counted = flipped & ~tied
    counts.flips += int(counted.sum())
    counts.tied_flips += int(tied.sum())
    counts.correct += int((answer == labels).sum())
    counts.reference_correct += int((wanted == labels).sum())
    counts.lost += int((counted & (wanted == labels)).sum())
    counts.gained += int((counted & (answer == labels)).sum())
    for label, ours, theirs in zip(labels.tolist(), answer.tolist(), wanted.tolist(), strict=True):
        if label != UNLABELLED:
            counts.by_class[label].update(
                images=1, right=int(ours == label), reference=int(theirs == label)
            )
