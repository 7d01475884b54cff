import os
import shutil
from importlib import import_module
from pathlib import Path

import pytest
from hypothesis import settings

import vitforge
from tests.support.miniatures import AWKWARD_NAMES, small_swin, write_images
from vitforge import host, pipeline
from vitforge.engines.cuda.driver import Gpu
from vitforge.engines.fused.cpu.backend import FusedCpu
from vitforge.engines.openvino.backend import OpenVino
from vitforge.errors import UnavailableError
from vitforge.worker import InProcess

host.turn_off_telemetry()  # some tests import onnxruntime themselves
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")

ROOT = Path(__file__).parents[1]


def has_gpu():
    try:
        Gpu(0)
    except UnavailableError:
        return False
    return True


if not has_gpu():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads this when it is first imported


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not has_gpu():
        pytest.skip("needs an NVIDIA GPU")


OTHER_CPU_BACKENDS = {backend: backend.probe for backend in (FusedCpu, OpenVino)}


@pytest.fixture(scope="session", autouse=True)
def one_cpu_backend():
    """Otherwise, which engine is a miniature's default would hang on its timings."""

    def absent(*_):
        raise UnavailableError("This backend is left to its own tests.")

    with pytest.MonkeyPatch.context() as patch:
        for backend in OTHER_CPU_BACKENDS:
            patch.setattr(backend, "probe", absent)
        yield


@pytest.fixture(scope="session", autouse=True)
def own_cache_folder(tmp_path_factory):
    """Keeps the stand-in's compiled kernels, and downloaded bundles, out of the user's cache."""
    with pytest.MonkeyPatch.context() as patch:
        folder = tmp_path_factory.mktemp("cache")
        patch.setattr("vitforge.caches.cache_root", lambda: folder)
        yield


@pytest.fixture(scope="module")
def every_cpu_backend(deployed_original):
    """The shared miniature is deployed first, so that it has ONNX Runtime's engines alone."""
    with pytest.MonkeyPatch.context() as patch:
        for backend, probe in OTHER_CPU_BACKENDS.items():
            patch.setattr(backend, "probe", probe)
        yield


@pytest.fixture(scope="session")
def sample_data():
    folder = Path(os.environ.get("VITFORGE_TEST_DATA", ROOT.parent / "shared" / "data"))
    if not (folder / "imagenet").is_dir():
        pytest.skip("set VITFORGE_TEST_DATA to the sample images: see docs/architecture.md")
    return folder


@pytest.fixture(scope="session")
def images(tmp_path_factory):
    return write_images(tmp_path_factory.mktemp("images"), 40)


@pytest.fixture(scope="session")
def calibration_images(tmp_path_factory):
    return write_images(tmp_path_factory.mktemp("calibration"), 24, seed=2)


@pytest.fixture(scope="session")
def calibrated_original(tmp_path_factory, calibration_images):
    bundle = tmp_path_factory.mktemp("calibrated") / "bundle"
    pipeline.export(small_swin(), bundle, max_batch=10)
    pipeline.calibrate(bundle, calibration_images)
    return bundle


@pytest.fixture
def calibrated(calibrated_original, tmp_path):
    """A miniature Swin with all three graphs, and nothing built."""
    return shutil.copytree(calibrated_original, tmp_path / "calibrated")


@pytest.fixture(scope="session")
def deployed_original(tmp_path_factory, calibrated_original):
    bundle = shutil.copytree(calibrated_original, tmp_path_factory.mktemp("deployed") / "bundle")
    judging = write_images(tmp_path_factory.mktemp("judging"), 210, seed=3)
    vitforge.deploy(bundle, eval=judging, device="cpu")
    return bundle


@pytest.fixture
def deployed(deployed_original, tmp_path):
    """The same, with FP32 and INT8 CPU engines that passed."""
    return shutil.copytree(deployed_original, tmp_path / "deployed")


@pytest.fixture
def stand_in(monkeypatch):
    """Puts the stand-in GPU and TensorRT in place of any real ones.

    Engines stay in this process, where a test can reach them, unless it calls
    `faults.use_real_processes`.
    """
    if has_gpu():
        pytest.skip("there is a real GPU")
    pytest.importorskip("tensorrt_rtx")
    from tests.support import stand_in as fakes

    monkeypatch.setattr("vitforge.pipeline.isolation.Worker", InProcess)
    return fakes.install(monkeypatch)


@pytest.fixture
def quick_timings(monkeypatch):
    monkeypatch.setattr(import_module("vitforge.pipeline.deploy"), "SECONDS_PER_TIMING", 0.01)


@pytest.fixture
def no_gpu(monkeypatch):
    def refuse():
        raise UnavailableError("There is no GPU.")

    monkeypatch.setattr("vitforge.engines.cuda.driver.load_driver", refuse)


@pytest.fixture(scope="session")
def named_original(tmp_path_factory):
    """An FP32 bundle called `pets`, whose class names would be trouble if they were not text."""
    bundle = tmp_path_factory.mktemp("named") / "pets"
    pipeline.export(small_swin(), bundle, max_batch=10, classes=AWKWARD_NAMES)
    return bundle


@pytest.fixture
def page():
    """A tab of a real browser. A script error, or a dialog that injected markup opens, fails."""
    program = shutil.which("chromium") or shutil.which("google-chrome")
    if not program:
        pytest.skip("needs Chromium on the PATH")
    from playwright.sync_api import sync_playwright

    troubles = []
    with sync_playwright() as playwright:
        tab = playwright.chromium.launch(executable_path=program).new_page()
        tab.on("pageerror", lambda error: troubles.append(error))
        tab.on("dialog", lambda dialog: (troubles.append(dialog), dialog.dismiss()))
        yield tab
    assert not troubles
