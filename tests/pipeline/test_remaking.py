"""Bundles of release 0.1.0, whose INT8 graphs overflow in TensorRT."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import vitforge
from benchmarks.plan_checks import eight_bit_products, overflowing_products
from benchmarks.plan_reader import read_launches
from tests.support.miniatures import FAMILIES, relative_error
from vitforge import graphs, pipeline
from vitforge.bundle import SelfCheck, Target, edit_bundle, open_bundle
from vitforge.engines.tensorrt.backend import TensorRtRtx
from vitforge.errors import EngineError
from vitforge.pipeline.export import RECIPE
from vitforge.pipeline.remaking import remake_graphs
from vitforge.verify.self_check import read_probes

ELSEWHERE = Target("tensorrt", "cuda", "Another GPU", "10.8.0")


@pytest.fixture(params=FAMILIES)
def old(request, tmp_path):
    """With a TensorRT engine that another machine built."""
    released = Path(__file__).parents[1] / "bundle" / "format1" / request.param
    with edit_bundle(path := shutil.copytree(released, tmp_path / "bundle")) as draft:
        graph = draft.require("graph", "int8")
        draft.add("engine", "engines/old.plan", b"?", [graph], precision="int8", target=ELSEWHERE)
    return path


def overflows(file):
    return graphs.can_overflow(graphs.parse(file.read_bytes()).graph)


def test_deploy_remakes_the_graphs_with_no_calibration_images_and_no_torch(old, images):
    pytest.importorskip("tensorrt_rtx")
    before = open_bundle(old)
    expected = {p: read_probes(before, p).expected for p in ("fp16", "int8")}
    script = (
        "import sys; sys.modules['torch'] = None\n"
        "import vitforge\n"
        "assert not vitforge.deploy(sys.argv[1], eval=sys.argv[2]).errors"
    )
    subprocess.run([sys.executable, "-c", script, old, images], check=True)

    after = open_bundle(old)
    assert not (old / "engines" / "old.plan").exists()
    assert after.require("scales", "int8") == before.require("scales", "int8")
    for precision, limit in (("fp16", 0.005), ("int8", 0.03)):
        assert after.require("graph", precision).sha256 != before.require("graph", precision).sha256
        assert relative_error(read_probes(after, precision).expected, expected[precision]) < limit
    plan = after.manifest.find("engine", "int8", TensorRtRtx().build_target())
    launches = read_launches(after.read(plan), 1)
    assert eight_bit_products(launches) and not overflowing_products(launches)

    with edit_bundle(old) as draft:
        remake_graphs(draft, ["fp16", "int8"], RECIPE)
    assert open_bundle(old).manifest == after.manifest


def test_build_keeps_the_cpu_engines_and_their_verdicts(old):
    anywhere, here = Target("openvino", "cpu"), Target("openvino", "cpu", "x86_64", "2026.5.0")
    with edit_bundle(old) as draft:
        shared = draft.add_as_engine(draft.require("graph", "int8"), anywhere, "")
        draft.record(SelfCheck(shared.sha256, here))
    before = open_bundle(old).manifest
    pipeline.build(old, precision="fp32", device="cpu")

    after = open_bundle(old)
    assert not overflows(old / "int8.onnx")
    assert not after.manifest.find("engine", "int8", ELSEWHERE)
    assert all(after.is_intact(artifact) for artifact in after.manifest.artifacts)
    assert after.manifest.has_passed_self_check(
        after.manifest.find("engine", "int8", anywhere), here
    )
    ran = [r for r in before.verdicts if r.precision == "int8" and not r.simulated]
    assert ran == [r for r in after.manifest.verdicts if r.precision == "int8"] != []
    vitforge.load(old, "int8", "onnxruntime", "cpu").close()


def test_commands_that_change_nothing_never_hand_out_the_old_graph(old, tmp_path):
    assert overflows(old / "int8.onnx")
    with pytest.raises(EngineError, match=r"overflow.*vitforge build"):
        pipeline.trtexec_commands(old, precision="int8")
    model = pipeline.triton_repo(old, tmp_path / "models", precision="int8")
    assert not overflows(Path(model.folder, "int8.onnx"))
