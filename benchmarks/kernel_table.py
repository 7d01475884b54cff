"""Where a fused engine's time goes, and how far each kernel is from its floor."""

import json
from collections import defaultdict
from contextlib import closing
from functools import partial
from typing import Any

import numpy as np
import torch

from vitforge.bundle import Artifact, Bundle
from vitforge.engines.cuda.driver import Gpu
from vitforge.engines.cuda.lanes import batch_buckets
from vitforge.engines.fused.gpu import runner
from vitforge.engines.fused.gpu.launching import Launch
from vitforge.engines.fused.gpu.tuning import replaying


def profile(
    bundle: Bundle, engine: Artifact, batch: np.ndarray, copy_bytes: int = 2**29, side: int = 8192
) -> dict[str, Any]:
    """A kernel's floor is its tensors at this GPU's copy rate, or its FLOPs at cuBLAS's rate.

    Each is timed alone and repeatedly, so one whose tensors fit in L2 can beat that floor.
    """
    choices = json.loads(bundle.read(engine))["tilings"]
    launch, found = replaying(choices), defaultdict(list)
    size = min(bucket for bucket in batch_buckets(bundle.model.max_batch) if bucket >= len(batch))

    def record(call: Launch) -> None:
        launch(call)
        tensors = {x.data_ptr(): x.nbytes for x in call.arguments if isinstance(x, torch.Tensor)}
        floors = {"memory": sum(tensors.values()) / byte_rate, "arithmetic": call.flops / flop_rate}
        found[call.key].append((here.seconds_for(partial(launch, call)), floors))

    with closing(Gpu(0)) as gpu, gpu.current():
        here = runner.TorchGpu(0, gpu.stream())
        with here.current():
            source, copy = torch.empty((2, copy_bytes), dtype=torch.uint8, device=here.device)
            byte_rate = 2 * copy_bytes / here.seconds_for(partial(copy.copy_, source))
            square = torch.randn(side, side, device=here.device).half()
            flop_rate = 2 * side**3 / here.seconds_for(partial(torch.mm, square, square))
            network = runner.network_of(bundle, str(engine.precision), here.device)
            images = torch.from_numpy(batch[np.arange(size) % len(batch)]).to(here.device)
            network(record, images)
            whole = here.seconds_for(partial(network, launch, images))

    rows = []
    for key, calls in found.items():
        seconds, floors = sum(each for each, _ in calls), calls[0][1]
        rows.append(
            {
                "kernel": key,
                "tiling": choices[key] or "cuBLAS",
                "calls": len(calls),
                "microseconds": 1e6 * seconds,
                "share": seconds / whole,
                "bound_by": max(floors, key=floors.get),
                "times_floor": seconds / len(calls) / max(floors.values()),
            }
        )
    return {
        "microseconds": 1e6 * whole,
        "share_outside_kernels": 1 - sum(row["share"] for row in rows),
        "bytes_a_second": byte_rate,
        "flops_a_second": flop_rate,
        "kernels": sorted(rows, key=lambda row: -row["share"]),
    }
