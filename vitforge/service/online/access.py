"""Who may use the server."""

import hmac
import ipaddress
from urllib.parse import urlsplit

from aiohttp import web

from vitforge.errors import InputError
from vitforge.options import API_KEY_VARIABLE
from vitforge.service.keys import CHALLENGE, api_key
from vitforge.service.online.admission import Refusal


class Access:
    """Decides which requests are allowed.

    If an API key is set, a request must present it. Otherwise only programs on this machine are
    answered, unless `no_auth` opens the server to everyone.
    """

    def __init__(self, address: str, no_auth: bool) -> None:
        self._key, self._no_auth = api_key(), no_auth
        if self._key and no_auth:
            raise InputError(f"{API_KEY_VARIABLE} is set and --no-auth is given. Drop one of them.")
        if not (_is_loopback(address) or self._key or no_auth):
            raise InputError(
                f"Listening on {address} would let other machines use the server. Put a secret "
                f"in {API_KEY_VARIABLE}, or pass --no-auth if something else guards it."
            )

    def require(self, request: web.Request) -> None:
        if self._key:
            self._require_key(request)
        elif not self._no_auth:
            _require_local(request)

    def _require_key(self, request: web.Request) -> None:
        scheme, _, token = request.headers.get("Authorization", "").partition(" ")
        given = token if scheme.lower() == "bearer" else request.headers.get("X-API-Key", "")
        sent, key = (text.encode(errors="surrogateescape") for text in (given.strip(), self._key))
        if not hmac.compare_digest(sent, key):
            raise Refusal(
                401,
                "The API key is missing or wrong. Send it as `Authorization: Bearer KEY`.",
                {"WWW-Authenticate": CHALLENGE},
            )


def _require_local(request: web.Request) -> None:
    """Any web page can post to 127.0.0.1, and read from it too by pointing its own name there."""
    host, origin = request.headers.get("Host", "localhost"), request.headers.get("Origin")
    try:
        is_local = _is_loopback(urlsplit(f"//{host}").hostname or "")
    except ValueError:
        is_local = False
    if not is_local or origin not in (None, f"http://{host}"):
        raise Refusal(
            403,
            "With no API key, the server answers only requests to localhost, and none from another "
            f"site's page. Behind a proxy, set {API_KEY_VARIABLE} or pass --no-auth.",
        )


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
