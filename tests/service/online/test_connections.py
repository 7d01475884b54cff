import json
import socket
import subprocess
import sys
from contextlib import ExitStack

from tests.support.serving import Client, running

MODULE = "vitforge.service.online.connections"
HEALTH = b"GET /v2/health/live HTTP/1.1\r\nHost: localhost\r\n\r\n"
UPLOAD = b"POST /v1/models/pets/classify HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n"


def connect(client):
    return socket.create_connection(("127.0.0.1", client.port), timeout=30)


def test_more_idle_connections_than_files(named_original, tmp_path):
    serve = [sys.executable, "-m", "vitforge", "serve", named_original, "--port", "0", "--json"]
    command = ["sh", "-c", 'ulimit -n 128; exec "$@"', "sh", *serve]
    with (
        open(tmp_path / "log", "w") as log,
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, text=True) as server,
        ExitStack() as held,
    ):
        held.callback(server.terminate)
        client = Client(json.loads("".join(iter(server.stdout.readline, "}\n")) + "}")["url"])
        idle = [held.enter_context(connect(client)) for _ in range(200)]
        assert client("/v2/health/live").status == 200
        assert client.metric("process_open_fds") < 128
        assert idle[0].recv(1) == b""
        idle[-1].sendall(b"GET / HTTP/1.1\r\nAuthorization : Bearer hunter2\r\n\r\n")
        assert b" 400 " in idle[-1].recv(100)
    said = (tmp_path / "log").read_text()
    assert server.returncode == 0 and len(said) < 1000 and "hunter2" not in said, said


def test_idle_connections_are_closed(pets, monkeypatch):
    monkeypatch.setattr(f"{MODULE}.FIRST_REQUEST_SECONDS", 1)
    monkeypatch.setattr("vitforge.service.online.server.KEEPALIVE_SECONDS", 2)
    with running({"pets": pets}) as client, ExitStack() as held:
        silent, slow, used = (held.enter_context(connect(client)) for _ in range(3))
        slow.sendall(HEALTH[:20])
        used.sendall(HEALTH)
        assert silent.recv(1) == slow.recv(1) == b""
        assert b"200 OK" in b"".join(iter(lambda: used.recv(1000), b""))


def test_idle_connection_gives_up_its_place_before_an_upload(pets, files, monkeypatch):
    monkeypatch.setattr(f"{MODULE}.MAX_CONNECTIONS", 3)
    monkeypatch.setattr(f"{MODULE}.STALLED_SECONDS", 60)
    with running({"pets": pets}) as client, ExitStack() as held:
        (busy := held.enter_context(connect(client))).sendall(UPLOAD % len(files[0]))
        idle = [held.enter_context(connect(client)) for _ in range(4)]
        assert idle[0].recv(1) == b""
        busy.sendall(files[0])
        assert b"200 OK" in busy.recv(100)


def test_stalled_uploads_make_way(pets, monkeypatch):
    monkeypatch.setattr(f"{MODULE}.MAX_CONNECTIONS", 3)
    monkeypatch.setattr(f"{MODULE}.STALLED_SECONDS", 0.1)
    with running({"pets": pets}) as client, ExitStack() as held:
        for _ in range(6):
            held.enter_context(connect(client)).sendall(UPLOAD % 100)
        (probe := held.enter_context(connect(client))).sendall(HEALTH)
        assert b"200 OK" in probe.recv(100)
