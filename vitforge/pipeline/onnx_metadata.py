"""What a whole model's ONNX file says of itself, so that it can be used without its bundle.

docs/bundle.md lists the keys. An engine that is built from a graph inherits the graph's.
"""

import json
from dataclasses import asdict

import onnx

from vitforge.bundle import Artifact, Draft, ModelSpec


def metadata_of(model: ModelSpec) -> dict[str, str]:
    # Steps at their usual value are left out, so a client can refuse any key that it does not know.
    recipe = {name: value for name, value in asdict(model.preprocess).items() if value is not None}
    return {
        "task": model.task or ("classification" if model.output == "logits" else model.output),
        "labels": json.dumps(model.classes.names),
        "preprocess": json.dumps(recipe),
        "input": model.input,
        "scores": "probabilities" if model.gives_probabilities else "raw",
        "random_weights": json.dumps(model.random_weights),
    }


def with_metadata(graph: bytes, model: ModelSpec) -> bytes:
    proto = onnx.load_model_from_string(graph)
    entries = {entry.key: entry.value for entry in proto.metadata_props} | metadata_of(model)
    # In onnx_ir's order, so that building an engine again gives the same bytes and keeps its pass.
    onnx.helper.set_model_props(proto, dict(sorted(entries.items())))
    return proto.SerializeToString(deterministic=True)


def is_whole_model(artifact: Artifact) -> bool:
    return artifact.kind in ("graph", "engine") and artifact.file.endswith(".onnx")


def update_metadata(draft: Draft) -> None:
    """Call it when classes are renamed. The files compute what they did, and keep their results."""
    for artifact in {a.sha256: a for a in draft.manifest.artifacts if is_whole_model(a)}.values():
        if draft.is_intact(artifact):
            draft.rewrite(artifact, with_metadata(draft.read(artifact), draft.model))
        else:  # if it were restored later, it would bring the old names back
            kept = [a for a in draft.manifest.artifacts if a.sha256 != artifact.sha256]
            draft.manifest = draft.manifest.keeping(kept)
