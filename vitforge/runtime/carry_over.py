"""Carry a packed engine's pass over to another CPU, GPU or version of its backend.

A packed bundle has no reference to run parity against. Its engine keeps its pass only where it
gives the probe outputs that it gave when it passed.
"""

from dataclasses import replace

from vitforge.bundle import Bundle
from vitforge.engines.engine import Engine
from vitforge.engines.runner import Runner
from vitforge.errors import UnavailableError
from vitforge.precisions import PRECISIONS
from vitforge.verify.passed_outputs import drift, passed_outputs


def needs_carrying_over(bundle: Bundle, engine: Engine) -> bool:
    manifest = bundle.manifest
    return manifest.is_packed and manifest.verdict(engine.artifact, engine.here) != "pass"


def as_packed(bundle: Bundle, engine: Engine) -> Engine:
    """A packed engine, on the target where it passed."""
    return replace(
        engine, here=passed_outputs(bundle.manifest, engine.artifact).target or engine.here
    )


def condition(bundle: Bundle, engine: Engine) -> str:
    """What will decide whether the engine runs, for commands that do not open it."""
    return (
        f"it passed parity under {as_packed(bundle, engine).here}, and will run under "
        f"{engine.here} only if it reproduces its probe outputs to within {_tolerance(engine):g}"
    )


def carry_over(bundle: Bundle, engine: Engine, runner: Runner) -> str:
    """Say that the pass was carried over, or raise UnavailableError."""
    error, limit = drift(bundle, engine.artifact, runner), _tolerance(engine)
    was = as_packed(bundle, engine).here
    if not error <= limit:
        raise UnavailableError(
            f"The {engine.name} engine of {bundle.place} passed parity under {was}. Under "
            f"{engine.here}, its probe outputs differ from those that it gave then by {error:.2g} "
            f"(limit {limit:g}), so the pass is not carried over. Go back to what it passed "
            f"under, or on this kind of machine run {bundle.command('deploy', '--eval', 'DIR')}."
        )
    return (
        f"its pass was carried over from {was} to {engine.here}, where it reproduced its probe "
        f"outputs to {error:.2g} (limit {limit:g})"
    )


def _tolerance(engine: Engine) -> float:
    return PRECISIONS[engine.precision].carry_over_tolerance
