"""The outputs that a packed engine gave for the probes where it passed parity.

The self-check compares an engine with its graph, and must allow for all of their differences. This
compares an engine with itself, so it can be far tighter: tight enough to carry a pass over to
another CPU or another version of the backend.
"""

from dataclasses import replace

import numpy as np
import safetensors.numpy

from vitforge.bundle import Artifact, Bundle, Manifest, Target
from vitforge.engines.runner import Runner
from vitforge.errors import BundleError
from vitforge.outputs import Values, flatten_outputs
from vitforge.verify.self_check import Probes, read_probes, row_errors

KIND = "passed-outputs"


def probe_outputs(runner: Runner, images: np.ndarray, stride: int) -> Values:
    """Always in pairs: outputs may be large, and a GPU's kernels differ with the batch size."""
    pairs = (images[start : start + 2] for start in range(0, len(images), 2))
    return np.concatenate([flatten_outputs(runner.run(x))[:, ::stride].copy() for x in pairs])


def record_outputs(
    bundle: Bundle, engine: Artifact, here: Target, runner: Runner
) -> tuple[Artifact, bytes]:
    probes = read_probes(bundle, str(engine.precision))
    data = safetensors.numpy.save({"logits": _outputs(runner, probes)})
    file = f"engines/{here.backend}-{here.device}-{engine.precision}.probes.safetensors"
    artifact = Artifact.of(KIND, file, data, precision=engine.precision, target=here)
    return replace(artifact, sources=(engine.sha256,)), data


def passed_outputs(manifest: Manifest, engine: Artifact) -> Artifact:
    """Its `target` is where the engine passed."""
    for each in manifest.artifacts:
        is_engines = (each.kind, each.precision) == (KIND, engine.precision)
        if is_engines and each.target and engine.target and engine.target.admits(each.target):
            return each
    raise BundleError(
        f"The manifest lists no probe outputs for {engine.file}. Pack the full bundle again."
    )


def drift(bundle: Bundle, engine: Artifact, runner: Runner) -> float:
    """The largest ||now - then|| / ||then|| over the probes. It is NaN if an output is."""
    then = safetensors.numpy.load(bundle.read(passed_outputs(bundle.manifest, engine)))["logits"]
    now = _outputs(runner, read_probes(bundle, str(engine.precision)))
    return float(row_errors(now, then).max())


def _outputs(runner: Runner, probes: Probes) -> Values:
    return probe_outputs(runner, probes.images, probes.stride)
