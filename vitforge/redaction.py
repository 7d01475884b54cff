"""Keep the passwords, tokens and signatures of URLs out of rows, logs and errors."""

import re
from urllib.parse import unquote

HIDDEN = "***"
# A password may hold an unescaped `/` or `@`. A port, or the `::` of a chained URL, starts none.
# Nor does a repository, in `github://owner:repository@branch`.
_PASSWORD = re.compile(
    r"(?<!git)(?<!github)(://[^/:@\s\[]*:)(?!:|\d+[/?])([^@\s]*(?:@[^/@\s]*)*)(?=@)"
)
# On the web, the user's name is often a token too.
_WEB_USER = re.compile(r"(https?://)([^/?@\s]+)(?=@)", re.IGNORECASE)
_PARAMETER = re.compile(r"(?<=[?&;#])([\w.%~\[\]-]+=)([^&\s'\"]+?)(?=[&\s'\"]|::|[:,.]\s|$)")
_SECRET_NAME = re.compile(
    r"(?<![a-z])sig|signature|token|secret|pass|pwd|credential|auth(?!or$)|key|policy|hmac|jwt"
    r"|session|ticket",
    re.IGNORECASE,
)
# Under these names, a short value is a size or an index, and a long one is a signature.
_SECRET_IF_LONG = ("s", "k", "t", "h", "code", "hash", "sas", "sid", "hdnts", "hdnea", "verify")


def redact(text: str) -> str:
    """`text` is a URL, or a message that may hold some."""
    if "://" not in text:
        return text
    return _PARAMETER.sub(_hide_parameter, _WEB_USER.sub(rf"\1{HIDDEN}", hide_password(text)))


def hide_password(url: str) -> str:
    return _PASSWORD.sub(rf"\1{HIDDEN}", url)


def is_secret(name: str, value: str) -> bool:
    """Whether a query's parameter is a secret, or holds a URL that has one."""
    inner = unquote(value)
    if _SECRET_NAME.search(name) or (name.lower() in _SECRET_IF_LONG and len(value) >= 16):
        return True
    return inner != value and redact(inner) != inner


def describe(error: BaseException, url: str) -> str:
    """What a storage's client said of `url`. It may quote a secret apart from any URL."""
    text = f"{type(error).__name__}: {error}".rstrip(": .")
    secrets = [match[2] for match in _PASSWORD.finditer(url)]
    secrets += [value for name, value in _PARAMETER.findall(url) if is_secret(name[:-1], value)]
    for secret in secrets:
        for spelling in filter(None, (secret, unquote(secret))):
            text = text.replace(spelling, HIDDEN)
    return redact(text)


def _hide_parameter(match: re.Match[str]) -> str:
    name, value = match.groups()
    return name + (
        HIDDEN if is_secret(name[:-1], value) else _PARAMETER.sub(_hide_parameter, value)
    )
