import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest

import vitforge
from tests.support.miniatures import FAMILIES, SIZE, relative_error, small_epvt, torch_logits
from vitforge import pipeline
from vitforge.bundle import open_bundle
from vitforge.data.probes import make_probes
from vitforge.engines.openvino import runner as openvino_runner
from vitforge.errors import EngineError, UnavailableError

pytest.importorskip("openvino_telemetry")
PIXELS = make_probes(SIZE, 11, 7)
pytestmark = pytest.mark.usefixtures("every_cpu_backend")


@pytest.mark.parametrize("family", FAMILIES)
def test_both_precisions_match_pytorch_from_several_threads(family, calibration_images, tmp_path):
    pipeline.export(model := FAMILIES[family](), tmp_path, max_batch=4)
    pipeline.calibrate(tmp_path, calibration_images)
    assert not pipeline.build(tmp_path, backend="openvino").errors
    assert (tmp_path / "engines").exists() == (family == "epvt")
    expected = torch_logits(model, PIXELS)
    for precision, limit in (("fp32", 1e-5), ("int8", 0.05)):
        with (
            vitforge.load(tmp_path, precision, "openvino") as engine,
            ThreadPoolExecutor(4) as pool,
        ):
            parts = pool.map(engine.logits, np.split(PIXELS, [1, 3, 4, 5]))
            assert relative_error(np.concatenate(list(parts)), expected) < limit


@pytest.mark.parametrize("changes", [{}, {"reduction": "conv"}])
def test_float_input_and_several_oblong_outputs(changes, tmp_path):
    pipeline.export(
        small_epvt(size := (64, 96), **changes), tmp_path, input="float", output="pyramid"
    )
    pipeline.build(tmp_path, device="cpu")
    ours, theirs = (
        vitforge.load(tmp_path, backend=b).features(make_probes(size, 3))
        for b in ("openvino", "onnxruntime")
    )
    assert max(map(relative_error, ours, theirs)) < 1e-5


def test_it_inherits_no_pass_and_reports_to_nobody(deployed):
    pipeline.build(deployed, backend="openvino")
    assert vitforge.load(deployed, device="cpu").engine.here.backend == "onnxruntime"
    script = (
        "import sys, vitforge\n"
        "sys.addaudithook(lambda event, _: event.startswith('socket.') and print(event))\n"
        "vitforge.load(sys.argv[1], backend='openvino')\n"
        "import openvino_telemetry\n"
        "assert openvino_telemetry.Telemetry.opted_out_by_env()"
    )
    environment = {k: v for k, v in os.environ.items() if "OPENVINO" not in k}
    said = subprocess.check_output([sys.executable, "-c", script, deployed], env=environment)
    assert b"connect" not in said and b"getaddrinfo" not in said


def test_old_release_and_side_files_are_refused(named_original, tmp_path, monkeypatch):
    onnx.save(onnx.load(named_original / "fp32.onnx"), tmp_path / "a", save_as_external_data=True)
    with pytest.raises(EngineError, match="side files"):
        openvino_runner.open_openvino(
            (tmp_path / "a").read_bytes(), open_bundle(named_original).model
        )
    monkeypatch.setattr("importlib.metadata.version", lambda _: "2025.4.0")
    with pytest.raises(UnavailableError, match=r"too old.*\[openvino\]"):
        openvino_runner.openvino_version()
