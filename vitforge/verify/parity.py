"""Run an engine beside a reference on the same images, and measure how they differ."""

import hashlib
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import compress
from pathlib import Path

import numpy as np

from vitforge.bundle import ModelSpec
from vitforge.data.loading import LoadedImage, batched
from vitforge.engines.runner import Batch, Runner
from vitforge.errors import UnavailableError
from vitforge.outputs import Outputs, batch_limit, join_batches, take_rows
from vitforge.precisions import Gate
from vitforge.tasks.table import task_of
from vitforge.verify.gate import Comparison

BATCH = 32
# Enough for the logits of ImageNet's 50,000 validation images.
CACHE_BYTES = 256 << 20


class CachingRunner:
    """A runner that answers a batch it has seen from a temporary file.

    Engines are judged one at a time to save GPU memory. This lets the reference run only once.
    The file stops growing at CACHE_BYTES, and the batches after that are run each time.
    """

    def __init__(self, runner: Runner) -> None:
        self._runner, self._offsets = runner, dict[bytes, int]()
        self._names: list[str] = []
        with _explained():
            self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115

    def run(self, batch: Batch, crowded: bool = False) -> Outputs:
        key = hashlib.sha256(np.ascontiguousarray(batch).data).digest()
        if key in self._offsets:
            self._file.seek(self._offsets[key])
            return {name: np.load(self._file) for name in self._names}
        outputs = self._runner.run(batch, crowded)
        end = self._file.seek(0, 2)
        if end + sum(values.nbytes for values in outputs.values()) > CACHE_BYTES:
            return outputs
        self._offsets[key], self._names = end, list(outputs)
        with _explained():
            for values in outputs.values():
                np.save(self._file, values)
        return outputs

    def close(self) -> None:
        self._file.close()
        self._runner.close()


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UnavailableError(
            f"The reference's outputs cannot be kept in the temporary folder ({error}). "
            "Free some space there, or set TMPDIR to a folder that has some."
        ) from error


class VaryingBatches:
    """Runs each batch as one image, then two, then the rest."""

    def __init__(self, runner: Runner) -> None:
        self._runner = runner

    def run(self, batch: Batch, crowded: bool = False) -> Outputs:
        parts = [batch[:1], batch[1:3], batch[3:]]
        return join_batches(self._runner.run(part) for part in parts if len(part))

    def close(self) -> None:
        self._runner.close()


def compare(
    runner: Runner,
    reference: Runner,
    images: Iterable[LoadedImage],
    gate: Gate,
    model: ModelSpec,
    calibrated_on: frozenset[str] = frozenset(),
    *,
    from_files: Callable[[list[Path]], Batch] | None = None,
) -> Comparison:
    """Images whose fingerprint is in `calibrated_on` are left out, and counted as such.

    With `from_files`, the runner gets its input from that, and only the reference gets Pillow's.
    """
    comparison = Comparison(task_of(model).metrics(model, gate))
    for batch in batched(images, min(BATCH, model.max_batch, batch_limit(model.output_shapes))):
        pixels = model.as_input(np.stack([image.pixels for image in batch]))
        fresh = np.array([image.fingerprint not in calibrated_on for image in batch])
        comparison.calibration_images += int((~fresh).sum())
        if judged := list(compress(batch, fresh)):
            # The reference gets the whole batch, so that its cached answer serves every precision.
            expected = take_rows(reference.run(pixels), slice(None) if fresh.all() else fresh)
            inputs = from_files([image.path for image in judged]) if from_files else pixels[fresh]
            comparison.add(judged, runner.run(inputs), expected)
            del expected  # or it would stay in memory while the next batch's is made
    return comparison
