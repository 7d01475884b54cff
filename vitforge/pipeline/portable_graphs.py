"""Put a portable graph in a bundle, with the probe logits that its engines must reproduce."""

import math
from contextlib import closing

import numpy as np
import safetensors.numpy

from vitforge.bundle import Artifact, Draft
from vitforge.bundle.probes import probe_images
from vitforge.engines.onnxruntime.simulation import simulate
from vitforge.precisions import PRECISIONS
from vitforge.verify.passed_outputs import probe_outputs
from vitforge.verify.self_check import read_probes, row_errors

# An engine rounds in other places than the CPU run that gave the stored outputs. It may differ from
# them by this factor times their own error against FP32, and always by the precision's floor.
TOLERANCE_FACTOR, TOLERANCE_CEILING = 2.5, 0.5
STORED_VALUES = 32768


def has_graph(draft: Draft, precision: str, recipe: str) -> bool:
    return all(draft.reusable(kind, precision, recipe) for kind in ("graph", "probe-logits"))


def add_graph(
    draft: Draft, precision: str, data: bytes, sources: list[Artifact], recipe: str
) -> None:
    graph = draft.add(
        "graph", f"{precision}.onnx", data, sources, precision=precision, recipe=recipe
    )
    # Each is compared with FP32's below, so they must hold the same values.
    stride = (
        probe_stride(draft.model.output_shapes)
        if precision == "fp32"
        else read_probes(draft, "fp32").stride
    )
    with closing(simulate(draft, graph)) as runner:
        logits = probe_outputs(runner, probe_images(draft), stride)
    tolerance = PRECISIONS[precision].tolerance_floor
    if precision != "fp32":
        error = np.nan_to_num(row_errors(logits, read_probes(draft, "fp32").expected)).max()
        tolerance = min(max(tolerance, TOLERANCE_FACTOR * float(error)), TOLERANCE_CEILING)
    draft.add(
        "probe-logits",
        f"probes.{precision}.safetensors",
        safetensors.numpy.save({"logits": logits}, {"precision": precision}),
        [graph, draft.require("probes")],
        precision=precision,
        recipe=recipe,
        details={"tolerance": tolerance, "stride": stride},
    )


def probe_stride(shapes: dict[str, tuple[int, ...]]) -> int:
    """Of a large output, only every stride-th value is stored.

    It is the longest stride that still meets every channel, row and column of every output.
    """

    def meets_all(stride: int) -> bool:
        start = 0
        for shape in shapes.values():
            indices = np.unravel_index(np.arange(-start % stride, math.prod(shape), stride), shape)
            if any(len(np.unique(axis)) < size for axis, size in zip(indices, shape, strict=True)):
                return False
            start += math.prod(shape)
        return True

    longest = sum(map(math.prod, shapes.values())) // STORED_VALUES + 1
    return next(stride for stride in range(longest, 0, -1) if meets_all(stride))
