"""Tuning and the runner's logic, on the stand-in GPU; and compiling for real ones."""

import itertools
import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from triton.runtime.errors import OutOfResources

import vitforge
from benchmarks.kernel_table import profile
from tests.support.miniatures import relative_error, small_swin, torch_logits
from vitforge import pipeline
from vitforge.bundle import Bundle, edit_bundle, open_bundle
from vitforge.data.probes import make_probes
from vitforge.engines.cuda.lanes import batch_buckets
from vitforge.engines.fused.gpu import limits
from vitforge.engines.fused.gpu.backend import FusedGpu
from vitforge.engines.fused.gpu.launching import Launch
from vitforge.engines.fused.gpu.tuning import replaying, tune
from vitforge.engines.request import Request
from vitforge.errors import EngineError, UnavailableError, UnsupportedError
from vitforge.pipeline.build import build_into
from vitforge.runtime.needs import needed_to_run

SIZE = (32, 32)


@pytest.fixture
def model():
    return small_swin(SIZE, depths=(1,), heads=(1,), window=8)


@pytest.fixture
def bundle(stand_in, model, tmp_path):
    return pipeline.export(model, tmp_path / "bundle", max_batch=3).bundle


@given(st.integers(1, 1024))
def test_no_batch_is_padded_by_more_than_half(max_batch):
    buckets = batch_buckets(max_batch)
    assert (buckets[0], buckets[-1]) == (1, max_batch)
    assert all(high <= 1.5 * (low + 1) for low, high in itertools.pairwise(buckets))


def fills(out, tiling):
    out[:] = torch.arange(1.0, 9)


def skips_a_row(out, tiling):
    out[:-1] = torch.arange(1.0, 9)


def is_wrong_in_one_row(out, tiling):
    fills(out, tiling)
    out[-1, 0] += 1


def does_not_fit(out, tiling):
    raise OutOfResources(2, 1, "shared memory")


def tuned(*tilings):
    """Each tiling is its seconds and what it does. Gives the seconds chosen, and the network."""

    class Kernel:
        __name__ = "_kernel"

        def __getitem__(self, grid):
            return lambda out, **tiling: (ran.append(tiling["seconds"]), tiling["do"](out, tiling))

    def network(launch, images):
        out = torch.zeros(1000 * len(images), 8)
        choices = [{"seconds": seconds, "do": do} for seconds, do in tilings]
        launch(Launch(Kernel(), (out,), {}, len(images), lambda _: 1, choices, (out,)))

    ran = []
    return tune(network, [0, 0], lambda work: (work(), ran[-1])[1]), network


@pytest.mark.parametrize("fault", [does_not_fit, skips_a_row, is_wrong_in_one_row])
@pytest.mark.parametrize("place", range(3))
def test_tuning_keeps_the_fastest_tiling_that_fits_and_is_right(fault, place):
    tilings = [(3, fills), (2, fills)]
    tilings.insert(place, (1, fault))
    choices, network = tuned(*tilings)
    assert [tiling["seconds"] for tiling in choices.values()] == [2, 2]
    with pytest.raises(EngineError, match="vitforge build"):
        network(replaying(choices), [0, 0, 0])


@pytest.mark.parametrize(("fault", "why"), [(does_not_fit, "not fit"), (skips_a_row, "not finite")])
def test_launch_with_no_sound_tiling_is_an_error(fault, why):
    with pytest.raises(EngineError, match=why):
        tuned((1, fault), (2, fault))


def test_engine_is_tuned_at_build_and_then_only_replayed(stand_in, bundle, model, monkeypatch):
    summary = pipeline.build(bundle, backend="fused")
    (row,) = (row for row in summary.engines if "fused" in row.engine)
    assert (row.engine, row.status) == ("fused cuda fp16", "self-checked")
    assert summary.default == "onnxruntime cpu fp32", "it has not passed parity"
    assert len(json.loads(Path(bundle, row.file).read_text())["tilings"]) == 4 * len(
        batch_buckets(3)
    )

    monkeypatch.setattr("tests.support.stand_in.TorchGpu.seconds_for", None)
    images = make_probes(SIZE, 8)
    with vitforge.load(bundle, "fp16", "fused") as classifier:
        assert relative_error(classifier.logits(images), torch_logits(model, images)) < 3e-3
        logits = classifier.logits(stand_in.on_device(images[:1]))
        assert relative_error(logits, torch_logits(model, images[:1])) < 3e-3


def test_all_that_opening_an_engine_reads_would_be_packed(bundle):
    pipeline.build(bundle, backend="fused")
    opened = open_bundle(bundle)
    engine = opened.manifest.engines[-1]
    needed = tuple(needed_to_run(opened, engine))
    assert [each.kind for each in needed] == ["engine", "program", "probes", "probe-logits"]
    FusedGpu().open(Bundle(opened.path, replace(opened.manifest, artifacts=needed)), engine).close()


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


def test_custom_heads_and_unknown_steps_are_refused(bundle, monkeypatch):
    opened = open_bundle(bundle)
    FusedGpu().supports(opened)
    headed = replace(opened.model, head_inputs={"stage1": (32, 8, 8)})
    with pytest.raises(UnsupportedError, match="custom head"):
        FusedGpu().supports(Bundle(opened.path, replace(opened.manifest, model=headed)))
    known = [step for step in limits.STEPS if step.__name__ != "WindowBlock"]
    monkeypatch.setattr(limits, "STEPS", known)
    with pytest.raises(UnavailableError, match="no WindowBlock step"):
        pipeline.build(bundle, backend="fused")


def test_program_is_read_once_for_a_build_and_not_for_a_reuse(bundle, monkeypatch):
    usual, kinds = Bundle.read, []
    monkeypatch.setattr(Bundle, "read", lambda b, a: (kinds.append(a.kind), usual(b, a))[1])
    for _ in range(2):
        with edit_bundle(bundle) as draft:
            assert build_into(draft, Request("fp16", "fused"), reuse=True)[0]
        assert kinds.count("program") == 1


COMPILE_AHEAD = """
import threading, torch, triton
from triton.backends.compiler import GPUTarget
from types import SimpleNamespace
from tests.support.miniatures import MEAN, STD, small_swin
from vitforge.engines.fused.gpu.compiling import compile_ahead
from vitforge.engines.fused.gpu.network import load_network
from vitforge.export.program import write_program
from vitforge.models.pixels import folded

triton.runtime.driver.set_active(SimpleNamespace(
    get_current_device=lambda: 0,
    get_current_stream=lambda device: 0,
    get_current_target=lambda: GPUTarget("cuda", 90, 32),
))
threads, launches = [], []
triton.knobs.compilation.listener = lambda **_: threads.append(threading.current_thread())
model = small_swin((32, 32), depths=(1,), heads=(1,), window=8)
network = load_network(write_program(folded(model, MEAN, STD)), torch.device("cpu"))
batches = [torch.zeros((size, 32, 32, 3), dtype=torch.uint8) for size in (1, 2, 16)]
compile_ahead(network, batches[:1], lambda launch: launch.tilings[:1])
assert len(threads) == 4 and threading.main_thread() not in threads, threads
assert len(set(threads)) == 2, threads
for images in batches:
    network(lambda launch: launch.compile(launch.tilings[0]), images)
assert len(threads) == 4, "a launch had to be compiled again"
"""


def run_with_real_compiler(*arguments, **variables):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    run = subprocess.run(
        [sys.executable, *arguments],
        cwd=Path(__file__).parents[4],
        env=environment | variables,
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stdout + run.stderr
    return run


def test_kernels_are_compiled_ahead_on_several_threads(tmp_path):
    """By Triton's real compiler, for an H100. Only the question of which GPU this is is faked."""
    run_with_real_compiler("-c", COMPILE_AHEAD, VITFORGE_CORES="2", TRITON_CACHE_DIR=str(tmp_path))


def test_every_kernel_compiles_within_each_chips_shared_memory():
    run = run_with_real_compiler("-m", "benchmarks.kernel_resources")
    names = {line.partition("(")[0] for line in run.stdout.splitlines() if line[0] != " "}
    assert len(names) == 8
    assert all(f"sm_{arch}" in run.stdout for arch in (80, 89, 90))
