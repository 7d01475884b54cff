"""A real server on a free loopback port, in a thread, and a plain client for it."""

import asyncio
import http.client
import json
import threading
import time
from contextlib import AsyncExitStack, closing, contextmanager
from types import SimpleNamespace
from urllib.parse import urlsplit

from vitforge.service.online.repository import Repository
from vitforge.service.online.server import bind, serving


class Client:
    def __init__(self, url):
        self.url, self.address, self.port = url, urlsplit(url).netloc, urlsplit(url).port

    def __call__(self, path, body=None, headers=None):
        """POST if there is a body, and with no Content-Type unless one is given."""
        connection = http.client.HTTPConnection(self.address, timeout=60)
        try:
            connection.request("GET" if body is None else "POST", path, body, headers or {})
            reply = connection.getresponse()
            data = reply.read()
        finally:
            connection.close()
        is_json = "json" in reply.getheader("Content-Type", "")
        content = json.loads(data) if is_json else data
        return SimpleNamespace(status=reply.status, headers=reply.headers, body=content)

    def metric(self, name, having=""):
        """The sum of its series, or of those whose line holds the text `having`."""
        lines = [x for x in self("/metrics").body.decode().splitlines() if having in x]
        return sum(float(x.split()[-1]) for x in lines if x.split("{")[0].split()[0] == name)


@contextmanager
def running(sources, no_auth=False, **limits):
    """`sources` has a Classifier or an Origin for each name."""
    loop, stack = asyncio.new_event_loop(), AsyncExitStack()
    (thread := threading.Thread(target=loop.run_forever)).start()

    def call(coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, loop).result(60)

    try:
        repository = stack.enter_context(closing(Repository(sources, limits)))
        server = serving(repository, *bind("127.0.0.1", 0, no_auth))
        client = Client(call(stack.enter_async_context(server)))
        client.repository = repository
        yield client
    finally:
        call(stack.aclose())
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()


@contextmanager
def stalled(classifier):
    """The engine takes no batch until the block ends."""
    replica, gate = classifier.replicas[0], threading.Event()
    runner = replica._runner
    replica._runner = SimpleNamespace(run=lambda *call: gate.wait(60) and runner.run(*call))
    try:
        yield
    finally:
        gate.set()
        replica._runner = runner


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)
    return result


def multipart(files, **fields):
    """The body and headers for (file name, bytes) pairs."""
    parts = [(f'name="file"; filename="{name}"', data) for name, data in files]
    parts += [(f'name="{name}"', str(value).encode()) for name, value in fields.items()]
    body = b"".join(
        f"--edge\r\nContent-Disposition: form-data; {head}\r\n\r\n".encode() + data + b"\r\n"
        for head, data in parts
    )
    return body + b"--edge--\r\n", {"Content-Type": "multipart/form-data; boundary=edge"}
