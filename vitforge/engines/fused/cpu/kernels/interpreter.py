"""Run a whole plan in native code, on any number of threads, with the GIL released.

A plan is a list of phases. A phase is tasks that may run in any order once all earlier tasks have
finished, and a task is a run of kernel calls. Each thread starts on its own share of a phase, which
is the part of the image that is already in its cache, and then takes what the others have not.

So no thread ever waits for another to arrive, only for work that is already running, and a helper
may join late or not at all.
"""

import hashlib
import logging
import os
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

from llvmlite import ir
from numba import njit, types
from numba.extending import intrinsic

from vitforge.engines.fused.cpu.isa import NEON_DOT
from vitforge.engines.fused.cpu.kernels import attention, depthwise, product, rows
from vitforge.engines.fused.cpu.kernels.intrinsics import (
    I8,
    I32,
    I64,
    INTEGER,
    ISA,
    NOTHING,
    call_llvm,
    kernel,
    pointer,
    primitive,
)
from vitforge.engines.fused.cpu.kernels.simd import load_integer, prefetch, store_integer

log = logging.getLogger(__name__)

KERNELS = (
    *(rows.widen_pixels, rows.gather, rows.pool, rows.normalise, rows.quantise, product.product),
    *(attention.pack_keys, attention.attend),
    *(depthwise.filter_and_normalise, depthwise.filter_and_quantise),
)
# A call is its kernel's place in KERNELS, the extent of its work, and its other arguments.
CALL_FIELDS = 20
# A task is its first call, the call after its last, which part of each call's extent it does and
# of how many, and its slab, which may be that of whichever thread runs it.
TASK_FIELDS, OWN_SLAB = 5, -1
# An argument's top bits say what is added to it: nothing, or the start of one of these.
BASE_SHIFT = 60
WORKSPACE, SLAB, TEMPORARY = (base << BASE_SHIFT for base in (1, 2, 3))
# Progress is a count of finished tasks on a cache line of its own, then a byte for each task, which
# is set when a thread takes it.
PROGRESS_HEADER_BYTES = 64
# The start of a thread's temporary memory holds the bases and the arguments of its call.
FRAME_BYTES = 256
# After this many pauses the task that is awaited has probably lost its core, so ours is offered.
_PAUSES_BEFORE_YIELD = 2000


@primitive(NOTHING, INTEGER)
def _count_up(b: Any, counter: Any) -> None:
    b.atomic_rmw("add", pointer(b, counter, I64), I64(1), "release")


@primitive(types.boolean, INTEGER)
def _is_free(b: Any, flag: Any) -> Any:
    return b.icmp_signed("==", b.load_atomic(pointer(b, flag, I8), "monotonic", 1, typ=I8), I8(0))


@primitive(types.boolean, INTEGER)
def _take(b: Any, flag: Any) -> Any:
    """Set the flag, and say whether it was free."""
    return b.icmp_signed(
        "==", b.atomic_rmw("xchg", pointer(b, flag, I8), I8(1), "monotonic"), I8(0)
    )


@primitive(INTEGER, INTEGER)
def _read_counter(b: Any, counter: Any) -> Any:
    return b.load_atomic(pointer(b, counter, I64), "acquire", 8, typ=I64)


@primitive(NOTHING, INTEGER)
def _pause(b: Any, pauses: Any) -> None:
    with b.if_else(b.icmp_signed("<", pauses, I64(_PAUSES_BEFORE_YIELD))) as (briefly, at_length):
        with briefly:
            hint = ("llvm.aarch64.hint", I32(1)) if ISA == NEON_DOT else ("llvm.x86.sse2.pause",)
            call_llvm(b, hint[0], ir.VoidType(), *hint[1:])
        with at_length:
            call_llvm(b, "SwitchToThread" if os.name == "nt" else "sched_yield", I32)


@intrinsic
def _call_kernel(typing: Any, number: Any, arguments: Any) -> Any:
    """Call KERNELS[number] with the integers at the address `arguments`."""

    def generate(context: Any, b: Any, _: Any, values: Any) -> Any:
        for place, each in enumerate(KERNELS):
            count, function = each.py_func.__code__.co_argcount, types.Dispatcher(each)
            call = context.get_function(
                function, function.get_call_type(typing, (INTEGER,) * count, {})
            )
            with b.if_then(b.icmp_signed("==", values[0], I64(place))):
                call(b, [b.load(pointer(b, values[1], I64, 8 * n)) for n in range(count)])
        return context.get_dummy_value()

    return NOTHING(INTEGER, INTEGER), generate


@kernel
def _work(
    phases: int,
    phase_count: int,
    tasks: int,
    calls: int,
    progress: int,
    workspace: int,
    slabs: int,
    slab_bytes: int,
    thread: int,
    threads: int,
    temporary: int,
) -> None:
    """`phases` lists each phase's first task, and then the number of tasks."""
    for phase in range(phases, phases + 8 * phase_count, 8):
        start, count = load_integer(phase), load_integer(phase + 8) - load_integer(phase)
        own, own_end = count * thread // threads, count * (thread + 1) // threads
        _await(progress, start)
        for turn in range(count):
            # Others' shares are taken from their far ends, which their owners will reach last.
            number = start + (own + turn if own + turn < own_end else (own_end - 1 - turn) % count)
            flag = progress + PROGRESS_HEADER_BYTES + number
            if _is_free(flag) and _take(flag):
                task = tasks + 8 * TASK_FIELDS * number
                slab = load_integer(task + 32)
                slab = slabs + slab_bytes * (thread if slab == OWN_SLAB else slab)
                _run_task(task, calls, workspace, slab, temporary)
                _count_up(progress)
    if thread == 0:
        _await(progress, load_integer(phases + 8 * phase_count))


@kernel
def _run_task(task: int, calls: int, workspace: int, slab: int, temporary: int) -> None:
    bases, arguments = temporary, temporary + 32
    store_integer(bases, 0)
    store_integer(bases + 8, workspace)
    store_integer(bases + 16, slab)
    store_integer(bases + 24, temporary + FRAME_BYTES)
    part, parts = load_integer(task + 16), load_integer(task + 24)
    for place in range(load_integer(task), load_integer(task + 8)):
        call = calls + 8 * CALL_FIELDS * place
        prefetch(call + 16 * CALL_FIELDS)
        prefetch(call + 16 * CALL_FIELDS + 64)
        extent = load_integer(call + 8)
        store_integer(arguments, extent * part // parts)
        store_integer(arguments + 8, extent * (part + 1) // parts)
        for at in range(16, 8 * CALL_FIELDS, 8):
            value = load_integer(call + at)
            base = load_integer(bases + 8 * (value >> BASE_SHIFT))
            store_integer(arguments + at, base + (value & (WORKSPACE - 1)))
        _call_kernel(load_integer(call), arguments)


@kernel
def _await(counter: int, wanted: int) -> None:
    pauses = 0
    while _read_counter(counter) < wanted:
        _pause(pauses)
        pauses += 1


@cache
def compiled_interpreter() -> Callable[[tuple[int, ...]], int]:
    """`_work`, taking a tuple. Thread 0's call returns once every task has finished."""
    folder = Path(__file__).parent
    files = [*sorted(folder.glob("*.py")), folder.parent / "isa.py"]
    sources = hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()
    version = int(sources[:15], 16)

    def work(arguments: tuple[int, ...]) -> int:
        # Numba's cache notices a change to this file alone, but its key includes what the function
        # closes over. Naming the hash of every kernel's file keeps an outdated build from loading.
        _work(*arguments)
        return version

    signature = (types.UniTuple(INTEGER, _work.py_func.__code__.co_argcount),)
    try:
        return njit(signature, nogil=True, cache=True, _nrt=False)(work)
    except Exception as error:  # no folder is writable, the disk is full, or the cache is damaged
        log.info("Compiling the fused kernels without Numba's cache: %s", error)
        return njit(signature, nogil=True, _nrt=False)(work)
