"""Jobs over HTTP URLs, served on the loopback address."""

import base64
import hashlib
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.support.jobs import answers, error_kinds
from vitforge.cli import main
from vitforge.redaction import redact


@pytest.fixture
def site(predict):
    """Serves `set`. As with a signed URL, only GET works."""
    site = SimpleNamespace(asked=[], has_etags=True)

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            site.asked.append((self.path, self.headers["Authorization"]))
            name = self.path.partition("?")[0]
            if name == "/moved.png":
                self.send_response(302)
                self.send_header("Location", "/0.png?then=a%2Fb")
                return self.end_headers()
            if not (file := Path(f"set{name}")).exists():
                return self.send_error(500 if name == "/broken.png" else 404)
            self.send_response(200)
            if site.has_etags:
                self.send_header("ETag", hashlib.sha256(file.read_bytes()).hexdigest())
            self.end_headers()
            return self.wfile.write(file.read_bytes())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        site.url = f"http://127.0.0.1:{server.server_port}"
        yield site
        server.shutdown()


@pytest.mark.parametrize("has_etags", [True, False])
def test_changed_image_is_classified_again(predict, site, has_etags):
    site.has_etags, urls = has_etags, [f"{site.url}/{n}.png" for n in range(2)]
    predict(urls, "out.jsonl")
    first, second = answers("out.jsonl").values()
    shutil.copy("set/1.png", "set/0.png")
    assert predict(urls, "out.jsonl").resumed == has_etags
    assert list(answers("out.jsonl").values()) == [second, second] != [first, second]
    Path("set/0.png").unlink()
    assert predict(urls, "out.jsonl").failed_reads == 1


def test_secrets_are_sent_as_given_and_shown_nowhere(site, named_original, capsys):
    query = "?X-Amz-Credential=hunter2%2F1%2Fs3&v=%7E1%3A&X-Amz-Signature=hunter2%2B"
    targets = [f"/{name}.png{query}" for name in ("0", "bad", "missing", "broken", "moved")]
    urls = [site.url.replace("//", "//me:hunter2@") + target for target in targets]
    urls.append(f"zip://0.png::{site.url}/missing.zip?token=hunter2")
    urls.append("htp://me:hunter2@127.0.0.1/0.png")
    Path("list.txt").write_text("\n".join(urls))
    for arguments in (["list.txt", "-o", "out.jsonl"], [*urls[:5], "--json"], urls[:5], urls[5:6]):
        assert main(["predict", str(named_original), *arguments]) == 2
    kinds = [kind for _, kind in error_kinds("out.jsonl")]
    assert kinds == [None, "image", "read", "read", None, "read", "read"]
    with pytest.raises(SystemExit):
        main(["info", "bundle", urls[0]])
    login = base64.b64encode(b"me:hunter2").decode()
    assert {(target, f"Basic {login}") for target in targets} <= set(site.asked)
    assert "/0.png?then=a%2Fb" in dict(site.asked)
    files = [file.read_text("latin-1") for file in Path().glob("out.*")]
    shown = "".join([*capsys.readouterr(), *files])
    assert "hunter2" not in shown and login not in shown and "v=%7E1%3A" in shown


def test_url_signed_afresh_is_the_same_input_but_no_two_of_a_run_are(predict, site):
    predict(f"{site.url}/0.png?Expires=1&Signature=a", "out.jsonl")
    result = predict(f"{site.url}/0.png?Expires=2&Signature=b", "out.jsonl")
    assert (result.images, result.resumed) == (1, 1)
    urls = [f"{site.url}/0.png?{query}" for query in ("token=a", "token=b", "id=1", "id=2", "id=2")]
    assert predict(urls, "other.jsonl").images == 4


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("ftp://me:a/b@c@host/x.png", "ftp://me:***@host/x.png"),
        ("https://token@host/x", "https://***@host/x"),
        ("At https://h/x?sv=1&sig=a%2F: no.", "At https://h/x?sv=1&sig=***: no."),
        ("https://h/x?u=https%3A%2F%2Fh%2Fy%3Ftoken%3Da&w=1", "https://h/x?u=***&w=1"),
        ("https://h/x?u=https://h/y?token=a", "https://h/x?u=https://h/y?token=***"),
        ("zip://a@2x.png::s3://bucket/a@b.zip", None),
        ("http://[::1]:80/a@2x.png?author=me", None),
        ("https://h/x?a=1;token=b&design=2&s=80", "https://h/x?a=1;token=***&design=2&s=80"),
        ("github://owner:repository@main/a.png", None),
        ("abfs://container@account/a.png", None),
    ],
)
def test_redaction(text, shown):
    assert redact(text) == (shown or text)
