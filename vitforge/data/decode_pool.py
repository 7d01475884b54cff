"""The threads that read and decode images, for calibration, parity, `predict` and `serve`."""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from vitforge import host
from vitforge.data.decoding import MAX_PIXELS, ImageInput, decode
from vitforge.data.preprocess import Pixels, Preprocess
from vitforge.errors import ImageError

T = TypeVar("T")
S = TypeVar("S")


class DecodePool:
    """Threads are enough, because Pillow releases the GIL while it decodes and resizes.

    There is one per core, or `readers` if slow storage needs more. However many are reading, at
    most one image per core is being decoded.
    """

    def __init__(
        self, preprocess: Preprocess, readers: int = 0, max_pixels: int = MAX_PIXELS
    ) -> None:
        preprocess.require_libraries()
        cores = host.core_count()
        self.threads = max(readers, cores)
        self._preprocess, self._max_pixels = preprocess, max_pixels
        self._executor = ThreadPoolExecutor(self.threads, thread_name_prefix="vitforge-decode")
        self._cores = threading.Semaphore(cores)

    def submit(self, work: Callable[[S], T], argument: S) -> Future[T]:
        """Call `work(argument)` on one of the threads."""
        return self._executor.submit(work, argument)

    def pixels(self, source: ImageInput) -> Pixels:
        """Decode and preprocess one image on the calling thread, once a core is free."""
        return self.pixels_and_size(source)[0]

    def pixels_and_size(self, source: ImageInput) -> tuple[Pixels, tuple[int, int]]:
        """The same, with the upright picture's own width and height."""
        recipe = self._preprocess
        with self._cores:
            picture = decode(
                source, self._max_pixels, bit_depth=recipe.bit_depth, background=recipe.background
            )
            return recipe.fit_image(picture), picture.size

    def close(self) -> None:
        """Drop the work that has not started, and wait for the rest."""
        self._executor.shutdown(cancel_futures=True)


def results_in_order(futures: Iterable[Future[T]], ahead: int) -> Iterator[T | ImageError]:
    """Each future's result, or its ImageError. Any other error is raised.

    `futures` should start each piece of work as it is drawn. At most `ahead` are then drawn beyond
    the one being awaited, which keeps the threads busy and the memory bounded.
    """
    pending: deque[Future[T]] = deque()
    for future in futures:
        pending.append(future)
        if len(pending) > ahead:
            yield _outcome(pending.popleft())
    while pending:
        yield _outcome(pending.popleft())


def _outcome(future: Future[T]) -> T | ImageError:
    error = future.exception()
    return error if isinstance(error, ImageError) else future.result()
