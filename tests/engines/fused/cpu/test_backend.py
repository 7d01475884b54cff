"""Fused CPU engines in bundles: building, loading, refusing, and surviving a bad program."""

import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given, settings
from hypothesis import strategies as st

import vitforge
from tests.support.miniatures import SIZE, relative_error, small_epvt, small_swin, torch_logits
from vitforge import pipeline
from vitforge.bundle import edit_bundle, open_bundle
from vitforge.data.probes import make_probes
from vitforge.engines.fused.cpu.backend import FusedCpu
from vitforge.engines.fused.cpu.runner import open_program
from vitforge.engines.fused.program_file import parse_program
from vitforge.errors import EngineError, UnavailableError

pytestmark = pytest.mark.usefixtures("every_cpu_backend")

PIXELS = make_probes(SIZE, 11, 7)
ENGINE = "engines/fused-cpu-int8.safetensors"


@pytest.fixture
def built(calibrated):
    assert not pipeline.build(calibrated, backend="fused", device="cpu").errors
    return calibrated


def fused(bundle):
    return vitforge.load(bundle, "int8", "fused", "cpu")


def in_a_new_process(script, *arguments, **variables):
    command = [sys.executable, "-c", script, *arguments]
    run = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    return run.stdout + run.stderr


@pytest.mark.parametrize("cores", [1, 2, 7])
def test_any_batch_from_several_threads_gives_the_same_bits(built, cores, monkeypatch):
    expected = fused(built).logits(PIXELS)
    assert relative_error(expected, torch_logits(small_swin(), PIXELS)) < 0.02
    monkeypatch.setenv("VITFORGE_CORES", str(cores))
    with fused(built) as engine, ThreadPoolExecutor(4) as pool:
        for _ in range(10):
            parts = pool.map(engine.logits, np.split(PIXELS, [1, 3, 4, 5, 6]))
            np.testing.assert_array_equal(np.concatenate(list(parts)), expected)


@pytest.mark.parametrize("output", ["embedding", "pyramid"])
def test_features_pass_parity(output, calibration_images, images, tmp_path):
    model = small_epvt((64, 96), widths=(32, 64))
    pipeline.export(model, tmp_path, input="float", output=output, max_batch=4)
    pipeline.calibrate(tmp_path, calibration_images)
    pipeline.build(tmp_path, backend="fused", device="cpu")
    (report,) = pipeline.parity(tmp_path, images, backend="fused", device="cpu").reports
    assert (report.name, report.images) == ("fused cpu int8", 40)
    assert 1e-3 < report.logit_error < 0.03


def test_a_tight_error_budget_runs_layers_in_16_bits(built, calibration_images):
    def codes_and_error():
        arrays = safetensors.numpy.load_file(built / ENGINE).values()
        error = relative_error(fused(built).logits(PIXELS), torch_logits(small_swin(), PIXELS))
        return sum(array.dtype == np.int8 for array in arrays), error

    layers, error = codes_and_error()
    assert layers == 4 * 4 + 1, "every linear layer but the head"
    pipeline.calibrate(built, calibration_images, max_logit_error=0.001)
    assert not (built / ENGINE).exists()
    pipeline.build(built, backend="fused", device="cpu")
    fewer, smaller = codes_and_error()
    assert 0 < fewer < layers and smaller < 0.75 * error, (fewer, smaller, error)


def test_a_shape_that_it_cannot_take_is_said_and_another_engine_serves(
    calibration_images, tmp_path, caplog
):
    pipeline.export(small_epvt(), tmp_path)
    pipeline.calibrate(tmp_path, calibration_images)
    assert not pipeline.build(tmp_path, device="cpu").errors
    assert "No fused cpu engine is built" in caplog.text and "one of 16" in caplog.text
    assert vitforge.load(tmp_path, "int8").engine.here.backend != "fused"
    with pytest.raises(UnavailableError, match="multiples of 32"):
        pipeline.build(tmp_path, backend="fused", device="cpu")


def test_a_cpu_that_it_cannot_take_is_said_and_another_engine_serves(built):
    script = (
        "import sys, vitforge, vitforge.pipeline\n"
        "assert not vitforge.pipeline.build(sys.argv[1], precision='int8', device='cpu').errors\n"
        "assert vitforge.load(sys.argv[1], 'int8').engine.here.backend != 'fused'"
    )
    assert "need AVX2" in in_a_new_process(script, built, NUMBA_CPU_NAME="generic")


def test_a_bundle_from_before_programs_gets_one(built):
    """0.1.0 wrote no program, and kept the scales of only those layers that its graph quantised."""
    expected = fused(built).logits(PIXELS)
    manifest = json.loads((built / "manifest.json").read_text())
    manifest["artifacts"] = [
        a for a in manifest["artifacts"] if a["kind"] != "program" and a["file"] != ENGINE
    ]
    (statistics,) = (a for a in manifest["artifacts"] if a["kind"] == "statistics")
    for number, layer in enumerate(statistics["details"]["layers"]):
        del layer["quantised_per_token"]
        layer["quantised"] = number > 2
    (built / "manifest.json").write_text(json.dumps(manifest))
    assert not pipeline.build(built, device="cpu").errors
    assert 0 < relative_error(fused(built).logits(PIXELS), expected) < 0.02


def test_it_builds_and_runs_with_no_torch_and_nowhere_to_cache(calibrated, tmp_path):
    """A file where each cache folder would be stops even root from making one."""
    package = shutil.copytree(
        Path(vitforge.__file__).parent,
        tmp_path / "site" / "vitforge",
        ignore=shutil.ignore_patterns("__pycache__"),
    )
    for blocked in (package / "engines/fused/cpu/kernels/__pycache__", tmp_path / "home"):
        blocked.touch()
    script = (
        "import logging, sys\n"
        "sys.path.insert(0, sys.argv[2]); sys.modules['torch'] = None\n"
        "logging.basicConfig(level='INFO')\n"
        "import numpy, vitforge.pipeline\n"
        "from numba.core import event\n"
        "assert not vitforge.pipeline.build(sys.argv[1], backend='fused', device='cpu').errors\n"
        "engine = vitforge.load(sys.argv[1], 'int8', 'fused')\n"
        "with event.install_recorder('numba:compile') as compiles:\n"
        "    for count in (1, 5):\n"
        "        engine.logits(numpy.zeros((count, 56, 56, 3), 'uint8'))\n"
        "assert not compiles.buffer"
    )
    home = dict.fromkeys(["HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"], str(tmp_path / "home"))
    said = in_a_new_process(script, calibrated, package.parent, PATH="", **home)
    assert "without Numba's cache" in said


@pytest.mark.parametrize("data", [b"", b"not a program", safetensors.numpy.save({"a": np.ones(1)})])
def test_a_file_that_is_no_program_is_an_error(built, data):
    with edit_bundle(built) as draft:
        (old,) = (engine for engine in draft.manifest.engines if engine.file == ENGINE)
        draft.add("engine", ENGINE, data, [], precision="int8", target=old.target)
    with pytest.raises(EngineError, match="malformed"):
        fused(built)


@pytest.fixture(scope="module", params=["swin", "epvt", "pvt"])
def engine_file(request, calibration_images, tmp_path_factory):
    model = {
        "swin": lambda: small_swin((36, 60), depths=(2, 1)),
        "epvt": lambda: small_epvt(widths=(32, 64), depths=(1, 1)),
        "pvt": lambda: small_epvt(widths=(32, 64), depths=(1, 1), reduction="conv"),
    }[request.param]()
    pipeline.export(model, folder := tmp_path_factory.mktemp("bundle"))
    pipeline.calibrate(folder, calibration_images)
    bundle = open_bundle(folder)
    return FusedCpu().build(bundle, bundle.require("graph", "int8")).data, bundle.model


def leaves(node):
    for key, value in node.items() if isinstance(node, dict) else enumerate(node):
        yield node, key
        if isinstance(value, dict | list):
            yield from leaves(value)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@settings(max_examples=150)
@given(st.randoms(use_true_random=True))
def test_a_changed_program_is_refused_or_stays_in_its_memory(engine_file, random):
    data, model = engine_file
    arrays = safetensors.numpy.load(data)
    tree = json.loads(arrays.pop("program").tobytes())
    if random.random() < 0.5:
        parent, key = random.choice(list(leaves(tree)))
        other, its_key = random.choice(list(leaves(tree)))
        copy = json.loads(json.dumps(other[its_key]))
        parent[key] = random.choice([copy, copy, None, -1, 0, 1, 2, 3, 5, 7, 64, 2**31, 2**62])
    else:
        indices = [name for name, array in arrays.items() if array.dtype == np.int32]
        name = random.choice(sorted(indices if indices and random.random() < 0.5 else arrays))
        array = arrays[name].copy()
        array.flat[random.randrange(array.size)] = np.array(random.choice([-2, 10**4, 2**31 - 1]))
        changed = [array, array, array[1:], array[..., 1:], array.T, array.ravel(), array[None]]
        arrays[name] = np.ascontiguousarray(random.choice([*changed, array.astype(np.int64)]))
    arrays["program"] = np.frombuffer(json.dumps(tree).encode(), np.uint8)
    try:
        runner = open_program(parse_program(safetensors.numpy.save(arrays), model), model)
    except (EngineError, UnavailableError):
        return
    for count in (1, 2):
        assert runner.run(make_probes(model.preprocess.size, count))["logits"].shape == (count, 10)
    runner.close()
