"""The API key, which the server demands and `parity --url` presents."""

import os

from vitforge.options import API_KEY_VARIABLE

CHALLENGE = 'Bearer realm="vitforge"'


def api_key() -> str:
    """Empty if there is none. A secret that was read from a file often ends in a newline."""
    return os.environ.get(API_KEY_VARIABLE, "").strip()
