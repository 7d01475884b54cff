"""A new version takes an old one's place, by a load request or on SIGHUP."""

import hashlib
import http.client
import json
import logging
import os
import select
import shutil
import signal
import socket
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import safetensors.numpy
import tritonclient.http as triton
from tritonclient.utils import InferenceServerException

import vitforge
from benchmarks.http_load import post, server
from tests.support.miniatures import small_swin
from tests.support.serving import Client, eventually, running, stalled
from vitforge import pipeline
from vitforge.bundle import open_bundle
from vitforge.data.classes import Classes
from vitforge.engines.request import Request
from vitforge.runtime.classifier import Classifier
from vitforge.service.online import repository
from vitforge.service.online.admission import _OVERHEAD
from vitforge.service.online.models import model_hash
from vitforge.service.online.repository import Origin

LOAD, PREDICT = "/v2/repository/models/m/load", "/v1/models/m/predict"
HEADER = "Vitforge-Model-Hash"


@pytest.fixture(scope="module")
def versions(named_original, tmp_path_factory, files):
    """The second differs from the first in weights, size, recipe, classes, task and batch."""
    other = tmp_path_factory.mktemp("versions") / "other"
    model = small_swin((112, 112), seed=1, num_classes=3)
    options = {"task": "multilabel", "classes": ["a", "b", "c"], "preprocess": "squash"}
    pipeline.export(model, other, max_batch=300, **options)

    def version(path):
        with vitforge.load(path, device="cpu") as each:
            answers, task = each.predict(files[:4]), each.task.name
            return SimpleNamespace(path=path, hash=model_hash(each), answers=answers, task=task)

    return version(named_original), version(other)


@pytest.fixture
def link(versions, tmp_path):
    (tmp_path / "m").symlink_to(versions[0].path)
    return tmp_path / "m"


@pytest.fixture
def client(link):
    with running({"m": Origin(link, device="cpu")}) as client:
        yield client


@pytest.fixture
def held_loads(monkeypatch):
    """Each opening of an engine is listed in `begun`, and then waits for `gate`."""
    held = SimpleNamespace(begun=[], gate=threading.Event())

    def load(*arguments):
        held.begun.append(opened := vitforge.load(*arguments))
        assert held.gate.wait(60)
        return opened

    monkeypatch.setattr(repository, "load", load)
    yield held
    held.gate.set()


def point(link, target):
    (new := link.with_name("new")).symlink_to(target)
    new.replace(link)


def assert_from(version, reply, number=0):
    (answer,), right = reply["predictions"], version.answers[number]
    assert (reply["model_hash"], reply["task"]) == (version.hash, version.task)
    assert answer["labels"] == right.labels
    assert answer["probabilities"] == pytest.approx(right.probabilities, abs=1e-5)


def test_twenty_swaps_under_16_clients(versions, link, files):
    by_hash, done = {version.hash: version for version in versions}, threading.Event()

    def keep_asking(number):
        seen = set()
        while not done.is_set():
            reply = client(PREDICT, files[number % 4])
            assert reply.status == 200, reply.body
            assert_from(by_hash[reply.headers[HEADER]], reply.body, number % 4)
            seen.add(reply.headers[HEADER])
        return seen

    with (
        server("vitforge", "serve", link, "--device", "cpu", "--port", 0, "--json") as (port, pid),
        ThreadPoolExecutor(16) as pool,
    ):
        client, process, memory = Client(f"http://127.0.0.1:{port}"), psutil.Process(pid), []
        clients = [pool.submit(keep_asking, number) for number in range(16)]
        try:
            for swap in range(1, 21):
                point(link, (version := versions[swap % 2]).path)
                if swap % 3:
                    assert client(LOAD, b"").body["model_hash"] == version.hash
                else:
                    os.kill(pid, signal.SIGHUP)
                    eventually(lambda v=version: client.metric("vitforge_model_info", v.hash))
                assert_from(version, client(PREDICT, files[0]).body)
                memory.append(process.memory_info().rss >> 20)
        finally:
            done.set()
        assert set().union(*(each.result() for each in clients)) == set(by_hash)
        assert client.metric("vitforge_reloads_total", "loaded") == 20
    assert min(memory[-6:]) < max(memory[:6]) + 15, memory  # a leak is 5 MiB a swap


def test_every_reply_and_the_metrics_name_the_hash(client, versions, link, files):
    with triton.InferenceServerClient(client.address) as tritonclient:
        for version, size in zip(versions, (56, 112), strict=True):
            point(link, version.path)
            tritonclient.load_model("m")
            pixels = np.zeros((1, size, size, 3), np.uint8)
            tensor = triton.InferInput("images", pixels.shape, "UINT8").set_data_from_numpy(pixels)
            config = tritonclient.get_model_config("m")["parameters"]
            named = {
                tritonclient.infer("m", [tensor]).get_response()["parameters"]["model_hash"],
                tritonclient.get_model_metadata("m")["parameters"]["model_hash"],
                config["vitforge_model_hash"]["string_value"],
                client("/v1/models/m/classify", files[0]).body["model_hash"],
                client(PREDICT, b"not an image").headers[HEADER],
                client("/v2/models/m").headers[HEADER],
            }
            assert named == {version.hash}
            assert client.metric("vitforge_model_info", version.hash) == 1
    assert client.metric("vitforge_model_info") == client.metric("vitforge_ready") == 1
    assert client.metric("vitforge_batch_size_sum") == 4  # counts run on across versions


def test_hash_follows_all_that_decides_an_answer(deployed, versions, tmp_path):
    def hash_of(path, precision="fp32", **changes):
        bundle = open_bundle(path)
        bundle.manifest = replace(bundle.manifest, model=replace(bundle.model, **changes))
        with Classifier(bundle, Request.for_each_device(precision, None, "cpu")) as classifier:
            return model_hash(classifier)

    pipeline.export(small_swin(seed=1), tmp_path / "retrained", max_batch=10)
    hashes = [
        hash_of(deployed),
        hash_of(deployed, "int8"),
        hash_of(tmp_path / "retrained"),
        hash_of(deployed, classes=Classes(tuple("abcdefghij"))),
        hash_of(deployed, task="multilabel"),
        hash_of(deployed, preprocess=open_bundle(versions[1].path).model.preprocess),
    ]
    assert len(set(hashes)) == len(hashes)
    assert hash_of(shutil.copytree(deployed, tmp_path / "copy")) == hashes[0]


def test_requests_in_flight_keep_their_version_and_the_last_one_frees_it(
    client, versions, link, files
):
    old, request = client.repository.models["m"].classifier, post(PREDICT, files[1])
    # The second holds the weights. It must go even though `old` is kept, as by a user's on_ready.
    held = [weakref.ref(x) for x in (client.repository.models["m"], old.replicas[0]._runner._open)]
    with (
        ThreadPoolExecutor(1) as pool,
        socket.create_connection(("127.0.0.1", client.port)) as slow,
    ):
        slow.sendall(request[:900])
        eventually(lambda: client.metric("vitforge_queued_bytes"))
        with stalled(old):
            queued = pool.submit(client, PREDICT, files[0])
            eventually(lambda: client.metric("vitforge_queue_depth"))
            point(link, versions[1].path)
            assert client(LOAD, b"").body["outcome"] == "loaded"
            assert_from(versions[1], client(PREDICT, files[0]).body)
        assert_from(versions[0], queued.result().body)
        slow.sendall(request[900:])
        (reply := http.client.HTTPResponse(slow)).begin()
        assert_from(versions[0], json.loads(reply.read()), 1)
    eventually(lambda: not old._closer.alive and not any(each() for each in held))


def cut_short(bundle):
    os.truncate(bundle / "fp32.onnx", 1000)


def garbled(bundle):
    (bundle / "manifest.json").write_text("{")


def unreadable(bundle):
    (bundle / "manifest.json").unlink()
    (bundle / "manifest.json").mkdir()


def answering_wrongly(bundle):
    """Every file matches its hash and a self-check is on record, so only running it can tell."""
    pipeline.build(bundle, backend="onnxruntime", device="cpu")
    stored = open_bundle(bundle).require("probe-logits", "fp32")
    logits = safetensors.numpy.load_file(bundle / stored.file)["logits"]
    data = safetensors.numpy.save({"logits": -logits})
    (bundle / stored.file).write_bytes(data)
    manifest = (bundle / "manifest.json").read_text()
    (bundle / "manifest.json").write_text(
        manifest.replace(stored.sha256, hashlib.sha256(data).hexdigest())
    )


@pytest.mark.parametrize(
    ("damage", "said"),
    [
        (cut_short, "does not match its hash"),
        (garbled, "is damaged"),
        (unreadable, "manifest.json"),
        (shutil.rmtree, "is not a bundle"),
        (answering_wrongly, "failed its self-check"),
    ],
)
def test_a_damaged_bundle_changes_nothing(client, versions, link, files, caplog, damage, said):
    damage(shutil.copytree(versions[1].path, damaged := link.with_name("damaged")))
    point(link, damaged)
    limits, reply = client.repository.budget.limits, client(LOAD, b"{}")
    assert reply.status == 400 and said in reply.body["error"]
    assert f"{versions[0].hash} still serves" in reply.body["error"]
    assert (repository.log.name, logging.ERROR, reply.body["error"]) in caplog.record_tuples
    assert_from(versions[0], client(PREDICT, files[0]).body)
    assert client("/v2/health/ready").status == 200 and client.repository.budget.limits == limits
    assert client.metric("vitforge_ready") == client.metric("vitforge_reloads_total", "failed") == 1
    point(link, versions[1].path)
    assert client(LOAD, b"").body["model_hash"] == versions[1].hash


def test_a_failure_keeps_a_urls_secret(client, monkeypatch, caplog):
    def refuse(_):
        raise RuntimeError("401 for ftp://me:hunter2@storage.invalid/m")

    monkeypatch.setattr(repository, "open_bundle", refuse)
    error = client(LOAD, b"").body["error"]
    assert "401 for" in error and "hunter2" not in error + caplog.text


def test_a_request_cannot_say_what_to_load(client, versions, link):
    point(link, versions[1].path)
    with triton.InferenceServerClient(client.address) as tritonclient:
        with pytest.raises(InferenceServerException, match="was sent 'config'"):
            tritonclient.load_model("m", config="{}")
        with pytest.raises(InferenceServerException, match="no model 'other'"):
            tritonclient.load_model("other")
    for body in ({"parameters": {"file:1/model.onnx": "AA=="}}, {"path": "elsewhere"}, []):
        assert client(LOAD, json.dumps(body)).status == 400
    assert client(LOAD, b"\xff").status == 400 and client(LOAD).status == 405
    assert client(LOAD, b"", {"Origin": "http://example.com"}).status == 403
    assert client.metric("vitforge_reloads_total") == 0


def test_loading_needs_the_key(link, monkeypatch):
    monkeypatch.setenv("VITFORGE_API_KEY", "secret")
    with running({"m": Origin(link, device="cpu")}) as client:
        assert client(LOAD, b"").status == 401
        assert client(LOAD, b"", {"X-API-Key": "secret"}).status == 200


def test_an_unchanged_bundle_opens_no_engine_unless_its_own_is_lost(client, versions, held_loads):
    held_loads.gate.set()
    expected = {"name": "m", "model_hash": versions[0].hash, "outcome": "unchanged"}
    assert client(LOAD, b"").body == expected and not held_loads.begun
    client.repository.models["m"].classifier.replicas[0].retire("it was lost")
    assert client("/v2/health/ready").status == 400
    assert client(LOAD, b"").body == expected | {"outcome": "loaded"}
    assert client("/v2/health/ready").status == 200 and client.metric("vitforge_ready") == 1


def test_reloads_take_turns_and_the_last_change_wins(client, versions, link, files, held_loads):
    point(link, versions[1].path)
    with socket.create_connection(("127.0.0.1", client.port)) as impatient:
        impatient.sendall(post(LOAD, b""))
        eventually(lambda: held_loads.begun)
    eventually(lambda: not client.metric("vitforge_queued_bytes"))
    assert_from(versions[0], client(PREDICT, files[0]).body)
    point(link, versions[0].path)
    with ThreadPoolExecutor(3) as pool:
        calls = [pool.submit(client, LOAD, b"") for _ in range(3)]
        eventually(lambda: client.metric("vitforge_queued_bytes") == 3 * _OVERHEAD)
        assert len(held_loads.begun) == 1
        held_loads.gate.set()
        assert [call.result().body["model_hash"] for call in calls] == [versions[0].hash] * 3
    assert len(held_loads.begun) == client.metric("vitforge_reloads_total", "loaded") == 2


def test_default_limits_rise_for_a_new_version_and_never_fall(client, versions, link):
    assert client.repository.budget.limits.max_images == 256
    for version in reversed(versions):
        point(link, version.path)
        assert client(LOAD, b"").status == 200
        assert client.repository.budget.limits.max_images == 300


def test_stopping_waits_for_a_reload_and_closes_what_it_opened(versions, link, held_loads):
    held_loads.gate.set()
    with ThreadPoolExecutor(2) as pool, running({"m": Origin(link, device="cpu")}) as client:
        held_loads.gate.clear()
        point(link, versions[1].path)
        call = pool.submit(client, LOAD, b"")
        eventually(lambda: len(held_loads.begun) == 2)
        budget = client.repository.budget
        pool.submit(lambda: eventually(lambda: budget.is_closed) and held_loads.gate.set())
    assert call.result().status == 200
    assert not any(classifier._closer.alive for classifier in held_loads.begun)


def test_a_new_version_on_gpus_is_checked_and_then_watched(stand_in, calibrated, monkeypatch):
    monkeypatch.setattr("vitforge.service.online.models.WATCH_SECONDS", 0.01)
    pipeline.build(calibrated, backend="tensorrt", precision="fp32")
    with running({"m": Origin(calibrated, device="cuda:0,1")}) as client:
        old = client.repository.models["m"].classifier
        pipeline.export(small_swin(seed=1), calibrated, max_batch=10)
        assert "can run here" in client(LOAD, b"").body["error"]
        pipeline.build(calibrated, backend="tensorrt", precision="fp32")
        assert client(LOAD, b"").body["model_hash"] != model_hash(old)
        eventually(lambda: not old._closer.alive)
        assert client.metric("vitforge_ready") == 2 and not any(r.fault for r in old.replicas)
        stand_in.trt.spoil = np.negative
        eventually(lambda: client.metric("vitforge_ready") == 0)


def test_sighup_in_shutdown_is_ignored(versions, link, files):
    with server("vitforge", "serve", link, "--device", "cpu", "--port", 0, "--json") as (port, pid):
        client, request = Client(f"http://127.0.0.1:{port}"), post(PREDICT, files[0])
        with socket.create_connection(("127.0.0.1", port)) as slow:
            slow.sendall(request[:900])
            eventually(lambda: client.metric("vitforge_queued_bytes"))
            point(link, versions[1].path)
            for number in (signal.SIGHUP, signal.SIGTERM, signal.SIGHUP):
                os.kill(pid, number)
            slow.sendall(request[900:])
            (reply := http.client.HTTPResponse(slow)).begin()
            assert_from(versions[0], json.loads(reply.read()))
        ended = eventually(lambda: os.kill(pid, signal.SIGHUP) or _exit_of(pid))
        assert ended == (pid, 0)


def _exit_of(pid):
    return ended if (ended := os.waitpid(pid, os.WNOHANG))[0] else None


HANGING_UP_IN_START_UP = """
import os, signal, sys, vitforge
from vitforge.service.online import repository

def load_and_then_hang_up(*arguments):
    repository.load = vitforge.load
    opened = vitforge.load(*arguments)
    os.remove("m")
    os.symlink(sys.argv[1], "m")
    signal.raise_signal(signal.SIGHUP)
    return opened

def on_ready(url, _):
    os.chdir("..")  # the relative path still means the place where it started
    print(url, flush=True)

repository.load, handler = load_and_then_hang_up, signal.getsignal(signal.SIGHUP)
vitforge.serve("m", port=0, device="cpu", on_ready=on_ready)
assert signal.getsignal(signal.SIGHUP) == handler
"""


def test_sighup_in_start_up_takes_effect_once_ready(versions, link):
    command = [sys.executable, "-c", HANGING_UP_IN_START_UP, versions[1].path]
    with subprocess.Popen(command, cwd=link.parent, stdout=subprocess.PIPE, text=True) as program:
        try:
            assert select.select([program.stdout], [], [], 60)[0], "it never became ready"
            client = Client(program.stdout.readline().strip())
            eventually(lambda: client.metric("vitforge_model_info", versions[1].hash))
        finally:
            program.terminate()
    assert program.returncode == 0


def test_off_the_main_thread_it_serves_and_reloads_over_http(versions, link):
    script = (
        "import sys, threading, vitforge\n"
        "options = dict(port=0, device='cpu', on_ready=lambda url, _: print(url, flush=True))\n"
        "threading.Thread(None, vitforge.serve, args=sys.argv[1:], kwargs=options, daemon=True)"
        ".start()\n"
        "sys.stdin.read()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", script, link], **pipes) as program:
        assert select.select([program.stdout], [], [], 60)[0], "it never became ready"
        client = Client(program.stdout.readline().strip())
        point(link, versions[1].path)
        assert client(LOAD, b"").body["model_hash"] == versions[1].hash
    assert program.returncode == 0
