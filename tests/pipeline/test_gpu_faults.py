"""One fault costs one engine, and a GPU that goes unused is reported. All on the stand-in GPU."""

import os
from importlib import metadata

import pytest

import vitforge
from tests.support.miniatures import small_swin
from vitforge import host, pipeline
from vitforge.cli import main
from vitforge.engines.cuda.requirements import cuda_major_of
from vitforge.engines.table import BACKENDS, find_backend
from vitforge.errors import GpuSetupError

faults = pytest.importorskip("tests.support.faults")
pytestmark = pytest.mark.usefixtures("stand_in", "quick_timings")


@pytest.fixture
def only(monkeypatch):
    def keep(*names):
        kept = [each for each in BACKENDS if each.name in names or each.device == "cpu"]
        monkeypatch.setattr("vitforge.engines.request.BACKENDS", kept)

    return keep


def statuses(summary):
    return {row.engine: row.status for row in summary.engines if "cuda" in row.engine}


@pytest.mark.parametrize(
    ("moment", "strike", "reason"),
    [
        ("open", faults.foreign_error, "unspecified launch failure"),
        ("run_on_each_lane", faults.illegal_address, "ILLEGAL_ADDRESS"),
        ("run", faults.segmentation_fault, "Segmentation fault"),
        ("engine_timer", faults.hang, "no sign of life"),
        ("close", faults.exit_silently, "on closing"),
    ],
)
def test_fault_costs_its_engine_alone(
    only, calibrated, images, monkeypatch, moment, strike, reason
):
    only("tensorrt")
    pipeline.build(calibrated, backend="tensorrt", precision="fp32")
    faults.use_real_processes(
        monkeypatch,
        faults.Fault("tensorrt", "fp16", moment, strike),
        timeout=5 if strike is faults.hang else None,
    )
    summary = vitforge.deploy(calibrated, eval=images, precisions=["fp16", "fp32"], device="cuda")
    assert statuses(summary) == {"tensorrt cuda fp16": "fail", "tensorrt cuda fp32": "pass"}
    failed, passed = (row for row in pipeline.info(calibrated).engines if "cuda" in row.engine)
    assert reason in failed.reason
    assert (summary.default, summary.verdict) == ("tensorrt cuda fp32", "pass")
    assert passed.timing


def test_illegal_address_in_a_fused_kernel_spares_a_new_bundle(only, images, tmp_path, monkeypatch):
    only("tensorrt", "fused")
    faults.use_real_processes(
        monkeypatch, faults.Fault("fused", "fp16", "build", faults.illegal_address)
    )
    model = small_swin((32, 32), depths=(1,), heads=(1,), window=8)
    summary = vitforge.deploy(model, tmp_path / "new", eval=images, precisions=["fp16"])
    (error,) = summary.errors
    assert error.startswith("fused cuda fp16") and "ILLEGAL_ADDRESS" in error
    assert statuses(pipeline.info(tmp_path / "new")) == {"tensorrt cuda fp16": "pass"}


def test_crash_during_parity_is_a_failure_and_not_a_gap(only, calibrated, images, monkeypatch):
    only("tensorrt")
    pipeline.build(calibrated, backend="tensorrt", precision="fp16")
    faults.use_real_processes(
        monkeypatch, faults.Fault("tensorrt", "fp16", "run", faults.segmentation_fault)
    )
    result = pipeline.parity(calibrated, images)
    assert {r.name: r.verdict for r in result.reports} == {
        "tensorrt cuda fp16": "fail",
        "onnxruntime cpu fp32": "pass",
    }


def test_timings_are_taken_beside_the_engine(calibrated, monkeypatch):
    """This process's clock is broken, and the engine's own process has a good one."""
    pipeline.build(calibrated, backend="tensorrt", precision="fp32")
    faults.use_real_processes(monkeypatch)
    monkeypatch.setattr("vitforge.verify.benchmark.race", None)
    (timings,) = pipeline.bench(calibrated, device="cuda", batch=[2], seconds=0.01).timings.values()
    assert [timing.scope for timing in timings] == ["with copies", "engine"]


class TestUnusedGpu:
    @pytest.fixture
    def deploy(self, calibrated, images, capsys):
        def run(*options):
            words = ["deploy", calibrated, "--eval", images, "--precision", "fp32", *options]
            return main(list(map(os.fspath, words))), capsys.readouterr().err

        return run

    @pytest.fixture
    def cuda_12_driver(self, monkeypatch):
        """Beside the wheels that the plain extras install."""
        usual, cuda_13 = metadata.requires, ['nvidia-cudnn-cu13~=9.0; extra == "cudnn"']
        requirements = {"torch": cuda_13, "onnxruntime-gpu": cuda_13}
        requirements |= {"tensorrt": ["tensorrt_cu13==11.0"], "tensorrt-rtx": ["tensorrt_rtx_cu13"]}
        monkeypatch.setattr(
            metadata, "requires", lambda name: requirements.get(name) or usual(name)
        )
        monkeypatch.setattr(host, "driver_cuda_version", lambda: (12, 4))

    def test_it_fails_deploy_when_every_gpu_engine_fails(self, only, stand_in, deploy):
        only("tensorrt")
        stand_in.trt.spoil = lambda logits: -logits
        status, said = deploy()
        assert status == 1
        assert "Stand-in GPU is not used" in said and "tensorrt cuda fp32: fail" in said
        assert deploy("--device", "cpu")[0] == 0
        stand_in.trt.spoil = lambda logits: logits
        status, said = deploy()
        assert status == 0 and "is not used" not in said

    def test_old_driver_gets_the_line_that_suits_it(self, only, cuda_12_driver, deploy):
        only("fused")
        status, said = deploy()
        assert status == 1
        assert "torch is built for CUDA 13, but this NVIDIA driver runs at most CUDA 12.4" in said
        assert "driver 580" in said and "[gpu-cu12]" in said

    @pytest.mark.parametrize("name", [each.name for each in BACKENDS if each.device == "cuda"])
    def test_every_backend_checks_the_driver(self, cuda_12_driver, name):
        with pytest.raises(GpuSetupError, match=r"CUDA 13.*12\.4.*\[gpu-cu12(,.*-cu12)?\]"):
            find_backend(name, "cuda").probe()

    def test_missing_c_compiler_is_named(self, only, deploy, monkeypatch):
        only("fused")
        monkeypatch.setenv("CC", "no-such-compiler")
        status, said = deploy()
        assert status == 1 and "C compiler" in said and "apt-get install gcc" in said

    def test_gpu_with_no_backend_is_only_a_warning(self, only, stand_in, deploy):
        only("fused")
        stand_in.driver.capability = (7, 5)
        status, said = deploy()
        assert status == 0 and "is not used" in said and "Ampere" in said

    def test_driver_that_does_not_start_fails_deploy(self, only, stand_in, deploy, monkeypatch):
        only("tensorrt")
        monkeypatch.setattr(host, "has_nvidia_gpu", lambda: True)
        stand_in.driver.refusals["cuInit"] = "CUDA_ERROR_SYSTEM_DRIVER_MISMATCH"
        status, said = deploy()
        assert status == 1 and "SYSTEM_DRIVER_MISMATCH" in said

    def test_loading_says_so_too(self, deployed, monkeypatch, caplog):
        monkeypatch.setattr(host, "has_nvidia_gpu", lambda: True)
        vitforge.load(deployed, device="cpu").close()
        assert "is not used" not in caplog.text
        vitforge.load(deployed).close()
        assert "Stand-in GPU is not used. No engine has been built for it" in caplog.text


def test_cuda_of_a_real_wheel_is_read_from_its_requirements():
    import torch

    assert cuda_major_of("torch") == (torch.version.cuda and int(torch.version.cuda[:2]))
    assert cuda_major_of("tensorrt-rtx") in (12, 13)
    assert cuda_major_of("numpy") is None
