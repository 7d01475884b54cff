"""Faults for the stand-in GPU, set up inside the real processes that build and try engines."""

import ctypes
import faulthandler
import os
import time
from dataclasses import dataclass

import pytest

from tests.support import stand_in
from vitforge.engines.cuda.lanes import LaneRunner
from vitforge.engines.table import find_backend
from vitforge.worker import Worker


def illegal_address(driver):
    """As on a GPU, it is the next call that fails, and then every call after it."""
    driver.is_poisoned = True


def segmentation_fault(driver):
    faulthandler.disable()
    ctypes.string_at(0)


def exit_silently(driver):
    os._exit(0)


def hang(driver):
    time.sleep(3600)


def foreign_error(driver):
    print("Something printed by a library.", flush=True)
    raise RuntimeError("CUDA error: unspecified launch failure")


@dataclass(frozen=True)
class Fault:
    """`moment` is `build`, `open`, or one of the runner's methods."""

    backend: str
    precision: str
    moment: str
    strike: object

    def inject(self, patch, driver):
        backend = type(find_backend(self.backend, "cuda"))
        step = "build" if self.moment == "build" else "open"
        usual_step, usual_method = getattr(backend, step), getattr(LaneRunner, self.moment, None)

        def method(*arguments):
            self.strike(driver)
            return usual_method(*arguments)

        def faulty_step(entry, bundle, artifact, *rest):
            if (entry.name, artifact.precision) == (self.backend, self.precision):
                if self.moment == step:
                    self.strike(driver)
                else:
                    patch.setattr(LaneRunner, self.moment, method)
            return usual_step(entry, bundle, artifact, *rest)

        patch.setattr(backend, step, faulty_step)


def set_up(faults, with_fused):
    patch = pytest.MonkeyPatch()
    driver = stand_in.install(patch, with_fused).driver
    for fault in faults:
        fault.inject(patch, driver)


def use_real_processes(monkeypatch, *faults, timeout=None):
    """`timeout` starts to count only after the imports, which are slow on a busy machine."""

    def worker():
        (made := Worker()).make(set_up, faults, any(f.backend == "fused" for f in faults))
        made._timeout = timeout or made._timeout
        return made

    monkeypatch.setattr("vitforge.pipeline.isolation.Worker", worker)
