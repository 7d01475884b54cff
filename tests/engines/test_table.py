"""A backend is one entry in the table: no other code has to know it."""

import onnx
import pytest

import vitforge
from vitforge import pipeline
from vitforge.bundle import edit_bundle, open_bundle
from vitforge.engines.backend import BuiltEngine
from vitforge.engines.onnxruntime.backend import OnnxRuntimeCpu
from vitforge.errors import UnavailableError, UnsupportedError


class FromScales(OnnxRuntimeCpu):
    """ONNX Runtime under another name, whose engines have more sources than their graph."""

    name, precisions, refusal = "other", ("int8",), None

    def supports(self, bundle):
        if self.refusal:
            raise UnsupportedError(self.refusal)

    def build(self, bundle, graph, gpu_index=0):
        sources = (bundle.require("scales", graph.precision), bundle.require("probes"))
        model = onnx.load_from_string(super().build(bundle, graph).data)
        model.doc_string = "Not the same bytes as ONNX Runtime's own engine."
        return BuiltEngine(model.SerializeToString(), "onnx", sources)


@pytest.fixture
def other(monkeypatch):
    table = (backend := FromScales(), OnnxRuntimeCpu())
    monkeypatch.setattr("vitforge.engines.table.BACKENDS", table)
    monkeypatch.setattr("vitforge.engines.request.BACKENDS", table)
    monkeypatch.setattr("vitforge.engines.request.BACKEND_NAMES", [each.name for each in table])
    return backend


def backends_in(bundle):
    return {engine.target.backend for engine in open_bundle(bundle).manifest.engines}


def test_new_entry_builds_and_runs_until_one_of_its_sources_changes(other, calibrated):
    assert not pipeline.build(calibrated).errors
    with vitforge.load(calibrated, "int8", "other") as classifier:
        assert classifier.engine.name == "other cpu int8"
    with edit_bundle(calibrated) as draft:
        draft.add("probes", "probes.safetensors", b"other probes", [])
    assert backends_in(calibrated) == {"onnxruntime"}


def test_refusal_is_an_error_only_if_the_backend_was_named(other, calibrated):
    other.refusal = "It takes no such model."
    assert not pipeline.build(calibrated).errors
    assert backends_in(calibrated) == {"onnxruntime"}
    with pytest.raises(UnavailableError, match="no such model"):
        pipeline.build(calibrated, backend="other")


def test_precision_that_the_device_lacks_is_left_out(other, calibrated):
    other.precisions_on = lambda gpu_index: ()
    assert not pipeline.build(calibrated).errors
    assert backends_in(calibrated) == {"onnxruntime"}
