import gzip
import json
import socket
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import replace

import pytest

import vitforge
from benchmarks.http_load import post
from tests.support.serving import eventually, multipart, running, stalled
from vitforge.errors import InputError
from vitforge.service.online.admission import limits_for

CLASSIFY, INFER = "/v1/models/pets/classify", "/v2/models/pets/infer"


def test_each_limit_is_413_and_names_its_remedy(pets, files):
    tensor = {"name": "images", "datatype": "UINT8", "shape": [10**12, 56, 56, 3], "data": []}
    with running({"pets": pets}, max_body_bytes=100_000, max_images=3) as client:
        for said, reply in [
            ("--max-body-bytes", client(CLASSIFY, bytes(100_001))),
            ("--max-body-bytes", client(CLASSIFY, b"", {"Content-Length": str(10**12)})),
            ("--max-body-bytes", client(INFER, iter([bytes(60_000)] * 2))),
            (
                "--max-body-bytes",
                client(INFER, gzip.compress(bytes(10**7)), {"Content-Encoding": "gzip"}),
            ),
            ("--max-body-bytes", client(CLASSIFY, *multipart([("a", bytes(60_000))] * 2))),
            ("--max-images", client(CLASSIFY, *multipart([("a", files[0])] * 4))),
            ("--max-images", client(INFER, json.dumps({"inputs": [tensor]}))),
        ]:
            assert reply.status == 413 and said in reply.body["error"]
        assert client(CLASSIFY, *multipart([("a", files[0])] * 3)).status == 200
    with running({"pets": pets}, max_pixels=64 * 72 - 1, max_queued_bytes=100_000) as client:
        for said, reply in [
            ("72x64", client(CLASSIFY, files[0])),
            ("--max-queued-bytes", client(CLASSIFY, *multipart([("a", b"tiny")] * 10))),
        ]:
            assert reply.status == 413 and said in reply.body["error"]


def test_full_queue_is_503_while_the_engine_is_still_busy(pets, files):
    with (
        running({"pets": pets}, max_queued_bytes=150_000) as client,
        ThreadPoolExecutor(12) as pool,
    ):
        with stalled(pets):
            calls = [pool.submit(client, CLASSIFY, file) for file in files[:12]]
            first = next(as_completed(calls)).result()
            assert (first.status, first.headers["Retry-After"]) == (503, "1")
            assert 0 < client.metric("vitforge_queued_bytes") <= 150_000
        assert {call.result().status for call in calls} == {200, 503}
        assert client(CLASSIFY, files[0]).status == 200


def test_clients_that_leave_hold_nothing_and_are_not_run(client, pets, files):
    request = post(CLASSIFY, files[0])
    with stalled(pets):
        sockets = [socket.create_connection(("127.0.0.1", client.port)) for _ in range(31)]
        for each, data in zip(sockets, [request[:900]] + [request] * 30, strict=True):
            each.sendall(data)
        eventually(lambda: client.metric("vitforge_queue_depth") == 30)
        for each in sockets:
            each.close()
        eventually(lambda: client.metric("vitforge_queued_bytes") == 0)
    assert client(CLASSIFY, files[1]).status == 200
    assert client.metric("vitforge_batch_size_sum") <= 21  # two slots had taken a batch each


def test_stalled_upload_is_408(client, monkeypatch):
    monkeypatch.setattr("vitforge.service.online.bodies.TRANSFER_SECONDS", 0.05)
    assert client(CLASSIFY, b"some", {"Content-Length": "100"}).status == 408


def test_defaults_admit_a_full_batch_and_given_limits_stand(pets):
    large = replace(
        pets.model, max_batch=1024, preprocess=vitforge.Preprocess((384, 384), (384, 384))
    )
    limits = limits_for([pets.model, large], {})
    assert limits.max_images == 1024
    assert limits.max_queued_bytes > limits.max_body_bytes > 1024 * 384 * 384 * 3
    assert limits_for([large], {"max_images": 2}).max_images == 2
    with pytest.raises(InputError, match="--max-images"):
        vitforge.serve("anything", max_images=0)
