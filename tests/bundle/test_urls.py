"""Bundles at URLs: in fsspec's memory, on a local web server, and on a local S3 server."""

import os
import shutil
import subprocess
import sys
import threading
import traceback
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import fsspec
import numpy as np
import pytest

import vitforge
from tests.support.s3 import s3_bucket
from tests.support.serving import Client
from vitforge import pipeline
from vitforge.bundle import open_bundle
from vitforge.bundle.downloads import URLS_KEPT
from vitforge.bundle.reading import served_name
from vitforge.bundle.remote import RemoteFolder
from vitforge.cli import main
from vitforge.data.probes import make_probes
from vitforge.errors import BundleError, InputError, VitforgeError

pytestmark = pytest.mark.usefixtures("no_gpu")

URL = "memory://models/pets"


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setattr("vitforge.caches.cache_root", lambda: tmp_path / "cache")
    return tmp_path / "cache"


@pytest.fixture
def memory():
    yield (storage := fsspec.filesystem("memory"))
    if storage.exists("/models"):
        storage.rm("/models", recursive=True)


@pytest.fixture(params=["memory", "s3"])
def url(request, memory, monkeypatch):
    if request.param == "memory":
        yield URL
    else:
        with s3_bucket("models", monkeypatch):
            yield "s3://models/pets"


@pytest.fixture
def site(deployed_original, tmp_path):
    """Serves a packed bundle, `pets`, to requests that are signed."""
    vitforge.pack(deployed_original, tmp_path / "site" / "pets")

    class Handler(SimpleHTTPRequestHandler):
        def send_head(self):
            is_signed = self.path.endswith("?sig=hunter2%2F")
            return super().send_head() if is_signed else self.send_error(403)

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=tmp_path / "site")) as s:
        threading.Thread(target=s.serve_forever, args=[0.01], daemon=True).start()
        yield f"127.0.0.1:{s.server_port}"
        s.shutdown()


def cached(cache):
    return {file.name for file in cache.rglob("*") if file.is_file()}


def test_each_version_is_seen_and_replaces_the_last(url, deployed_original, cache):
    pixels = make_probes((56, 56), 3)
    for precision in ("int8", "fp32", "int8"):
        assert vitforge.pack(deployed_original, url, precision=precision).bundle == url
        with vitforge.load(url) as remote, vitforge.load(deployed_original, precision) as local:
            np.testing.assert_array_equal(remote.logits(pixels), local.logits(pixels))
        artifacts = open_bundle(url).manifest.artifacts
        assert set(RemoteFolder(url).files()) == {"manifest.json", *(a.file for a in artifacts)}
        assert cached(cache) and cached(cache) <= {artifact.sha256 for artifact in artifacts}


def test_other_files_and_full_bundles_are_left_alone(url, deployed_original):
    folder = RemoteFolder(url)
    manifest = (deployed_original / "manifest.json").read_bytes()
    for file, data, why in (("a.txt", b"", "other files"), ("manifest.json", manifest, "a full")):
        folder.write(file, data)
        for place, message in ((url, why), (f"{url}/{file}", "other files")):
            with pytest.raises(BundleError, match=message):
                vitforge.pack(deployed_original, place)
        assert folder.files() == [file]
        folder.delete(file)


def test_a_mistyped_bucket_is_not_created(deployed_original, monkeypatch):
    with s3_bucket("models", monkeypatch) as s3:
        with pytest.raises(BundleError, match="s3://modles/pets cannot be"):
            vitforge.pack(deployed_original, "s3://modles/pets")
        assert "modles" not in [each["Name"] for each in s3.client.list_buckets()["Buckets"]]


def test_commands_take_a_url(memory, deployed_original, images, tmp_path, capsys):
    for command in (
        ["pack", deployed_original, URL],
        ["info", URL],
        ["predict", URL, images / "000.png"],
        ["predict", URL, images, "-o", tmp_path / "out.csv"],
        ["pack", URL, tmp_path / "fetched"],
        ["predict", tmp_path / "fetched", images / "000.png"],
    ):
        assert main(list(map(str, command))) == 0
    assert main(["bench", URL]) == 2
    assert "needs the bundle in a folder" in capsys.readouterr().err


def test_an_upload_that_is_cut_short_changes_nothing(memory, deployed_original, monkeypatch):
    write = RemoteFolder.write

    def all_but_the_manifest(folder, file, data):
        if file == "manifest.json":
            raise KeyboardInterrupt
        write(folder, file, data)

    def interrupt(precision):
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(RemoteFolder, "write", all_but_the_manifest)
            vitforge.pack(deployed_original, URL, precision=precision)

    interrupt("int8")
    vitforge.pack(deployed_original, URL, precision="int8")
    interrupt("fp32")
    assert vitforge.load(URL).engine.precision == "int8"


def test_downloads_and_the_cache_are_checked(memory, deployed_original, cache):
    vitforge.pack(deployed_original, URL)
    (engine,) = open_bundle(URL).manifest.engines
    good = memory.cat_file(file := f"/models/pets/{engine.file}")
    memory.pipe_file(file, good[::-1])
    with pytest.raises(BundleError, match="does not match its hash"):
        vitforge.load(URL)
    assert engine.sha256 not in cached(cache)

    memory.pipe_file(file, good)
    vitforge.load(URL)
    (entry,) = cache.rglob(engine.sha256)
    entry.write_bytes(good[::-1])
    vitforge.load(URL)
    assert entry.read_bytes() == good

    memory.rm_file(file)
    assert vitforge.load(URL), "it is cached"
    assert pipeline.info(URL).missing == [engine.file]
    entry.unlink()
    with pytest.raises(BundleError, match="is missing"):
        vitforge.load(URL)


def test_the_cache_keeps_few_urls_and_is_not_needed(memory, deployed_original, cache, caplog):
    vitforge.pack(deployed_original, URL)
    for version in range(URLS_KEPT + 2):
        memory.copy("/models/pets", f"/models/v{version}", recursive=True)
        bundle = open_bundle(f"memory://models/v{version}")
        bundle.read(bundle.require("probes"))
    assert len(list(bundle.path.parent.iterdir())) == URLS_KEPT
    shutil.rmtree(cache)
    cache.write_text("not a folder")
    assert vitforge.load(URL) and "XDG_CACHE_HOME" in caplog.text


def test_a_signed_web_address_works_and_its_secrets_never_show(
    site, deployed_original, images, tmp_path
):
    url = f"http://me:hunter2@{site}/pets?sig=hunter2%2F"
    assert vitforge.load(url).predict([make_probes((64, 64))[0]])
    summary = pipeline.info(url)
    assert (summary.verdict, summary.missing) == ("pass", [])
    assert "hunter2" not in repr((summary, open_bundle(url)))
    with pytest.raises(InputError, match="read but not written"):
        vitforge.pack(deployed_original, url)

    (tmp_path / "site" / "broken").mkdir()
    (tmp_path / "site" / "broken" / "manifest.json").write_text("{")
    for attempt in (
        partial(vitforge.load, url + "wrong"),
        partial(vitforge.load, url.replace("pets", "absent")),
        partial(vitforge.load, url.replace("pets", "broken")),
        partial(vitforge.load, url.replace("http", "unheard-of")),
        partial(vitforge.load, url, backend="openvino"),
        partial(pipeline.build, url),
        partial(vitforge.deploy, url, eval=images),
    ):
        with pytest.raises(VitforgeError) as caught:
            attempt()
        assert "hunter2" not in "".join(traceback.format_exception(caught.value))


def test_a_server_starts_from_a_url(site, images, cache):
    command = [sys.executable, "-m", "vitforge", "serve", f"http://{site}/pets?sig=hunter2%2F"]
    environment = os.environ | {"XDG_CACHE_HOME": str(cache), "VITFORGE_API_KEY": ""}
    with subprocess.Popen(
        [*command, "--port", "0"], stderr=subprocess.PIPE, text=True, env=environment
    ) as server:
        try:
            client = Client(next(x.split()[-1] for x in server.stderr if x.startswith("Serving")))
            reply = client("/v1/models/pets/classify", (images / "000.png").read_bytes())
        finally:
            server.terminate()
            server.communicate()
    assert (reply.status, server.returncode) == (200, 0)


@pytest.mark.parametrize(
    "place",
    [
        "s3://models/pets/",
        "https://me:pw@example.com/pets?sig=a/b",
        "file:///srv/pets",
        "s3://pets",
    ],
)
def test_a_url_is_served_under_its_last_part(place):
    assert served_name(place) == "pets"
