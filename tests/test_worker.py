"""A worker's process may do anything, and the caller gets a result or one of our errors."""

import logging
import operator
import os
import subprocess
import sys
import time
from contextlib import closing, suppress
from pathlib import Path

import psutil
import pytest

from vitforge.errors import EngineError, InputError
from vitforge.host import require_local
from vitforge.worker import Worker

ROOT = Path(__file__).parents[1]


@pytest.fixture
def worker():
    with closing(Worker()) as made:
        yield made


def test_it_keeps_an_object_in_another_process(worker):
    worker.make(os.getpid)
    assert worker.apply(int) not in (0, os.getpid())
    worker.make(bytes, 3_000_000)
    assert worker.apply(operator.add, b"x" * 3_000_000) == bytes(3_000_000) + b"x" * 3_000_000


def test_errors_and_output_arrive_and_it_goes_on(worker, caplog):
    with pytest.raises(InputError, match="cannot be a URL"):
        worker.make(require_local, Path("s3://bucket"))
    with pytest.raises(EngineError, match="ZeroDivisionError"):
        worker.make(divmod, 1, 0)
    worker.make(os.write, 1, b"printed by a library\n")
    assert worker.apply(int) == 21
    worker.close()
    assert "printed by a library" in caplog.text


def test_death_is_an_error_for_every_later_call(worker):
    for _ in range(2):
        with pytest.raises(EngineError, match="status 3"):
            worker.make(os._exit, 3)


def test_only_silence_counts_as_a_hang(worker, caplog):
    caplog.set_level(logging.INFO)
    worker.make(int)
    worker._timeout = 1
    talk = (
        "import logging, time\n"
        "for n in range(15): time.sleep(0.1); logging.getLogger('vitforge.x').info('step %d', n)"
    )
    worker.make(exec, talk, {})
    assert "step 14" in caplog.text
    with pytest.raises(EngineError, match="VITFORGE_GPU_TIMEOUT"):
        worker.make(time.sleep, 3600)


def test_timeout_must_be_a_number(monkeypatch):
    monkeypatch.setenv("VITFORGE_GPU_TIMEOUT", "10m")
    with pytest.raises(InputError, match="whole seconds"):
        Worker()


def test_unguarded_script_runs_once_and_leaves_no_process_when_killed(tmp_path):
    (script := tmp_path / "script.py").write_text(
        f"import os, sys, time; sys.path.insert(0, {str(ROOT)!r})\n"
        "from vitforge.worker import Worker\n"
        "print('started')\n"
        "worker = Worker(); worker.make(os.getpid); print(worker.apply(int), flush=True)\n"
        "worker.make(time.sleep, 3600)\n"
    )
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen([sys.executable, script], cwd=tmp_path, **pipes) as parent:
        try:
            assert parent.stdout.readline() == "started\n"
            child = psutil.Process(int(parent.stdout.readline()))
        finally:
            parent.kill()
    deadline = time.monotonic() + 30
    with suppress(psutil.NoSuchProcess):
        while child.status() != psutil.STATUS_ZOMBIE:
            assert time.monotonic() < deadline, "it outlived its parent"
            time.sleep(0.01)
