"""Reading a file's bytes as text, and checking the texts that rows hold."""

import io
import math
from pathlib import Path

import numpy as np

from normfast.notices import warn

# Best first. UTF-32 and UTF-16 are only recognised by their byte-order marks.
_ENCODINGS = {"utf_32": "UTF-32", "utf_16": "UTF-16", "utf_8": "UTF-8", "cp1252": "Windows-1252"}
_REMEDY = "name its encoding with encoding= (--encoding), such as cp1251, or save it as UTF-8"


def _decode(path: Path, data: bytes) -> str:
    from charset_normalizer import from_bytes

    # With no threshold, odd text is never held against an encoding that can decode it.
    matches = from_bytes(
        data, cp_isolation=list(_ENCODINGS), threshold=math.inf, preemptive_behaviour=False
    )
    match = min(matches, key=lambda x: list(_ENCODINGS).index(x.encoding), default=None)
    if match is None or "\0" in str(match):
        raise ValueError(f"{path} is not text in UTF-8 or Windows-1252: {_REMEDY}")
    if match.encoding != "utf_8":
        assumed = f"{path} is not UTF-8, and was read as {_ENCODINGS[match.encoding]}"
        warn(f"{assumed}. If that is wrong, {_REMEDY}", UnicodeWarning)
    return str(match)


def read_text(path: Path, encoding: str | None = None) -> str:
    """Return a file's text, with every line ending in a bare newline."""
    data = path.read_bytes()
    try:
        text = _decode(path, data) if encoding is None else data.decode(encoding)
    except LookupError:
        raise ValueError(f"encoding must be such as utf-8 or cp1251, got {encoding!r}") from None
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ValueError(f"{path}, line {line}: not {encoding} ({error.reason})") from None
    return io.StringIO(text.removeprefix("\ufeff"), newline=None).read()


def require_unicode(where: str, text: str, what: str) -> None:
    """Refuse half of a surrogate pair, which JSON can spell and no tokenizer accepts."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(
            f"{where}: the {what} has the lone surrogate {text[error.start]!r}, "
            "which is half of a character: remove it"
        ) from None


def text_cell(where: str, value: object, what: str, *, strip: bool = True) -> str:
    """Return `value` as a text that is not blank. A list, such as of sentences, is joined."""
    if isinstance(value, list | tuple | np.ndarray) and all(
        isinstance(part, str) for part in value
    ):
        value = " ".join(part.strip() for part in value)
    if not isinstance(value, str):
        raise ValueError(f"{where}: the {what} must be text, got {value!r:.80}")
    if not value.strip():
        raise ValueError(f"{where}: the {what} is empty")
    require_unicode(where, value, what)
    return value.strip() if strip else value
