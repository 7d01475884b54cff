import json
import os
import signal
import socket
import subprocess
import sys
import threading

import numpy as np
import pytest

import vitforge
from benchmarks.http_load import post, server
from tests.support.serving import Client, eventually, running, stalled
from vitforge import pipeline
from vitforge.errors import EngineError, InputError, WrongResultError

CLASSIFY = "/v1/models/pets/classify"


def refuses_connections(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) != 0


def test_sigterm_finishes_a_request_that_is_still_arriving(named_original, deployed, files):
    with server("vitforge", "serve", named_original, deployed, "--port", 0, "--json") as (
        port,
        pid,
    ):
        client, request = Client(f"http://127.0.0.1:{port}"), post(CLASSIFY, files[0])
        assert client("/v1/models/deployed/classify", files[0]).status == 200
        expected = client(CLASSIFY, files[0]).body
        with socket.create_connection(("127.0.0.1", port)) as connection:
            connection.sendall(request[:900])
            eventually(lambda: client.metric("vitforge_queued_bytes"))
            os.kill(pid, signal.SIGTERM)
            eventually(lambda: refuses_connections(port))
            connection.sendall(request[900:])
            assert (
                json.loads(connection.makefile("rb").read().partition(b"\r\n\r\n")[2]) == expected
            )
        assert os.waitpid(pid, 0)[1] == 0


def test_serving_imports_no_torch(named_original):
    script = (
        "import os, signal, sys, vitforge\n"
        "stop = lambda *_: os.kill(os.getpid(), signal.SIGTERM)\n"
        "vitforge.serve(sys.argv[1], port=0, on_ready=stop)\n"
        "sys.exit(bool({'torch', 'onnx'} & set(sys.modules)))"
    )
    assert (
        subprocess.run([sys.executable, "-c", script, named_original], timeout=60).returncode == 0
    )


def test_taken_port_and_taken_name(client, named_original):
    with pytest.raises(InputError, match="--port"):
        vitforge.serve(named_original, port=client.port)
    with pytest.raises(InputError, match="'pets' is taken"):
        vitforge.serve([named_original, "elsewhere/pets/"], port=0)


@pytest.fixture
def two_gpus(stand_in, calibrated):
    pipeline.build(calibrated, backend="tensorrt", precision="fp32")
    with vitforge.load(calibrated, device="cuda:0,1") as classifier:
        yield classifier


def lose(replica):
    def fail(*_):
        raise EngineError("CUDA_ERROR_ECC_UNCORRECTABLE")

    replica._runner._gpu.synchronise = fail


def test_lost_gpu_is_not_ready_and_never_wrong(two_gpus, pets, files):
    def best(file):
        reply = client(CLASSIFY, file)
        return [x["index"] for x in reply.body["predictions"][0]] if reply.status == 200 else reply

    expected = [prediction.indices for prediction in pets.predict(files[:8])]
    with running({"pets": two_gpus}) as client:
        assert [best(file) for file in files[:8]] == expected
        assert client.metric("vitforge_ready") == 2
        lose(two_gpus.replicas[0])
        assert [best(file) for file in files[:8]] == expected
        assert client("/v2/health/ready").status == client("/v2/models/pets/ready").status == 400
        lose(two_gpus.replicas[1])
        assert best(files[0]).status == 503 and "ECC" in best(files[0]).body["error"]
        assert (client("/v2/health/live").status, client.metric("vitforge_ready")) == (200, 0)


def test_idle_gpu_that_goes_wrong_is_noticed(two_gpus, stand_in, files, monkeypatch):
    monkeypatch.setattr("vitforge.service.online.models.WATCH_SECONDS", 0.01)
    with running({"pets": two_gpus}) as client:
        stand_in.trt.spoil = np.negative
        eventually(lambda: client.metric("vitforge_ready") == 0)
        assert client(CLASSIFY, files[0]).status == 503


def test_hung_gpu_is_not_ready(two_gpus, monkeypatch):
    for name in ("WATCH_SECONDS", "HUNG_SECONDS"):
        monkeypatch.setattr(f"vitforge.service.online.models.{name}", 0.2)
    with running({"pets": two_gpus}) as client, stalled(two_gpus):
        eventually(lambda: client("/v2/health/ready").status == 400)


def test_engine_that_once_passed_is_checked_again_before_listening(two_gpus, stand_in):
    stand_in.trt.spoil = lambda logits: logits[::-1]
    with pytest.raises(WrongResultError, match="batch 2"), running({"pets": two_gpus}):
        pass


def test_python_batches_are_shared_between_replicas(two_gpus, pets, files):
    """Neither answers until both have been given work, so one alone would time out."""
    both, devices = threading.Barrier(2, timeout=30), []

    def meeting(replica):
        def run(*call, usual=replica.run):
            devices.append(replica.device)
            both.wait()
            return usual(*call)

        return run

    for replica in two_gpus.replicas:
        replica.run = meeting(replica)
    batch = np.stack([pets.preprocess(file) for file in files[: 2 * two_gpus.model.max_batch]])
    np.testing.assert_allclose(two_gpus.logits(batch), pets.logits(batch), atol=1e-4)
    assert sorted(devices) == ["cuda:0", "cuda:1"]


def test_short_soak(named_original, images):
    soak = ["-m", "benchmarks.soak", named_original, "--images", images, "--minutes", "0.03"]
    environment = os.environ | {"VITFORGE_CORES": "1"}
    run = subprocess.run(
        [sys.executable, *soak, "--max-queued-bytes", "2000000"],
        env=environment,
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stdout + run.stderr
    assert "right answer" in run.stdout and "dropped" in run.stdout
