"""The self-check: run an engine on the probe images, and compare with its graph's stored outputs.

Building, loading, serving and `parity --url` all use `Probes.find_fault`. They differ only in the
batch sizes that they try, and in what they do about a fault.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import safetensors.numpy

from vitforge.bundle import Bundle
from vitforge.bundle.probes import probe_images
from vitforge.data.preprocess import Pixels
from vitforge.engines.cuda.lanes import LANES, batch_buckets
from vitforge.engines.runner import Laned, Runner
from vitforge.errors import EngineError
from vitforge.outputs import Values, flatten_outputs

LOAD_BATCHES = (1, 2)
_FEWEST_TO_TELL_APART = 8


@dataclass(frozen=True)
class Fault:
    """Why an engine failed. `error` is set if it raised one, and None if it answered wrongly."""

    reason: str
    error: EngineError | None = None


@dataclass(frozen=True)
class Probes:
    """`tolerance` bounds each row's ||out - expected|| / ||expected||.

    Of a large output, such as a pyramid, `expected` has only every `stride`-th value.
    """

    images: Pixels
    expected: Values
    tolerance: float
    stride: int = 1

    def find_fault(self, runner: Runner, batch_sizes: Iterable[int]) -> Fault | None:
        """What is wrong with `runner`, or None. A GPU runner is tried on each of its lanes."""
        for size in batch_sizes:
            random = np.random.default_rng(size)
            orders = [self._shuffled(size, random) for _ in range(LANES)]
            try:
                if isinstance(runner, Laned):
                    results = runner.run_on_each_lane(self.images[order] for order in orders)
                else:
                    results = [runner.run(self.images[orders[0]])]
            except EngineError as error:
                return Fault(str(error), error)
            for lane, (outputs, order) in enumerate(zip(results, orders, strict=False), 1):
                if reason := self._judge(flatten_outputs(outputs)[:, :: self.stride], order):
                    where = f" on lane {lane}" if lane > 1 else ""
                    return Fault(f"at batch {size}{where}, {reason}")
        return None

    def _shuffled(self, size: int, random: np.random.Generator) -> list[int]:
        # A large batch repeats the probes. Each repeat is shuffled afresh, or an engine that
        # mixed up rows a whole repeat apart would pass.
        count = len(self.images)
        return np.concatenate([random.permutation(count) for _ in range(0, size, count)])[
            :size
        ].tolist()

    def _judge(self, logits: Values, order: list[int]) -> str | None:
        if logits.shape != self.expected[order].shape:
            return f"the logits have shape {logits.shape}, not {self.expected[order].shape}"
        if not np.isfinite(logits).all():
            return "some logits are not finite"
        for row, probe in enumerate(order):
            errors = row_errors(logits[row], self.expected)
            if not errors[probe] <= self.tolerance:
                return f"row {row} has logit error {errors[probe]:.3g} (limit {self.tolerance:.3g})"
            # A model may answer all probes alike to within the tolerance, and hide mixed-up rows.
            # Among a handful of values, another probe's may be the nearest by chance.
            if errors.min() < errors[probe] / 4 and logits.shape[1] >= _FEWEST_TO_TELL_APART:
                return f"row {row} holds another image's logits"
        return None


def row_errors(logits: Values, expected: Values) -> Values:
    errors, sizes = (np.linalg.norm(x, axis=-1) for x in (logits - expected, expected))
    return relative_errors(errors, sizes)


def relative_errors(errors: Values, sizes: Values) -> Values:
    """Each image's error over its output's size, or over half the usual size if that is more.

    A model with one output may give nearly 0 for an image, beside which any rounding is large.
    """
    usual = np.sqrt(np.mean(np.square(sizes)))
    return errors / sizes.clip(min=max(float(usual) / 2, float(np.finfo(np.float32).tiny)))


def serving_batches(largest: int) -> list[int]:
    """The batch sizes to check on a runner that is never given more than `largest` images."""
    return sorted({min(size, largest) for size in (*LOAD_BATCHES, largest)})


def build_batches(max_batch: int, device: str) -> list[int]:
    """The batch sizes to check on a new engine.

    On a GPU each bucket has kernels and a CUDA graph of its own. The two sizes between buckets
    try the paths that pad a batch, or that run it with no graph.
    """
    if device != "cuda":
        return sorted({*LOAD_BATCHES, 3, max_batch})
    return sorted({*batch_buckets(max_batch), min(5, max_batch), max(max_batch - 1, 1)})


def read_probes(bundle: Bundle, precision: str) -> Probes:
    artifact = bundle.require("probe-logits", precision)
    expected = safetensors.numpy.load(bundle.read(artifact))["logits"]
    return Probes(
        probe_images(bundle), expected, artifact.details["tolerance"], artifact.details["stride"]
    )
