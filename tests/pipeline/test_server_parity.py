import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import pytest

import vitforge
from tests.support.miniatures import small_swin, torch_logits
from tests.support.serving import running
from vitforge import pipeline
from vitforge.errors import InputError, UnavailableError


@contextmanager
def plain_server(spoil=lambda logits: logits):
    """The bare protocol: JSON alone, and no configuration. Yields its URL and what it was sent."""
    model, seen = small_swin(), []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self, reply=None):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps(reply or {"name": "plain"}).encode())

        def do_POST(self):
            (tensor,) = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["inputs"]
            seen.append((tensor["shape"][0], self.headers["Authorization"]))
            pixels = np.array(tensor["data"], np.uint8).reshape(tensor["shape"])
            logits = spoil(torch_logits(model, pixels))
            output = {"name": "logits", "datatype": "FP32", "shape": logits.shape}
            self.do_GET({"outputs": [output | {"data": logits.tolist()}]})

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"127.0.0.1:{server.server_port}", seen
        server.shutdown()


def test_our_server_is_held_to_its_engines_gate_and_nothing_is_recorded(
    deployed, images, monkeypatch
):
    monkeypatch.setenv("VITFORGE_API_KEY", "secret")
    before = (deployed / "manifest.json").read_bytes()
    models = {"deployed": vitforge.load(deployed, "fp32"), "small": vitforge.load(deployed, "int8")}
    with running(models) as client:
        report = pipeline.parity(deployed, images, url=client.url).worst
        assert (report.verdict, report.precision, report.images) == ("pass", "fp32", 40)
        other = f"{client.url}/v2/models/small/versions/1"
        report = pipeline.parity(deployed, images, url=other).worst
        assert (report.verdict, report.precision) == ("inconclusive", "int8")
        assert pipeline.parity(deployed, images, url=other, precision="fp32").verdict == "fail"
        with pytest.raises(UnavailableError, match="404"):
            pipeline.parity(deployed, images, url=f"{client.url}/v2/models/none")
        monkeypatch.delenv("VITFORGE_API_KEY")
        with pytest.raises(UnavailableError, match="VITFORGE_API_KEY"):
            pipeline.parity(deployed, images, url=client.url)
    assert (deployed / "manifest.json").read_bytes() == before
    with pytest.raises(UnavailableError, match="did not answer"):
        pipeline.parity(deployed, images, url=client.url)


def test_any_server_is_checked_at_1_2_and_the_maximum(named_original, images, monkeypatch):
    monkeypatch.setenv("VITFORGE_API_KEY", "secret")
    with plain_server() as (url, seen):
        assert pipeline.parity(named_original, images, url=url).verdict == "pass"
    assert {(1, None), (2, None), (10, None)} <= set(seen)
    assert {key for _, key in seen} == {None}
    for size in (2, 10):
        with plain_server(lambda x, size=size: x[::-1] if len(x) == size else x) as (url, _):
            report = pipeline.parity(named_original, images, url=url).worst
        assert report.verdict == "fail" and f"batch {size}" in report.reason
    with (
        plain_server(lambda x: x[:, :3]) as (url, _),
        pytest.raises(InputError, match="another model"),
    ):
        pipeline.parity(named_original, images, url=url)
