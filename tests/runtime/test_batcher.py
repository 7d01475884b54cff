import threading

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from vitforge.errors import DeviceLostError, EngineError, ImageError
from vitforge.runtime.batcher import Batcher, Job


def submit(batcher, *values):
    batcher.submit(job := Job(np.array(values), len(values)))
    return job


def echo(parts):
    return {"x": np.concatenate(parts)}


class HeldSlot:
    """Echoes its batches, once let go."""

    def __init__(self):
        self.batches, self.entered, self.go = [], threading.Event(), threading.Event()

    def __call__(self, parts):
        self.entered.set()
        assert self.go.wait(30)
        self.batches.append(rows := np.concatenate(parts).tolist())
        if -1 in rows:
            raise ImageError("bad")
        if -2 in rows:
            raise EngineError("no memory")
        return {"x": np.array(rows)}


@pytest.fixture
def busy():
    """A batcher whose only slot has started on [0], with no company to wait for."""
    batcher = Batcher([slot := HeldSlot()], step=4)
    submit(batcher, 0)
    assert slot.entered.wait(30)
    return batcher, slot


def test_jobs_that_wait_share_batches_and_cancelled_ones_are_dropped(busy):
    batcher, slot = busy
    jobs = [submit(batcher, *values) for values in ([1], [2, 3], [4], [5], [6, 7])]
    assert jobs[2].cancel() and jobs[2].payload is None
    slot.go.set()
    assert jobs[-1].result(30)["x"].tolist() == [6, 7]
    assert slot.batches == [[0], [1, 2, 3, 5], [6, 7]]


def test_bad_image_fails_alone_and_an_engine_error_fails_only_its_batch(busy):
    batcher, slot = busy
    jobs = [submit(batcher, value) for value in (1, -1, 2, 3, -2, 4, 5, 6, 7)]
    slot.go.set()
    outcomes = [
        type(job.exception(30)) if job.exception(30) else job.result()["x"][0] for job in jobs
    ]
    assert outcomes == [1, ImageError, 2, 3, *[EngineError] * 4, 7]


def test_lost_slots_work_goes_to_the_others_and_fails_when_there_are_none():
    def lost(_):
        raise DeviceLostError("gone")

    batcher = Batcher([lost, echo, lost], step=2)
    assert [submit(batcher, n).result(30)["x"][0] for n in range(9)] == list(range(9))
    batcher = Batcher([lost, lost], step=2)
    for job in [submit(batcher, n) for n in range(9)]:
        assert str(job.exception(30)) == "gone"


@given(st.lists(st.integers(1, 5), max_size=60), st.integers(1, 4))
def test_each_job_gets_its_own_rows(sizes, slots):
    seen = []
    batcher = Batcher([echo] * slots, 5, lambda size, *_: seen.append(size))
    jobs = [submit(batcher, *[n] * size) for n, size in enumerate(sizes)]
    assert [job.result(30)["x"].tolist() for job in jobs] == [[n] * k for n, k in enumerate(sizes)]
    assert sum(seen) == sum(sizes) and max(seen, default=0) <= 5
    batcher.close()
