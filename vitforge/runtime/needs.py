"""The files of a bundle that one of its engines cannot be loaded without."""

from vitforge.bundle import Artifact, Bundle
from vitforge.engines.table import find_backend
from vitforge.verify.passed_outputs import passed_outputs


def needed_to_run(bundle: Bundle, engine: Artifact) -> list[Artifact]:
    """The engine itself, whatever else its backend reads, and the probes that check it."""
    assert engine.target is not None
    backend, manifest = find_backend(engine.target.backend, engine.target.device), bundle.manifest
    probes = (manifest.find("probes"), manifest.find("probe-logits", engine.precision))
    passed = [passed_outputs(manifest, engine)] if manifest.is_packed else []
    return [engine, *backend.also_reads(bundle, engine), *filter(None, probes), *passed]
