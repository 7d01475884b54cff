"""Tuning and the runner's logic, on the stand-in GPU; and compiling for real ones."""

import itertools
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from triton.runtime.errors import OutOfResources

import vitforge
from benchmarks.kernel_table import profile
from tests.support.miniatures import relative_error, small_swin, torch_logits
from vitforge import pipeline
from vitforge.bundle import open_bundle
from vitforge.data.probes import make_probes
from vitforge.engines.fused.gpu.launching import Launch
from vitforge.engines.fused.gpu.tuning import batch_buckets, replaying, tune
from vitforge.errors import EngineError, UnavailableError

SIZE = (32, 32)


@pytest.fixture
def model():
    return small_swin(SIZE, depths=(1,), heads=(1,), window=8)


@pytest.fixture
def bundle(stand_in, model, tmp_path):
    return pipeline.export(model, tmp_path / "bundle", max_batch=6).bundle


@given(st.integers(1, 1024))
def test_no_batch_is_padded_by_more_than_half(max_batch):
    buckets = batch_buckets(max_batch)
    assert (buckets[0], buckets[-1]) == (1, max_batch)
    assert all(high <= 1.5 * (low + 1) for low, high in itertools.pairwise(buckets))


def test_tuning_keeps_the_fastest_tiling_that_fits():
    class Kernel:
        __name__ = "_kernel"

        def __getitem__(self, grid):
            return lambda seconds: ran.append(seconds)

    def seconds_for(work):
        work()
        if ran[-1] == 1:
            raise OutOfResources(2, 1, "shared memory")
        return ran[-1]

    def network(launch, images):
        launch(
            Launch(Kernel(), (), {}, len(images), lambda _: 1, [{"seconds": s} for s in (3, 1, 2)])
        )

    ran = []
    choices = tune(network, [0, 0], seconds_for)
    assert list(choices.values()) == [{"seconds": 2}] * 2
    with pytest.raises(EngineError, match="vitforge build"):
        network(replaying(choices), [0, 0, 0])


def test_engine_is_tuned_at_build_and_then_only_replayed(stand_in, bundle, model, monkeypatch):
    summary = pipeline.build(bundle, backend="fused")
    (row,) = (row for row in summary.engines if "fused" in row.engine)
    assert (row.engine, row.status) == ("fused cuda fp16", "self-checked")
    assert summary.default == "onnxruntime cpu fp32", "it has not passed parity"
    assert len(json.loads(Path(bundle, row.file).read_text())["tilings"]) == 4 * len(
        batch_buckets(6)
    )

    monkeypatch.setattr("tests.support.stand_in.TorchGpu.seconds_for", None)
    images = make_probes(SIZE, 11)
    with vitforge.load(bundle, "fp16", "fused") as classifier:
        assert relative_error(classifier.logits(images), torch_logits(model, images)) < 3e-3
        logits = classifier.logits(stand_in.on_device(images[:1]))
        assert relative_error(logits, torch_logits(model, images[:1])) < 3e-3


def test_kernel_table_accounts_for_each_launch(bundle, monkeypatch):
    pipeline.build(bundle, backend="fused")
    opened = open_bundle(bundle)
    monkeypatch.setattr("tests.support.stand_in.TorchGpu.seconds_for", lambda *_: 1.0)
    table = profile(opened, opened.manifest.engines[-1], make_probes(SIZE, 1), 1024, 16)
    bounds = {row["kernel"].partition("(")[0]: row["bound_by"] for row in table["kernels"]}
    assert (len(bounds), bounds["transform_rows"], bounds["mlp"]) == (4, "memory", "arithmetic")


def test_old_gpu_is_refused(stand_in, bundle):
    stand_in.driver.capability = (7, 5)
    with pytest.raises(UnavailableError, match="Ampere"):
        pipeline.build(bundle, backend="fused")


def test_every_kernel_compiles_within_each_chips_shared_memory():
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "benchmarks.kernel_resources"]
    run = subprocess.run(
        command, cwd=Path(__file__).parents[4], env=environment, capture_output=True, text=True
    )
    assert run.returncode == 0, run.stdout + run.stderr
    names = {line.partition("(")[0] for line in run.stdout.splitlines() if line[0] != " "}
    assert len(names) == 8
    assert all(f"sm_{arch}" in run.stdout for arch in (80, 89, 90))
