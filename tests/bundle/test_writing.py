import errno
import itertools
import os
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import vitforge
from tests.support.miniatures import small_swin
from vitforge import pipeline
from vitforge.bundle import edit_bundle, open_bundle
from vitforge.errors import BundleError

# Replaces the weights and a graph, and is killed before its Nth change to the file system.
DOOMED_WRITER = """
import os, signal, sys
from vitforge.bundle import edit_bundle, open_bundle

path, remaining, model = sys.argv[1], int(sys.argv[2]), open_bundle(sys.argv[3]).model

def count_down(event, arguments):
    global remaining
    writes = event == "open" and "w" in str(arguments[1])
    if writes or event in ("os.rename", "os.remove", "os.rmdir"):
        remaining -= 1
        if remaining < 0:
            os.kill(os.getpid(), signal.SIGKILL)

sys.addaudithook(count_down)
with edit_bundle(path, model=model) as draft:
    weights = draft.add("weights", "weights.safetensors", b"new weights", [])
    draft.add("graph", "fp32.onnx", b"new graph", [weights], precision="fp32")
"""


def contents(path):
    bundle = open_bundle(path)
    return {artifact.file: bundle.read(artifact) for artifact in bundle.manifest.artifacts}


def on_disk(path):
    files = (file for file in path.rglob("*") if file.is_file() and file.name[0] != ".")
    return {str(file.relative_to(path)): file.read_bytes() for file in files}


def doomed(path, step, like):
    return subprocess.run([sys.executable, "-c", DOOMED_WRITER, path, str(step), like]).returncode


def test_kill_at_any_step_leaves_one_whole_state(deployed, tmp_path):
    old, outcomes = contents(deployed), set()
    for step in itertools.count():
        copy = shutil.copytree(deployed, tmp_path / str(step))
        status = doomed(copy, step, deployed)
        state = contents(copy)
        assert state == old or (state["fp32.onnx"], "int8.onnx" in state) == (b"new graph", False)
        with edit_bundle(copy):
            pass
        assert on_disk(copy).items() >= state.items(), "the next writer finishes the renaming"
        assert on_disk(copy).keys() == {*state, "manifest.json", "report.html"}, (
            "and no outdated file is left"
        )
        if status == 0:
            break
        assert status == -signal.SIGKILL
        outcomes.add(state == old)
    assert outcomes == {True, False}


def test_killed_first_export_can_be_run_again(deployed, tmp_path):
    assert doomed(tmp_path / "new", 3, deployed) == -signal.SIGKILL
    assert pipeline.export(small_swin(), tmp_path / "new").default == "onnxruntime cpu fp32"


def test_full_disk_at_any_write_leaves_one_whole_state(deployed, tmp_path, monkeypatch):
    before, real_sync = contents(deployed), os.fsync
    after = contents(
        pipeline.export(
            small_swin(seed=1), shutil.copytree(deployed, tmp_path / "new"), max_batch=10
        ).bundle
    )
    for step in itertools.count():
        copy, calls = shutil.copytree(deployed, tmp_path / str(step)), itertools.count()

        def sync(descriptor, calls=calls, step=step):
            if next(calls) == step:
                raise OSError(errno.ENOSPC, "No space left on device")
            real_sync(descriptor)

        monkeypatch.setattr(os, "fsync", sync)
        try:
            pipeline.export(small_swin(seed=1), copy, max_batch=10)
            break
        except BundleError as error:
            assert "No space left" in str(error)
        assert contents(copy) in (before, after)
        assert vitforge.load(copy).engine
    assert step > 5


def test_failed_deploy_leaves_the_old_model_current(deployed, images, tmp_path):
    (tmp_path / "broken").mkdir()
    (tmp_path / "broken" / "a.jpg").write_text("not a picture")
    before = on_disk(deployed)
    with pytest.raises(ValueError, match="can be read"):
        vitforge.deploy(small_swin(seed=1), deployed, images=tmp_path / "broken", eval=images)
    assert on_disk(deployed) == before


@pytest.mark.parametrize("name", ["notes.txt", "manifest.json", "incoming/letter.txt"])
def test_output_never_overwrites_another_folder(tmp_path, name):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text('{"name": "mine"}')
    with pytest.raises(BundleError):
        pipeline.export(small_swin(), tmp_path)
    assert [p for p in tmp_path.rglob("*") if p.is_file()] == [tmp_path / name]
    assert (tmp_path / name).read_text() == '{"name": "mine"}'


def test_concurrent_writers_lose_no_verdict(no_gpu, deployed, images):
    before = len(open_bundle(deployed).manifest.verdicts)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda n: pipeline.parity(deployed, images, max_images=n), [3, 4, 5, 6]))
    assert len(open_bundle(deployed).manifest.verdicts) == before + 4 * 2


def test_verdict_is_never_attached_to_other_weights(deployed, images):
    with ThreadPoolExecutor(1) as pool:
        with edit_bundle(deployed) as draft:
            old = draft.manifest.verdicts[0]
            export = pool.submit(pipeline.export, small_swin(seed=1), deployed, max_batch=10)
            with pytest.raises(TimeoutError):
                export.result(timeout=1)
            draft.record(old)
        export.result()
    assert not open_bundle(deployed).manifest.verdicts


def test_readers_do_not_write_and_read_only_bundles_still_report(deployed, images, monkeypatch):
    (deployed / ".vitforge.lock").unlink(missing_ok=True)
    before = on_disk(deployed)
    vitforge.load(deployed).predict([images / "000.png"])
    pipeline.info(deployed)
    monkeypatch.setattr(os, "access", lambda *_: False)  # permissions do not bind root
    assert pipeline.parity(deployed, images, precision="fp32").verdict == "pass"
    assert pipeline.bench(deployed, batch=[3], seconds=0.01).timings
    assert on_disk(deployed) == before
    assert not (deployed / ".vitforge.lock").exists()
