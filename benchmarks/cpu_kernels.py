"""Where the fused CPU engine's time goes on one core, beside each kernel's arithmetic floor.

python -m benchmarks.cpu_kernels BUNDLE...

The floor is a kernel's multiply-adds at the rate that `product` reaches on values in the L1 cache.
An instruction does half as many in 16 bits as in 8, and a quarter as many in FP32.
"""

import sys
import time
from collections import Counter

import numpy as np

from benchmarks.markdown import table
from vitforge import host
from vitforge.bundle import open_bundle
from vitforge.bundle.probes import probe_images
from vitforge.engines.fused.cpu.chains import Call, Chain
from vitforge.engines.fused.cpu.kernels.interpreter import WORKSPACE, compiled_interpreter
from vitforge.engines.fused.cpu.kernels.simd import LANES, TILE_ROWS
from vitforge.engines.fused.cpu.memory import Region
from vitforge.engines.fused.cpu.packing import Packer
from vitforge.engines.fused.cpu.planning import Plan
from vitforge.engines.fused.cpu.runner import Executable
from vitforge.engines.fused.cpu.schedule import Schedule
from vitforge.engines.fused.program import Linear, Quantised
from vitforge.engines.fused.sources import program_for
from vitforge.verify.benchmark import wall_clock

ROUNDS = 25


def chain_of(calls: list[Call], slab_bytes: int) -> Chain:
    chain = Chain(Packer())
    chain.calls, chain.slab.size = calls, slab_bytes
    return chain


def peak_rate() -> float:
    """8-bit multiply-adds a second, on a panel as long as stays in the L1 cache."""
    inputs, region, chain = 640, Region(WORKSPACE), Chain(Packer())
    ones = np.ones(LANES, np.float32)
    found = Quantised(
        np.ones((2, inputs), np.float32), np.ones((LANES, inputs), np.int8), ones, ones
    )
    chain.product(chain.quantise(region.rows(3 * TILE_ROWS, inputs), Linear("", None, ones, found)))
    chain.calls += chain.calls[1:] * 20_000
    (schedule := Schedule(1)).add([chain])
    memory = (executable := Executable(schedule, region.size)).new_memory()
    seconds = min(wall_clock(lambda: executable.run(memory)) for _ in range(ROUNDS))
    return sum(call.multiply_adds for call in chain.calls) / seconds


def seconds_per_call(plan: Plan, image: np.ndarray) -> np.ndarray:
    """The calls run in their usual order, so each finds the cache as it usually would."""
    schedule, calls = Schedule(1), plan.schedule.calls
    for call in [*calls, *(call._replace(extent=0) for call in calls)]:  # to time the timing too
        schedule.add([chain_of([call], plan.schedule.slab_bytes)])
    executable, interpret, times = (
        Executable(schedule, plan.workspace.size),
        compiled_interpreter(),
        [],
    )
    (memory := executable.new_memory()).view(plan.input, np.uint8)[...] = image.reshape(
        len(image), -1
    )
    for _ in range(ROUNDS):
        progress = executable.new_progress()
        phases = (executable.phases[n : n + 2] for n in range(len(schedule.calls)))
        every = [executable.arguments(each, progress, memory, 0) for each in phases]
        clock = [time.perf_counter()]
        for arguments in every:
            interpret(arguments)
            clock.append(time.perf_counter())
        times.append(np.diff(clock))
    real, empty = np.split(np.median(times, 0), 2)
    return real - empty


def kernel_table(path: str, peak: float) -> str:
    bundle = open_bundle(path)
    plan = Plan(program_for(bundle, "int8", on_gpu=False), Packer(), 1, takes_bytes=True)
    spent, floors = Counter(), Counter()
    seconds = seconds_per_call(plan, probe_images(bundle, 1)[0])
    for call, taken in zip(plan.schedule.calls, seconds, strict=True):
        name, value_bytes = call.kernel.__name__, 4
        if name in ("product", "attend"):
            value_bytes = call.arguments.get("code_bytes", 2)
        title = f"`{name}`" + f", {8 * value_bytes} bits" * (name == "product")
        spent[title] += taken
        floors[title] += call.multiply_adds * value_bytes / peak
    spent["All"], floors["All"] = spent.total(), floors.total()
    rows = ([k, f"{1000 * t:.2f}", f"{1000 * floors[k]:.2f}"] for k, t in spent.most_common())
    return table([bundle.model.name, "ms", "Floor, ms"], rows)


if __name__ == "__main__":
    rate = peak_rate()
    print(
        f"{host.cpu_description()}: {rate / 1e9:.0f} billion 8-bit multiply-adds a second a core."
    )
    for each in sys.argv[1:]:
        print(f"\n{kernel_table(each, rate)}")
