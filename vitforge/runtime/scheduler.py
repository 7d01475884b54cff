"""Overlap reading, decoding, batching and running. `Classifier`, `predict` and `serve` use it."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from vitforge import host
from vitforge.bundle import ModelSpec
from vitforge.data.decode_pool import DecodePool, results_in_order
from vitforge.data.decoding import MAX_PIXELS, Encoded, ImageInput, encoded, read_header
from vitforge.errors import ImageError
from vitforge.outputs import Outputs, batch_limit
from vitforge.runtime.batcher import Batcher, Job, Observer
from vitforge.runtime.gpu_decoding import suits_gpu
from vitforge.runtime.replica import Replica
from vitforge.tasks.table import task_of
from vitforge.tasks.task import PictureSize

T = TypeVar("T")

# An image, or a function that fetches one.
Source = ImageInput | Callable[[], Encoded]
# Makes one image's result from its outputs, which are a batch of one, and its own size.
Finish = Callable[[Outputs, PictureSize], T]

# A second batch waits on each device, so that the device is not idle between two.
SLOTS = 2


class Scheduler:
    """Takes images through the decode pool and a batcher to the replicas.

    `readers` is how many images may be fetched at once.
    """

    def __init__(
        self,
        model: ModelSpec,
        replicas: Sequence[Replica],
        *,
        readers: int = 0,
        max_pixels: int = MAX_PIXELS,
        observer: Observer | None = None,
    ) -> None:
        self._model, self._max_pixels = model, max_pixels
        engine_step = min(replica.step for replica in replicas)
        self.step = min(engine_step, batch_limit(model.output_shapes))
        self._pool = DecodePool(model.preprocess, readers, max_pixels)
        self._ahead = (SLOTS * len(replicas) + 1) * self.step + self._pool.threads
        self._unfinished: set[Job] = set()
        # With more than `_few` images under way, a small batch must not take every core.
        cores = host.core_count()
        self._few = cores // 2
        # The exception is where large outputs keep batches too small to give each core an image.
        self._can_crowd = self.step == engine_step or SLOTS * self.step >= cores
        # A long `map` counts as crowded to its end. Otherwise its last few images would make a CPU
        # runner load a second, multi-threaded copy of the engine.
        self._is_bulk = False
        self._finishers = (
            ThreadPoolExecutor(cores, "vitforge-mask") if task_of(model).has_masks else None
        )

        def batcher(run: Callable[[Replica, list[Any]], Outputs]) -> Batcher:
            slots = [partial(run, replica) for replica in replicas] * SLOTS
            return Batcher(slots, self.step, observer, self._finishers)

        self._tensors = batcher(self._run_tensors)
        self._jpegs = batcher(self._run_jpegs) if all(r.decoder for r in replicas) else None

    def submit_image(self, source: Source, finish: Finish[Any]) -> Job:
        """Its result is what `finish` returns. A bad image fails this job and no other."""
        job = self._new_job(source)
        self._pool.submit(partial(self._prepare, finish), job)
        return job

    def submit_tensor(self, batch: NDArray[Any]) -> list[Job]:
        """The engines' input, of any length. The jobs' results join to give its rows."""
        parts = (batch[start : start + self.step] for start in range(0, len(batch), self.step))
        jobs = [self._new_job(part, len(part)) for part in parts]
        for job in jobs:
            self._tensors.submit(job)
        return jobs

    def map(self, images: Iterable[tuple[Source, Finish[T]]]) -> Iterator[T | ImageError]:
        """Each image's result or error, in order and in constant memory."""

        def jobs() -> Iterator[Job]:
            for count, (source, finish) in enumerate(images, 1):
                self._is_bulk = count > self._few
                yield self.submit_image(source, finish)

        return results_in_order(jobs(), self._ahead)

    def close(self) -> None:
        """Drop what has not started, and wait for the rest."""
        for job in list(self._unfinished):
            job.cancel()
        self._pool.close()
        for batcher in filter(None, (self._jpegs, self._tensors)):
            batcher.close()
        if self._finishers:
            self._finishers.shutdown()

    def _new_job(self, payload: Any, size: int = 1) -> Job:
        self._unfinished.add(job := Job(payload, size))
        job.add_done_callback(self._unfinished.discard)
        return job

    def _prepare(self, finish: Finish[Any], job: Job) -> None:
        if (source := job.payload) is None and job.cancelled():
            return
        try:
            source = encoded(source() if callable(source) else source)
            if self._jpegs and suits_gpu(source, self._max_pixels):
                assert isinstance(source, Encoded)
                job.payload, batcher = source, self._jpegs
                size = read_header(source, self._max_pixels).size  # such a JPEG is upright
            else:
                (job.payload, size), batcher = self._decode(source), self._tensors
            job.finish = lambda outputs: finish(outputs, size)
        except ImageError as error:
            job.fail(type(error)(str(error)))  # its traceback would keep the image in memory
        except Exception as error:
            job.fail(error)
        else:
            batcher.submit(job)

    def _decode(self, source: ImageInput) -> tuple[NDArray[Any], PictureSize]:
        pixels, size = self._pool.pixels_and_size(source)
        return self._model.as_input(pixels[None]), size

    def _run_jpegs(self, replica: Replica, jpegs: list[Encoded]) -> Outputs:
        assert replica.decoder is not None
        try:
            batch = replica.decoder(jpegs)
        except ImageError:
            if len(jpegs) > 1:
                raise
            batch, _ = self._decode(jpegs[0])  # an image is bad only if Pillow fails on it too
        return replica.run(batch)

    def _run_tensors(self, replica: Replica, parts: list[NDArray[Any]]) -> Outputs:
        crowded = self._can_crowd and (self._is_bulk or len(self._unfinished) > self._few)
        return replica.run(parts[0] if len(parts) == 1 else np.concatenate(parts), crowded)
