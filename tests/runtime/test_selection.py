from dataclasses import replace

import numpy as np
import pytest

import vitforge
from tests.support.remedies import follow
from vitforge import pipeline
from vitforge.bundle import edit_bundle, open_bundle
from vitforge.cli import main
from vitforge.engines.table import BACKENDS
from vitforge.errors import InputError, UnavailableError, WrongResultError


def rewrite(bundle, section, change):
    with edit_bundle(bundle) as draft:
        records = tuple(map(change, getattr(draft.manifest, section)))
        draft.manifest = replace(draft.manifest, **{section: records})


def set_speeds(bundle, **speeds):
    precision = {r.report.engine: r.precision for r in pipeline.info(bundle).engines if r.report}
    rewrite(bundle, "timings", lambda t: replace(t, images_per_second=speeds[precision[t.engine]]))


@pytest.fixture
def tensorrt_alone(monkeypatch):
    """Of the GPU backends. The fused one would run in Triton's interpreter, for minutes."""
    kept = [each for each in BACKENDS if each.name == "tensorrt" or each.device == "cpu"]
    monkeypatch.setattr("vitforge.engines.request.BACKENDS", kept)


def default(bundle, **request):
    with vitforge.load(bundle, **request) as classifier:
        return classifier.engine.name


def test_default_is_the_fastest_that_passed(deployed):
    set_speeds(deployed, fp32=10.0, int8=20.0)
    assert default(deployed) == "onnxruntime cpu int8"
    set_speeds(deployed, fp32=20.0, int8=10.0)
    assert default(deployed) == "onnxruntime cpu fp32"


def test_latency_lets_batch_1_choose_and_is_remembered(deployed, images, capsys, tmp_path):
    def set_fp32_quickest_alone():
        fp32 = open_bundle(deployed).require("graph", "fp32").sha256
        speeds = {(True, True): 15.0, (True, False): 16.0, (False, True): 10.0}
        rewrite(
            deployed,
            "timings",
            lambda t: replace(
                t, images_per_second=speeds.get((t.engine == fp32, t.batch == 1), 20.0)
            ),
        )

    set_fp32_quickest_alone()
    assert default(deployed) == "onnxruntime cpu int8"
    assert "best batch size (optimised for throughput)" in pipeline.info(deployed).reason
    packed = vitforge.pack(deployed, tmp_path / "packed", optimise_for="latency")
    assert (packed.default, default(deployed)) == ("onnxruntime cpu fp32", "onnxruntime cpu int8")

    again = ["deploy", str(deployed), "--eval", str(images), "--device", "cpu"]
    for options in (["--optimise-for", "latency"], []):
        assert main(again + options) == 0
        assert default(deployed) == "onnxruntime cpu fp32"
        for text in (capsys.readouterr().out, (deployed / "report.html").read_text()):
            assert "at batch 1 (optimised for latency)" in text and "images/s is at batch 1" in text
    assert {row.timing.batch for row in pipeline.info(deployed).engines} == {1}

    pipeline.bench(deployed, batch=[1], seconds=0.01, optimise_for="throughput")
    set_fp32_quickest_alone()
    assert default(deployed) == "onnxruntime cpu int8"
    with pytest.raises(InputError, match="throughput or latency"):
        vitforge.deploy(deployed, eval=images, optimise_for="speed")


def test_failed_engine_never_runs_and_an_easier_set_does_not_redeem_it(deployed):
    set_speeds(deployed, fp32=10.0, int8=20.0)
    with edit_bundle(deployed) as draft:
        passed = next(r for r in draft.manifest.verdicts if r.precision == "int8")
        draft.record(replace(passed, image_set="hard", verdict="fail"))
        draft.record(replace(passed, image_set="easy", images=5000))
    assert default(deployed) == "onnxruntime cpu fp32"
    with pytest.raises(UnavailableError, match="int8: fail"):
        default(deployed, precision="int8")


def test_small_run_does_not_undo_a_pass(deployed, images):
    assert pipeline.parity(deployed, images, precision="int8").verdict == "inconclusive"
    assert {row.status for row in pipeline.info(deployed).engines} == {"pass"}


def test_pass_is_not_inherited_by_another_cpu(deployed, monkeypatch):
    set_speeds(deployed, fp32=10.0, int8=20.0)
    monkeypatch.setattr("vitforge.host.cpu_kind", lambda: "riscv64")
    with vitforge.load(deployed) as classifier:
        assert classifier.engine.precision == "fp32"
        assert "no engine has passed" in classifier.reason


def test_upgrade_is_not_a_silent_fall_to_a_slower_engine(deployed, monkeypatch):
    import onnxruntime

    set_speeds(deployed, fp32=10.0, int8=20.0)
    before = onnxruntime.__version__
    monkeypatch.setattr(onnxruntime, "__version__", "9.9.9")
    with pytest.raises(UnavailableError, match=rf"{before}, but 9\.9\.9 .*vitforge deploy"):
        default(deployed)
    assert default(deployed, precision="fp32") == "onnxruntime cpu fp32"


@pytest.mark.parametrize(
    "request_", [{"device": "cuda"}, {"backend": "tensorrt"}, {"precision": "fp16"}]
)
def test_what_cannot_run_is_an_error(no_gpu, deployed, request_):
    with pytest.raises(UnavailableError, match="vitforge build"):
        default(deployed, **request_)


@pytest.mark.parametrize(
    "request_", [{"device": "gpu"}, {"precision": "int4"}, {"backend": "tensorrt", "device": "cpu"}]
)
def test_meaningless_requests_are_refused(deployed, request_):
    with pytest.raises(InputError):
        default(deployed, **request_)


def test_unproven_bundle_runs_fp32_on_the_gpu(stand_in, calibrated):
    pipeline.build(calibrated, backend="tensorrt")
    assert default(calibrated) == "tensorrt cuda fp32"


def test_engine_from_another_version_or_gpu_names_both_and_the_rebuild(stand_in, calibrated):
    pipeline.build(calibrated, backend="tensorrt", precision="fp32")
    stand_in.trt.__version__, stand_in.driver.name = "11.0.0.1", "Other GPU"
    both = r"10\.8\.0 on Stand-in GPU.*11\.0\.0 on Other GPU.*vitforge build .* --backend tensorrt"
    with pytest.raises(UnavailableError, match=both) as caught:
        default(calibrated)
    assert follow(caught.value) == 0
    assert default(calibrated) == "tensorrt cuda fp32"
    assert len(list(calibrated.glob("engines/*fp32.plan"))) == 2, "both devices keep their engine"


def right_only_at_batch_1(logits):
    return np.repeat(logits[:1], len(logits), axis=0)


def test_engine_wrong_at_batch_2_fails_its_build(stand_in, calibrated):
    stand_in.trt.spoil = right_only_at_batch_1
    summary = pipeline.build(calibrated, backend="tensorrt")
    assert len(summary.errors) == 3
    assert all("at batch 2" in error for error in summary.errors)
    assert summary.default == "onnxruntime cpu fp32"


def test_engine_is_checked_on_a_device_that_has_not_run_it(stand_in, calibrated):
    import tensorrt_rtx

    pipeline.build(calibrated, backend="tensorrt-rtx", precision="fp32")
    stand_in.driver.name, tensorrt_rtx.spoil = "Other GPU", right_only_at_batch_1
    with pytest.raises(WrongResultError, match="at batch 2"):
        default(calibrated)
    assert not stand_in.driver.memory


def test_only_a_stale_default_is_an_error(
    tensorrt_alone, stand_in, deployed, images, quick_timings
):
    vitforge.deploy(deployed, eval=images, backend="tensorrt", precisions=["fp16"])
    set_speeds(deployed, fp32=10.0, int8=30.0, fp16=20.0)
    stand_in.trt.__version__ = "11.0.0.1"
    assert default(deployed) == "onnxruntime cpu int8"
    assert vitforge.deploy(
        deployed, eval=images, precisions=["fp32"], backend="onnxruntime"
    ).default

    set_speeds(deployed, fp32=10.0, int8=30.0, fp16=40.0)
    with pytest.raises(UnavailableError, match=r"10\.8\.0, but 11\.0\.0") as caught:
        default(deployed)
    assert follow(caught.value, DIR=images) == 0
    assert default(deployed, precision="fp16") == "tensorrt cuda fp16"


@pytest.mark.parametrize("verdict", ["pass", "fail"])
def test_deploy_judges_the_stand_ins_engine_and_not_its_graph(
    tensorrt_alone, stand_in, calibrated, images, quick_timings, verdict
):
    """An error of 2% gets past the FP16 self-check, so only parity on the engine can find it."""
    stand_in.trt.spoil = lambda logits: logits * (1.02 if verdict == "fail" else 1)
    summary = vitforge.deploy(calibrated, eval=images, precisions=["fp16"])
    (row,) = (row for row in summary.engines if row.precision == "fp16")
    assert (row.engine, row.status, row.report.images) == ("tensorrt cuda fp16", verdict, 40)


@pytest.mark.gpu
def test_deploy_on_a_gpu_judges_real_engines_and_simulates_nothing(calibrated, images):
    rows = vitforge.deploy(calibrated, eval=images, precisions=["fp16"]).engines
    judged = [row.report for row in rows if row.report]
    assert judged and all((r.target.device, r.verdict) == ("cuda", "pass") for r in judged)
