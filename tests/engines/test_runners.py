"""What every runner owes its callers. The `gpu` cases are the ones that show a GPU doing it."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import vitforge
from tests.support.miniatures import SIZE, relative_error, small_swin, torch_logits
from vitforge import pipeline
from vitforge.bundle import edit_bundle
from vitforge.data.probes import make_probes
from vitforge.engines.cuda.device_arrays import DeviceArray
from vitforge.engines.cuda.driver import Gpu
from vitforge.engines.table import BACKENDS, find_backend
from vitforge.errors import EngineError, InputError, UnavailableError
from vitforge.pipeline.engine_under_test import EngineUnderTest
from vitforge.precisions import PRECISIONS

IMAGES = make_probes(SIZE, 37, seed=5)
ON_GPU = [
    pytest.param(
        (backend.name, "cuda", precision, False),
        marks=pytest.mark.gpu,
        id=f"{backend.name}-{precision}",
    )
    for backend in BACKENDS
    if backend.device == "cuda"
    for precision in backend.precisions
]
ENGINES = [
    pytest.param(("onnxruntime", "cpu", "fp32", False), id="cpu-fp32"),
    pytest.param(("onnxruntime", "cpu", "int8", False), id="cpu-int8"),
    pytest.param(("tensorrt", "cuda", "fp32", True), id="stand-in"),
    pytest.param(("tensorrt-rtx", "cuda", "fp32", True), id="stand-in-rtx"),
    *ON_GPU,
]


def built(bundle, backend, device, precision):
    try:
        find_backend(backend, device).probe()
    except UnavailableError as error:
        pytest.skip(str(error))
    engine = {"backend": backend, "device": device, "precision": precision}
    if precision == "fp8" and Gpu(0).capability < (8, 9):
        pytest.skip("this GPU has no FP8")
    assert not pipeline.build(bundle, **engine).errors
    return vitforge.load(bundle, **engine)


@pytest.fixture
def classifier(request, calibrated, calibration_images):
    *engine, is_stand_in = request.param
    if "fp8" in engine:
        pipeline.calibrate(calibrated, calibration_images, precisions=["fp8"])
    if is_stand_in:
        request.getfixturevalue("stand_in")
    with built(calibrated, *engine) as loaded:
        yield loaded


def assert_right(classifier, logits, images):
    limit = PRECISIONS[classifier.engine.precision].gate.logit_error
    for row, expected in zip(logits, torch_logits(small_swin(), images), strict=True):
        assert relative_error(row, expected) <= limit


@pytest.mark.parametrize("classifier", ENGINES, indirect=True)
class TestEveryRunner:
    def test_no_batch_sees_the_one_before(self, classifier):
        for start, size in [(0, 10), (10, 2), (12, 10), (22, 3), (25, 1), (0, 37)]:
            batch = IMAGES[start : start + size]
            assert_right(classifier, classifier.logits(batch), batch)

    def test_threads_get_the_serial_results(self, classifier):
        batches = [IMAGES[start : start + size] for start, size in enumerate([1, 2, 3, 12, 1])]
        serial = [classifier.logits(batch) for batch in batches]
        kept = [logits.copy() for logits in serial]

        def work(thread):
            turns = [(thread + call) % len(batches) for call in range(50)]
            return [(turn, classifier.logits(batches[turn])) for turn in turns]

        with ThreadPoolExecutor(8) as pool:
            results = [result for part in pool.map(work, range(8)) for result in part]
        for turn, logits in [*results, *enumerate(serial)]:
            np.testing.assert_allclose(
                logits,
                kept[turn],
                atol=PRECISIONS[classifier.engine.precision].gate.logit_error / 2,
            )

    def test_bad_batches_are_refused(self, classifier):
        for batch in (IMAGES.astype(np.float32), IMAGES.transpose(0, 3, 1, 2), IMAGES[0]):
            with pytest.raises(InputError, match="preprocess"):
                classifier.logits(batch)
        assert classifier.logits(IMAGES[:0]).shape == (0, 10)
        classifier.close()
        with pytest.raises(EngineError, match="closed"):
            classifier.logits(IMAGES)


@pytest.mark.parametrize("classifier", ON_GPU, indirect=True)
def test_torch_and_cupy_arrays_are_read_on_the_gpu(classifier, calibrated):
    import torch

    on_gpu = torch.from_numpy(IMAGES).cuda()
    assert_right(classifier, classifier.logits(on_gpu), IMAGES)
    assert_right(classifier, classifier.logits(on_gpu[1:4]), IMAGES[1:4])
    (timings,) = pipeline.bench(
        calibrated,
        batch=[2],
        seconds=0.05,
        device="cuda",
        backend=classifier.engine.here.backend,
        precision=classifier.engine.precision,
    ).timings.values()
    assert {timing.scope for timing in timings} == {"engine", "with copies"}
    assert_right(classifier, classifier.logits(pytest.importorskip("cupy").asarray(IMAGES)), IMAGES)


class TestTensorRtLogic:
    @pytest.fixture
    def classifier(self, stand_in, calibrated):
        with built(calibrated, "tensorrt", "cuda", "fp32") as loaded:
            stand_in.driver.calls.clear()
            yield loaded

    def test_usual_batches_replay_a_graph(self, classifier, stand_in):
        for size in (1, 2, 8, 10, 3):
            classifier.logits(IMAGES[:size])
        assert stand_in.driver.calls.count("cuGraphLaunch") == 4

    def test_second_chunk_is_uploaded_before_the_first_is_awaited(self, classifier, stand_in):
        classifier.logits(IMAGES[:20])
        calls = stand_in.driver.calls
        assert calls[: calls.index("cuStreamSynchronize")].count("cuMemcpyHtoDAsync") == 2

    @pytest.mark.parametrize(("misalign", "copies"), [(0, 0), (3, 1)])
    def test_device_array_is_awaited_and_read_in_place(
        self, classifier, stand_in, misalign, copies
    ):
        assert_right(
            classifier, classifier.logits(stand_in.on_device(IMAGES[:4], misalign)), IMAGES[:4]
        )
        assert "cuMemcpyHtoDAsync" not in stand_in.driver.calls
        assert stand_in.driver.calls.count("cuMemcpyDtoDAsync") == copies

    def test_foreign_context_and_strided_arrays_are_refused(self, classifier, stand_in):
        array = stand_in.on_device(IMAGES[:2])
        stand_in.driver.owner = 5
        with pytest.raises(InputError, match="autoprimaryctx"):
            classifier.logits(array)
        array.__cuda_array_interface__["strides"] = (9408, 56, 1, 3136)
        with pytest.raises(InputError, match="contiguous"):
            classifier.logits(array)

    def test_closing_frees_everything(self, classifier, stand_in):
        assert stand_in.driver.memory
        classifier.close()
        assert not stand_in.driver.memory

    def test_bench_times_the_engine_apart_from_its_copies(self, classifier, calibrated):
        result = pipeline.bench(calibrated, backend="tensorrt", batch=[2, 12], seconds=0.01)
        timings = result.timings["tensorrt cuda fp32"]
        scopes = [(timing.batch, timing.scope) for timing in timings]
        assert scopes == [(2, "with copies"), (2, "engine"), (12, "with copies")]
        assert {timing.machine for timing in timings} == {"Stand-in GPU"}

    def test_device_array_goes_to_the_replica_on_its_gpu(self, classifier, stand_in, calibrated):
        with vitforge.load(calibrated, device="cuda:0,1") as both:
            for index in (1, 0):
                on_device = stand_in.on_device(IMAGES[:4], gpu_index=index)
                assert_right(both, both.logits(on_device), IMAGES[:4])
            with pytest.raises(InputError, match="batch is on cuda:2"):
                both.logits(stand_in.on_device(IMAGES[:4], gpu_index=2))

    def test_device_array_reaches_an_engine_in_another_process(
        self, classifier, stand_in, calibrated, monkeypatch
    ):
        from tests.support.faults import use_real_processes

        use_real_processes(monkeypatch)
        with edit_bundle(calibrated) as draft, EngineUnderTest(draft, classifier.engine) as subject:
            logits = subject.run(DeviceArray.of(stand_in.on_device(IMAGES[:4])))["logits"]
        assert_right(classifier, logits, IMAGES[:4])

    def test_closing_after_a_fault_does_not_raise(self, classifier, stand_in):
        stand_in.driver.is_poisoned = True
        with pytest.raises(EngineError, match="ILLEGAL_ADDRESS"):
            classifier.logits(IMAGES[:1])
        stand_in.driver.refusals["cuCtxPushCurrent"] = "CUDA_ERROR_ILLEGAL_ADDRESS"
        classifier.close()
        assert stand_in.driver.calls[-1] == "cuDevicePrimaryCtxRelease"


def test_self_check_replays_every_graph_of_every_lane(stand_in, calibrated, monkeypatch):
    """Each graph in turn does nothing, which must fail the build."""
    driver, engine = stand_in.driver, {"backend": "tensorrt", "precision": "fp32"}
    usual, spoilt = type(driver)._cuGraphLaunch, None

    def launch(self, graph, stream):
        if list(self.graphs).index(graph) != spoilt:
            usual(self, graph, stream)

    monkeypatch.setattr(type(driver), "_cuGraphLaunch", launch)
    assert not pipeline.build(
        shutil.copytree(calibrated, calibrated.with_name("ok")), **engine
    ).errors
    assert len(driver.graphs) >= 2 * 5
    for spoilt in range(len(driver.graphs)):
        driver.graphs.clear()
        assert pipeline.build(calibrated, **engine).errors, spoilt


@pytest.mark.parametrize("size", [3, 5, 6, 9])
def test_self_check_tries_each_bucket_and_sizes_between(stand_in, calibrated, size):
    stand_in.trt.spoil = lambda logits: -logits if len(logits) == size else logits
    (error,) = pipeline.build(calibrated, backend="tensorrt", precision="fp32").errors
    assert f"at batch {size}" in error
