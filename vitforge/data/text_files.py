"""Read a label or class file's text."""

import unicodedata
from pathlib import Path

from vitforge.errors import InputError


def read_text(path: Path) -> str:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8 (CSV UTF-8).") from error
    return unicodedata.normalize("NFC", text)
