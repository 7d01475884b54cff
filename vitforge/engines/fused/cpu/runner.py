"""Run a program on the CPU: an image at a time, on one thread or shared between several."""

import queue
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from vitforge import host
from vitforge.bundle import ModelSpec
from vitforge.engines import streams
from vitforge.engines.fused.cpu.helpers import Helpers
from vitforge.engines.fused.cpu.kernels.interpreter import (
    FRAME_BYTES,
    PROGRESS_HEADER_BYTES,
    WORKSPACE,
    compiled_interpreter,
)
from vitforge.engines.fused.cpu.limits import require_supported
from vitforge.engines.fused.cpu.memory import CACHE_LINE, Rows, aligned_zeros, round_up
from vitforge.engines.fused.cpu.packing import Packer
from vitforge.engines.fused.cpu.planning import Plan
from vitforge.engines.fused.cpu.schedule import Schedule
from vitforge.engines.fused.program import Program
from vitforge.engines.onnxruntime.head import with_head
from vitforge.engines.streams import StreamRunner
from vitforge.outputs import Outputs, empty_outputs


def open_program(program: Program, model: ModelSpec, head: bytes | None = None) -> StreamRunner:
    """Compiles and plans now, so that no request waits for either.

    `head` is the graph of the model's own head, which ONNX Runtime runs on the program's maps.
    """
    require_supported(program)
    packer, names = Packer(), list(model.backbone_shapes)
    sessions: dict[int, streams.Session] = {
        threads: Session(program, packer, threads, names, model.input_dtype)
        for threads in {1, host.core_count()}
    }
    if head:
        sessions = {threads: with_head(run, head, threads) for threads, run in sessions.items()}
    return StreamRunner(sessions.__getitem__, model)


class Memory:
    """All that one image needs: the workspace, and each thread's slab and temporary bytes."""

    def __init__(self, size: int) -> None:
        self.bytes = aligned_zeros(size)
        self.address = self.bytes.ctypes.data

    def view(self, rows: Rows, dtype: DTypeLike = np.float32) -> NDArray[Any]:
        """Rows of the workspace."""
        shape, strides = (rows.count, rows.width), (rows.stride, np.dtype(dtype).itemsize)
        return np.ndarray(shape, dtype, self.bytes, rows.address - WORKSPACE, strides)


class Executable:
    """A schedule, ready to run. Many callers may run it at once, each in its own memory."""

    def __init__(self, schedule: Schedule, workspace_bytes: int) -> None:
        self._interpret, self._threads = compiled_interpreter(), schedule.threads
        self.phases, self._tasks, self._calls = schedule.tables()
        needed = FRAME_BYTES + max(call.temporary_bytes for call in schedule.calls)
        self._slab_bytes, self._temporary_bytes = schedule.slab_bytes, round_up(needed, CACHE_LINE)
        self._slabs = workspace_bytes
        self._temporaries = workspace_bytes + self._threads * self._slab_bytes
        self._helpers = Helpers(self._threads - 1)

    def new_memory(self) -> Memory:
        return Memory(self._temporaries + self._threads * self._temporary_bytes)

    def new_progress(self) -> NDArray[np.uint8]:
        return aligned_zeros(PROGRESS_HEADER_BYTES + len(self._tasks))

    def run(self, memory: Memory) -> None:
        # Progress is kept afresh each time, so a helper that starts late finds every task taken.
        progress = self.new_progress()

        def work(thread: int) -> None:
            self._interpret(self.arguments(self.phases, progress, memory, thread))

        self._helpers.start(work)
        work(0)

    def arguments(
        self, phases: NDArray[np.int64], progress: NDArray[np.uint8], memory: Memory, thread: int
    ) -> tuple[int, ...]:
        """What the interpreter takes. These are addresses, so the caller must keep their arrays."""
        tables = (self._tasks.ctypes.data, self._calls.ctypes.data, progress.ctypes.data)
        regions = (memory.address, memory.address + self._slabs, self._slab_bytes)
        temporary = memory.address + self._temporaries + thread * self._temporary_bytes
        return (
            phases.ctypes.data,
            len(phases) - 1,
            *tables,
            *regions,
            thread,
            self._threads,
            temporary,
        )


class Session:
    """Takes uint8 [N, H, W, 3] or float32 [N, 3, H, W], as `dtype` says, from any thread."""

    def __init__(
        self, program: Program, packer: Packer, threads: int, names: Sequence[str], dtype: DTypeLike
    ) -> None:
        self._takes_bytes = np.dtype(dtype) == np.uint8
        self.plan = Plan(program, packer, threads, self._takes_bytes)
        self.executable = Executable(self.plan.schedule, self.plan.workspace.size)
        self._shapes = dict(zip(names, program.output_shapes(), strict=True))
        self._idle: queue.LifoQueue[Memory] = queue.LifoQueue()

    def __call__(self, images: NDArray[Any]) -> Outputs:
        outputs = empty_outputs(self._shapes, len(images))
        try:
            memory = self._idle.get_nowait()
        except queue.Empty:
            memory = self.executable.new_memory()
        source = memory.view(self.plan.input, np.uint8 if self._takes_bytes else np.float32)
        for number, image in enumerate(images):
            source[...] = (image if self._takes_bytes else image.transpose(1, 2, 0)).reshape(
                source.shape
            )
            self.executable.run(memory)
            # Rounding to integers would turn NaN into a number, and so into an answer.
            is_sound = self._takes_bytes or np.isfinite(image).all()
            for output, rows in zip(outputs.values(), self.plan.outputs, strict=True):
                channels_first = output[number].reshape(rows.width, rows.count)
                channels_first[...] = memory.view(rows).T if is_sound else np.nan
        self._idle.put(memory)
        return outputs
