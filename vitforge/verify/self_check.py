"""An engine's check of itself against the probe images and its graph's stored logits."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import safetensors.numpy

from vitforge.bundle import Bundle
from vitforge.bundle.probes import probe_images
from vitforge.data.preprocess import Pixels
from vitforge.engines.runner import Logits, Runner

LOAD_BATCHES = (1, 2)


@dataclass(frozen=True)
class Probes:
    """`tolerance` bounds each row's ||out - expected|| / ||expected||.

    Of a large output, such as a pyramid, `expected` has only every `stride`-th value.
    """

    images: Pixels
    expected: Logits
    tolerance: float
    stride: int = 1

    def find_fault(self, runner: Runner, batch_sizes: Iterable[int]) -> str | None:
        """What is wrong with `runner`, or None."""
        for size in batch_sizes:
            # Reshuffled each time round, so that a fault with the probes' own period shows.
            random, count = np.random.default_rng(size), len(self.images)
            rounds = [random.permutation(count) for _ in range(0, size, count)]
            order = np.concatenate(rounds)[:size]
            if fault := self._judge(
                runner.run(self.images[order])[:, :: self.stride], order.tolist()
            ):
                return f"at batch {size}, {fault}"
        return None

    def _judge(self, logits: Logits, order: list[int]) -> str | None:
        if logits.shape != self.expected[order].shape:
            return f"the logits have shape {logits.shape}, not {self.expected[order].shape}"
        if not np.isfinite(logits).all():
            return "some logits are not finite"
        for row, probe in enumerate(order):
            errors = row_errors(logits[row], self.expected)
            if not errors[probe] <= self.tolerance:
                return f"row {row} has logit error {errors[probe]:.3g} (limit {self.tolerance:.3g})"
            # A model may answer all probes alike to within the tolerance, and hide mixed-up rows.
            if errors.min() < errors[probe] / 4:
                return f"row {row} holds another image's logits"
        return None


def row_errors(logits: Logits, expected: Logits) -> Logits:
    scale = np.maximum(np.linalg.norm(expected, axis=-1), np.finfo(np.float32).tiny)
    return np.linalg.norm(logits - expected, axis=-1) / scale


def serving_batches(largest: int) -> list[int]:
    """1, 2 and `largest`, for what may be given no more than that."""
    return sorted({min(size, largest) for size in (*LOAD_BATCHES, largest)})


def build_batches(max_batch: int) -> list[int]:
    """3 is there because a TensorRT runner replays graphs for the others and enqueues this one."""
    return sorted({*LOAD_BATCHES, 3, max_batch})


def read_probes(bundle: Bundle, precision: str) -> Probes:
    artifact = bundle.require("probe-logits", precision)
    expected = safetensors.numpy.load(bundle.read(artifact))["logits"]
    return Probes(
        probe_images(bundle), expected, artifact.details["tolerance"], artifact.details["stride"]
    )
