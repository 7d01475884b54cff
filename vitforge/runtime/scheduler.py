"""Read, decode, batch and run, all overlapped: the one path of Python, `predict` and `serve`."""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vitforge import host
from vitforge.bundle import ModelSpec
from vitforge.data.decoding import MAX_PIXELS, Encoded, ImageInput, decode, encoded
from vitforge.engines.runner import Logits
from vitforge.errors import ImageError
from vitforge.runtime.batcher import Batcher, Job, Observer
from vitforge.runtime.gpu_decoding import suits_gpu
from vitforge.runtime.replica import Replica

# An image, or a function that fetches one.
Source = ImageInput | Callable[[], Encoded]

# A second batch waits on each device, so that the device is not idle between two.
SLOTS = 2


class Scheduler:
    """`readers` is how many images may be fetched at once; one a core is decoded at once."""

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
        self.step = min(replica.step for replica in replicas)
        cores = host.core_count()
        readers = max(readers, cores)
        self._ahead = (SLOTS * len(replicas) + 1) * self.step + readers
        # Threads suffice: Pillow releases the GIL while it decodes and resizes.
        self._readers = ThreadPoolExecutor(readers, thread_name_prefix="vitforge-decode")
        self._cores = threading.Semaphore(cores)
        self._unfinished: set[Job] = set()
        # With more than a few images about, one must not take every core. In a long run of them
        # that also spares loading the engine a second time, in the form that does.
        self._few, self._is_bulk = cores // 2, False

        def batcher(run: Callable[[Replica, list[Any]], Logits]) -> Batcher:
            return Batcher([partial(run, r) for r in replicas] * SLOTS, self.step, observer)

        self._tensors = batcher(self._run_tensors)
        self._jpegs = batcher(self._run_jpegs) if all(r.decoder for r in replicas) else None

    def submit_image(self, source: Source) -> Job:
        """Its result is float32 [1, values]. A bad image fails this job and no other."""
        job = self._new_job(source)
        self._readers.submit(self._prepare, job)
        return job

    def submit_tensor(self, batch: NDArray[Any]) -> list[Job]:
        """The engines' input, of any length. The jobs' results join to give its rows."""
        parts = (batch[start : start + self.step] for start in range(0, len(batch), self.step))
        jobs = [self._new_job(part, len(part)) for part in parts]
        for job in jobs:
            self._tensors.submit(job)
        return jobs

    def map(self, sources: Iterable[Source]) -> Iterator[Logits | ImageError]:
        """Each source's result or error, in order and in constant memory."""
        pending: deque[Job] = deque()
        for source in sources:
            pending.append(self.submit_image(source))
            self._is_bulk = len(pending) > self._few
            if len(pending) > self._ahead:
                yield _outcome(pending.popleft())
        while pending:
            yield _outcome(pending.popleft())

    def close(self) -> None:
        """Drop what has not started, and wait for the rest."""
        for job in list(self._unfinished):
            job.cancel()
        self._readers.shutdown()
        for batcher in filter(None, (self._jpegs, self._tensors)):
            batcher.close()

    def _new_job(self, payload: Any, size: int = 1) -> Job:
        self._unfinished.add(job := Job(payload, size))
        job.add_done_callback(self._unfinished.discard)
        return job

    def _prepare(self, job: Job) -> None:
        if (source := job.payload) is None and job.cancelled():
            return
        try:
            source = encoded(source() if callable(source) else source)
            if self._jpegs and suits_gpu(source, self._max_pixels):
                job.payload, batcher = source, self._jpegs
            else:
                job.payload, batcher = self._decode(source), self._tensors
        except ImageError as error:
            job.fail(type(error)(str(error)))  # its traceback would keep the image in memory
        except Exception as error:
            job.fail(error)
        else:
            batcher.submit(job)

    def _decode(self, source: ImageInput) -> NDArray[Any]:
        with self._cores:
            pixels = self._model.preprocess.fit_image(decode(source, self._max_pixels))
            return self._model.as_input(pixels[None])

    def _run_jpegs(self, replica: Replica, jpegs: list[Encoded]) -> Logits:
        assert replica.decoder is not None
        try:
            batch = replica.decoder(jpegs)
        except ImageError:
            if len(jpegs) > 1:
                raise
            batch = self._decode(jpegs[0])  # Pillow has the last word on what is a bad image
        return replica.run(batch)

    def _run_tensors(self, replica: Replica, parts: list[NDArray[Any]]) -> Logits:
        crowded = self._is_bulk or len(self._unfinished) > self._few
        return replica.run(parts[0] if len(parts) == 1 else np.concatenate(parts), crowded)


def _outcome(job: Job) -> Logits | ImageError:
    error = job.exception()
    return error if isinstance(error, ImageError) else job.result()
