"""A model on any KServe v2 server, as a runner."""

import http.client
import itertools
import json
import re
import time
from collections.abc import Mapping
from typing import Any
from urllib.parse import quote, urlsplit

import numpy as np
from numpy.typing import NDArray

from vitforge.bundle import ModelSpec
from vitforge.engines.runner import Batch
from vitforge.errors import InputError, UnavailableError
from vitforge.names import INPUT
from vitforge.options import API_KEY_VARIABLE
from vitforge.outputs import Outputs, batch_limit, join_batches
from vitforge.redaction import redact
from vitforge.service import kserve
from vitforge.service.keys import CHALLENGE, api_key
from vitforge.service.triton_server import PRECISION_KEY

TIMEOUT_SECONDS, TRIES_WHEN_BUSY = 300, 5


class RemoteRunner:
    """`url` is the server's, or a model's own: `http://host:8000/v2/models/NAME`.

    `precision` is None unless the model's configuration states it.
    """

    def __init__(self, url: str, name: str, model: ModelSpec) -> None:
        url = url if "://" in url else f"http://{url}"
        try:
            parts = urlsplit(url)
            kind = {"http": http.client.HTTPConnection, "https": http.client.HTTPSConnection}
            self._connection = kind[parts.scheme](
                parts.hostname or "", parts.port, timeout=TIMEOUT_SECONDS
            )
        except (KeyError, ValueError, http.client.InvalidURL):
            raise InputError(
                f"{redact(url)!r} is not a URL such as http://localhost:8000."
            ) from None
        root, named = re.fullmatch(r"(.*?)(?:/v2(?:/models/(.+?))?)?/*", parts.path).groups()  # type: ignore[union-attr]
        self._path = (
            quote(f"{root}/v2/models/{named}", "/%") if named else f"{root}/v2/models/{quote(name)}"
        )
        self.url = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{self._path}"
        self._model, self._credentials = model, dict[str, str]()

        server = self._json(f"{root}/v2")
        self.server = f"{server.get('name')} {server.get('version')}"
        extensions = server.get("extensions") or ()
        self._is_binary = "binary_tensor_data" in extensions
        self._json(self._path)  # fails at once if the server has no such model
        config = self._json(f"{self._path}/config") if "model_configuration" in extensions else {}
        most = min(model.max_batch, batch_limit(model.output_shapes))
        self.max_batch = min(int(config.get("max_batch_size") or most), most)
        stated = config.get("parameters", {}).get(PRECISION_KEY, {})
        self.precision: str | None = stated.get("string_value")

    def run(self, batch: Batch, crowded: bool = False) -> Outputs:
        assert isinstance(batch, np.ndarray)
        starts = range(0, len(batch), self.max_batch)
        return join_batches(self._infer(batch[at : at + self.max_batch]) for at in starts)

    def close(self) -> None:
        self._connection.close()

    def _infer(self, batch: NDArray[Any]) -> Outputs:
        fields = {"parameters": {"binary_data_output": True}} if self._is_binary else {}
        request = kserve.write_message(fields, "inputs", [(INPUT, batch, self._is_binary)])
        reply = self._call("POST", f"{self._path}/infer", *request)
        message, raw = kserve.parse(*reply, kserve.InferResponse)
        outputs = {}
        for tensor in message.outputs:
            own, raw = raw[: tensor.binary_size or 0], raw[tensor.binary_size or 0 :]
            if tensor.datatype == "FP32":
                outputs[tensor.name] = kserve.read_tensor(tensor, own)
        wanted = {name: (len(batch), *shape) for name, shape in self._model.output_shapes.items()}
        if any(name not in outputs or outputs[name].shape != wanted[name] for name in wanted):
            came = ", ".join(f"{t.name} {t.datatype} {t.shape}" for t in message.outputs)
            raise InputError(f"{self.url} gives {came}, not FP32 {wanted}. It is another model.")
        return {name: outputs[name] for name in wanted}

    def _json(self, path: str) -> dict[str, Any]:
        try:
            return dict(json.loads(self._call("GET", path, None, {})[0]))
        except (ValueError, TypeError) as error:
            raise InputError(f"{self.url} is not on a KServe v2 server. Check the port.") from error

    def _call(
        self, method: str, path: str, body: bytes | None, headers: dict[str, str]
    ) -> tuple[bytes, Mapping[str, str]]:
        for attempt in itertools.count(1):
            try:
                self._connection.request(method, path, body, headers | self._credentials)
                reply = self._connection.getresponse()
                data = reply.read()
            except (OSError, http.client.HTTPException) as error:
                raise UnavailableError(
                    f"{self.url} did not answer ({error}). Check that the server is running."
                ) from error
            finally:
                self._connection.close()  # it might idle out while the reference runs
            if reply.status == 200:
                return data, reply.headers
            # The key is ours, so it goes to no server but one that asks for it by name.
            if (
                reply.getheader("WWW-Authenticate") == CHALLENGE
                and not self._credentials
                and api_key()
            ):
                self._credentials = {"Authorization": f"Bearer {api_key()}"}
            elif reply.status == 503 and attempt < TRIES_WHEN_BUSY:
                time.sleep(1)
            else:
                break
        remedy = f" Put the key in {API_KEY_VARIABLE}." if reply.status == 401 else ""
        said = data[:500].decode(errors="replace")
        raise UnavailableError(f"{method} {path} got {reply.status}: {said!r}.{remedy}")
