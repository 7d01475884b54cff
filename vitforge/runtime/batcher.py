"""Dynamic batching: whatever is waiting runs as soon as an engine is free, and never later.

There is no timer. An idle engine takes a lone image at once, and batches grow by themselves while
the engines are busy.
"""

import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from itertools import accumulate, pairwise
from typing import Any

from vitforge.errors import DeviceLostError, ImageError
from vitforge.outputs import Outputs, batch_size, take_rows

# Takes the payloads of a batch's jobs, and returns all their rows in order.
Slot = Callable[[list[Any]], Outputs]
# Called after each batch with its size, its seconds, and the seconds that each job waited.
Observer = Callable[[int, float, list[float]], None]


class Job(Future[Any]):
    """The future outputs of `size` images. Cancelling it releases the images at once.

    If `finish` is set, the result is what it makes of the outputs. It is called before the slot
    takes its next batch, so outputs that are far larger than their results never pile up.
    """

    def __init__(self, payload: Any, size: int = 1) -> None:
        super().__init__()
        self.payload, self.size, self.queued_at = payload, size, 0.0
        self.finish: Callable[[Outputs], Any] | None = None

    def cancel(self) -> bool:
        if cancelled := super().cancel():
            self.payload = self.finish = None
        return cancelled

    def claim(self) -> bool:
        """Whether it is still wanted. If so, it can no longer be cancelled."""
        return self.running() or self.set_running_or_notify_cancel()

    def fail(self, error: BaseException) -> None:
        if self.claim():
            self.payload = self.finish = None
            self.set_exception(error)

    def succeed(self, outputs: Outputs) -> None:
        try:
            result = self.finish(outputs) if self.finish else outputs
        except Exception as error:
            self.fail(error)
        else:
            self.payload = self.finish = None
            self.set_result(result)


class Batcher:
    """Each slot runs one batch of at most `step` images at a time.

    A slot that raises DeviceLostError is retired, and its batch goes to the others. If one raises
    ImageError, each job of the batch is run alone, so that only the bad one fails.
    `finishers` are threads that finish a batch's jobs side by side, where that is slow.
    """

    def __init__(
        self,
        slots: Sequence[Slot],
        step: int,
        observer: Observer | None = None,
        finishers: Executor | None = None,
    ) -> None:
        self._idle, self._alive = deque(slots), len(slots)
        self._step, self._observer = step, observer
        self._map = finishers.map if finishers else map
        self._waiting: deque[Job] = deque()
        self._lock, self._loss = threading.Lock(), ""
        self._threads = ThreadPoolExecutor(len(slots), thread_name_prefix="vitforge-batch")

    def submit(self, job: Job) -> None:
        job.queued_at = time.perf_counter()
        with self._lock:
            self._waiting.append(job)
        self._wake()

    def close(self) -> None:
        """Wait for the batches that are running."""
        self._threads.shutdown()

    def _wake(self) -> None:
        with self._lock:
            slot = self._idle.popleft() if self._idle else None
            stranded = [] if self._alive else [self._waiting.pop() for _ in list(self._waiting)]
        for job in stranded:
            job.fail(DeviceLostError(self._loss))
        if slot:
            self._threads.submit(self._drain, slot)

    def _drain(self, slot: Slot) -> None:
        while jobs := self._take(slot):
            try:
                self._run(slot, jobs)
            except DeviceLostError as error:
                with self._lock:
                    self._alive, self._loss = self._alive - 1, str(error)
                    self._waiting.extendleft(job for job in reversed(jobs) if not job.done())
                self._wake()
                return

    def _take(self, slot: Slot) -> list[Job]:
        """The next batch. If there is none, `slot` goes idle in the same step."""
        jobs, room = [], self._step
        with self._lock:
            while self._waiting and self._waiting[0].size <= room:
                if (job := self._waiting.popleft()).claim():
                    jobs.append(job)
                    room -= job.size
            if not jobs:
                self._idle.append(slot)
        return jobs

    def _run(self, slot: Slot, jobs: list[Job]) -> None:
        start = time.perf_counter()
        try:
            outputs = slot([job.payload for job in jobs])
        except DeviceLostError:
            raise
        except Exception as error:
            for job in jobs:
                if isinstance(error, ImageError) and len(jobs) > 1:
                    self._run(slot, [job])
                else:
                    job.fail(error)
            return
        if self._observer:
            waits = [start - job.queued_at for job in jobs]
            self._observer(batch_size(outputs), time.perf_counter() - start, waits)
        bounds = pairwise(accumulate((job.size for job in jobs), initial=0))
        list(self._map(Job.succeed, jobs, [take_rows(outputs, slice(*rows)) for rows in bounds]))
