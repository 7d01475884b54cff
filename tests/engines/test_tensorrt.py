"""Real builds with tensorrt-rtx, which needs no GPU for that."""

import sys
from importlib import import_module

import onnx
import pytest

import vitforge
from benchmarks.plan_checks import fused_attentions
from benchmarks.plan_reader import read_launches
from tests.support.miniatures import SIZE, relative_error, small_swin, torch_logits
from vitforge import pipeline
from vitforge.bundle import Target, edit_bundle, open_bundle
from vitforge.data.probes import make_probes
from vitforge.engines.tensorrt.backend import TensorRtRtx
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
    print({p: r.size for p, r in rows.items()}, weights)
    for precision in ("fp16", "int8", "fp8"):
        assert weights / 5 < rows[precision].size < rows["fp32"].size
    if name == "swin_tiny":  # EPVT-T's weights are so few that its kernels decide a plan's size
        assert rows["int8"].size < rows["fp16"].size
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


def test_turing_gets_an_fp16_engine_that_no_other_gpu_loads(stand_in, calibrated, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorrt_rtx", trt)  # the GPU is a stand-in, the builder real
    monkeypatch.setattr(import_module("vitforge.pipeline.build"), "_runnable", lambda *_: [])
    stand_in.driver.capability = (7, 5)
    assert not pipeline.build(calibrated, backend="tensorrt-rtx").errors

    bundle = open_bundle(calibrated)
    (engine,) = (e for e in bundle.manifest.engines if e.target.backend == "tensorrt-rtx")
    assert engine.precision == "fp16"
    assert b"accelerators={sm75 }" in bundle.read(engine)
    assert len(fused_attentions(read_launches(bundle.read(engine), 1))) == 4
    assert engine.target.admits(TensorRtRtx().probe())
    stand_in.driver.capability = (8, 9)
    assert not engine.target.admits(TensorRtRtx().probe())


class TestRtxRunner:
    @pytest.fixture
    def compiled(self, stand_in, calibrated, tmp_path, monkeypatch):
        """The batch sizes that the stand-in had to compile, since its cache lacked them."""
        from tests.support import stand_in as fakes
        from tests.support.runtime_cache import RuntimeConfig

        found, configs, set_shape = [], [], fakes.Context.set_input_shape
        eager = trt.DynamicShapesKernelSpecializationStrategy.EAGER

        def set_input_shape(context, name, shape):
            config = vars(context).setdefault("config", configs[-1])
            assert config.dynamic_shapes_kernel_specialization_strategy == eager
            if shape[0] not in config.cache.batches:
                config.cache.batches.add(shape[0])
                found.append(shape[0])
            return set_shape(context, name, shape)

        monkeypatch.setattr(RuntimeConfig, "__init__", lambda self: configs.append(self))
        monkeypatch.setattr(fakes.Context, "set_input_shape", set_input_shape)
        monkeypatch.setattr("vitforge.caches.cache_root", lambda: tmp_path / "cache")
        pipeline.build(calibrated, backend="tensorrt-rtx", precision="fp32")
        return found

    def test_each_bucket_is_compiled_once_and_never_by_a_request(
        self, compiled, calibrated, stand_in
    ):
        assert compiled == [1, 2, 3, 4, 6, 8, 10]
        images = make_probes(SIZE, 10)
        expected = torch_logits(small_swin(), images)
        with vitforge.load(calibrated, backend="tensorrt-rtx") as classifier:
            for count in range(1, 11):
                assert relative_error(classifier.logits(images[:count]), expected[:count]) < 1e-4
            on_device = classifier.logits(stand_in.on_device(images[:5]))
            assert relative_error(on_device, expected[:5]) < 1e-4
        assert len(compiled) == 7

    def test_a_cache_that_does_not_fit_is_replaced(self, compiled, calibrated, tmp_path):
        (file,) = (tmp_path / "cache").rglob("*.cache")
        file.write_bytes(b"from another driver")
        for _ in range(2):
            vitforge.load(calibrated, backend="tensorrt-rtx").close()
        assert len(compiled) == 14

    def test_it_runs_where_no_cache_can_be_written(self, compiled, calibrated, monkeypatch, caplog):
        monkeypatch.setattr("vitforge.caches.cache_root", lambda: calibrated / "manifest.json")
        vitforge.load(calibrated, backend="tensorrt-rtx").close()
        assert "XDG_CACHE_HOME" in caplog.text
