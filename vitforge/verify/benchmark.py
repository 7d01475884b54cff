"""Time runners. Figures are images per second from preprocessed pixels: no decoding, no HTTP."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from vitforge.data.preprocess import Pixels
from vitforge.engines.runner import DeviceTimed, Runner

ENGINE_ONLY, WITH_COPIES = "engine", "with copies"
MIN_ROUNDS = 5

Timer = Callable[[], float]


@dataclass(frozen=True)
class Speed:
    runs: int
    p50_ms: float
    p99_ms: float
    images_per_second: float


def wall_clock(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def race(timers: Sequence[Timer], batch: int, seconds: float) -> list[Speed]:
    """Warm up, then give each timer about `seconds`, taking turns so that noise falls on all."""
    turn = seconds / MIN_ROUNDS
    for timer in timers:
        timer()  # the first call may allocate, pack weights or compile
        list(_for(timer, turn))
    samples: list[list[float]] = [[] for _ in timers]
    for _ in range(MIN_ROUNDS):
        for timer, times in zip(timers, samples, strict=True):
            times.extend(_for(timer, turn))
    speeds = []
    for times in samples:
        p50, p99 = np.percentile(times, [50, 99]).tolist()
        speeds.append(Speed(len(times), 1000 * p50, 1000 * p99, batch / p50))
    return speeds


def time_runner(runner: Runner, batch: Pixels, max_batch: int, seconds: float) -> dict[str, Speed]:
    """Speed by scope: from host memory to host memory, and on a GPU also by device events alone."""
    (whole,) = race([partial(wall_clock, partial(runner.run, batch))], len(batch), seconds)
    if not isinstance(runner, DeviceTimed) or len(batch) > max_batch:
        return {WITH_COPIES: whole}
    with runner.engine_timer(batch) as timer:
        return {WITH_COPIES: whole, ENGINE_ONLY: race([timer], len(batch), seconds)[0]}


def _for(timer: Timer, seconds: float) -> Iterator[float]:
    deadline = time.perf_counter() + seconds
    yield timer()
    while time.perf_counter() < deadline:
        yield timer()
