"""The artifacts of a bundle that fused engines are made from."""

from vitforge.bundle import Artifact, Bundle
from vitforge.engines.fused.program import Program
from vitforge.engines.fused.program_file import parse_program
from vitforge.engines.fused.quantising import with_quantised_layers
from vitforge.errors import UnsupportedError
from vitforge.precisions import CALIBRATED


def read_program(bundle: Bundle) -> Program:
    """With every layer in float."""
    if (artifact := bundle.manifest.find("program")) is None:
        raise UnsupportedError(
            f"{bundle.place} has no fused program, which is made from its weights with torch. "
            f"Run {bundle.command('build')} where torch is installed."
        )
    return parse_program(bundle.read(artifact), bundle.model)


def program_for(bundle: Bundle, precision: str, *, on_gpu: bool) -> Program:
    """With the 8-bit form of each layer that calibration found to be within the error budget.

    The GPU takes the layers that the graph has in 8 bits, and keeps their floats too, since it runs
    only the wide ones in 8 bits. The CPU takes those that may be scaled per token: usually all.
    """
    program = read_program(bundle)
    if precision not in CALIBRATED:
        return program
    layers = bundle.require("statistics", precision).details["layers"]
    # 0.1.0 did not record the choice per token, and kept only the graph's layers' scales.
    key = "quantised" if on_gpu else "quantised_per_token"
    names = {layer["name"] for layer in layers if layer.get(key, layer["quantised"])}
    scales = bundle.read(bundle.require("scales", precision))
    return with_quantised_layers(program, scales, names, keep_floats=on_gpu)


def sources_of(bundle: Bundle, precision: str) -> tuple[Artifact, ...]:
    scales = [bundle.require("scales", precision)] if precision in CALIBRATED else []
    return bundle.require("program"), *scales
