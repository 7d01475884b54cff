"""A real S3 server, moto's, on the loopback address. s3fs is pointed at it and at nothing else."""

import os
import threading
from contextlib import contextmanager
from types import SimpleNamespace
from urllib.parse import unquote

import boto3
import fsspec
import s3fs
from moto.server import DomainDispatcherApplication, create_backend_app
from werkzeug.serving import make_server


@contextmanager
def s3_bucket(name, monkeypatch):
    """Yields `client` and `forbidden`: any request that mentions that is answered with 403."""
    state, moto = SimpleNamespace(forbidden=None), DomainDispatcherApplication(create_backend_app)

    def application(request, start_response):
        target = request["PATH_INFO"] + unquote(request["QUERY_STRING"])
        if state.forbidden and state.forbidden in target:
            start_response("403 Forbidden", [("Content-Type", "application/xml")])
            return [b"<Error><Code>AccessDenied</Code><Message>Access Denied</Message></Error>"]
        return moto(request, start_response)

    server = make_server("127.0.0.1", 0, application, threaded=True)
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    endpoint = f"http://127.0.0.1:{server.server_port}"
    for variable in [each for each in os.environ if each.startswith("AWS_")]:
        monkeypatch.delenv(variable)
    for variable, value in {
        "AWS_ACCESS_KEY_ID": "dummy",
        "AWS_SECRET_ACCESS_KEY": "dummy",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "AWS_ENDPOINT_URL": endpoint,
        "no_proxy": "127.0.0.1",
    }.items():
        monkeypatch.setenv(variable, value)
    monkeypatch.setitem(fsspec.config.conf, "s3", {"endpoint_url": endpoint})
    state.client = client = boto3.session.Session().client("s3", endpoint_url=endpoint)
    client.create_bucket(Bucket=name)
    yield state
    state.forbidden = None
    for found in client.list_objects_v2(Bucket=name).get("Contents", []):
        client.delete_object(Bucket=name, Key=found["Key"])
    s3fs.S3FileSystem.clear_instance_cache()
    server.shutdown()
    server.server_close()
