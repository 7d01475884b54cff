"""Real builds with tensorrt-rtx, which needs no GPU for that."""

import onnx
import pytest

import vitforge
from vitforge import pipeline
from vitforge.bundle import Target, edit_bundle, open_bundle
from vitforge.engines.tensorrt.build import build_plan
from vitforge.errors import EngineError, UnavailableError

trt = pytest.importorskip("tensorrt_rtx")


@pytest.mark.parametrize(
    ("name", "size"),
    [
        ("swin_tiny", (224, 224)),
        ("swin_tiny", (72, 100)),
        ("epvt_tiny", (224, 224)),
        ("epvt_tiny", (256, 320)),
    ],
)
def test_real_engines_build_and_are_recorded_as_unverified(
    no_gpu, tmp_path, calibration_images, name, size
):
    bundle = tmp_path / "bundle"
    pipeline.export(name, bundle, random_weights=True, size=size)
    pipeline.calibrate(
        bundle, calibration_images, precisions=["int8", "fp8"], max_images=4, max_logit_error=1.0
    )
    summary = pipeline.build(bundle, backend="tensorrt-rtx")

    rows = {row.precision: row for row in summary.engines if "rtx" in row.engine}
    assert not summary.errors
    assert {row.status for row in rows.values()} == {"built, unverified"}
    weights = (bundle / "weights.safetensors").stat().st_size
    assert weights / 5 < rows["int8"].size < rows["fp16"].size < rows["fp32"].size
    assert weights / 5 < rows["fp8"].size < rows["fp32"].size
    assert summary.default == "onnxruntime cpu fp32"
    with pytest.raises(UnavailableError, match="no GPU"):
        vitforge.load(bundle, backend="tensorrt-rtx")


def test_parser_errors_are_shown(calibrated):
    graph = onnx.load(calibrated / "fp16.onnx")
    next(node for node in graph.graph.node if node.op_type == "Softmax").op_type = "Hardermax"
    with pytest.raises(EngineError, match="Hardermax"):
        build_plan(trt, graph.SerializeToString(), open_bundle(calibrated).model)


def test_timing_cache_is_kept_between_builds(stand_in, calibrated):
    for _ in range(2):
        pipeline.build(calibrated, backend="tensorrt", precision="fp16")
    assert stand_in.trt.caches_read == [b"", b"+"]


def test_build_leaves_no_foreign_engine_that_would_load_here(stand_in, calibrated):
    with edit_bundle(calibrated) as draft:
        graph, anywhere = draft.require("graph", "fp32"), Target("tensorrt", "cuda")
        draft.add("engine", "engines/theirs.plan", b"?", [graph], precision="fp32", target=anywhere)
    pipeline.build(calibrated, backend="tensorrt", precision="fp32")
    assert not (calibrated / "engines" / "theirs.plan").exists()
    assert vitforge.load(calibrated).engine.name == "tensorrt cuda fp32"
