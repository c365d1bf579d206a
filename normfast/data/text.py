"""Reading a file's bytes as text, and checking the texts that rows hold."""

import gzip
import io
import json
import zlib
from pathlib import Path

import numpy as np

_REMEDY = "save it as UTF-8, or name its encoding with encoding= (--encoding), such as cp1252"


def format_ending(path: Path) -> str:
    """Return the ending that gives a file's format, such as `.jsonl` for `Chats.JSONL.gz`."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _read_bytes(path: Path) -> bytes:
    data = path.read_bytes()
    try:
        return gzip.decompress(data) if path.suffix.lower() == ".gz" else data
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise ValueError(f"{path} is not a whole gzip file ({error})") from None


def _with_bare_newlines(text: str) -> str:
    return io.StringIO(text, newline=None).read()


def read_text(path: Path, encoding: str | None = None) -> str:
    """Return a file's text, with every line ending in a bare newline.

    By default the file is UTF-8, or the UTF-16 or UTF-32 that its first bytes declare.
    """
    data = _read_bytes(path)
    codec = encoding or json.detect_encoding(data)
    try:
        text = _with_bare_newlines(data.decode(codec)).lstrip("\ufeff")
    except LookupError:
        raise ValueError(f"encoding must be such as utf-8 or cp1251, got {encoding!r}") from None
    except UnicodeDecodeError as error:
        before = _with_bare_newlines(error.object[: error.start].decode(codec, "replace"))
        line = before.count("\n") + 1
        raise ValueError(
            f"{path}, line {line}: not {codec.removesuffix('-sig')} ({error.reason}). "
            f"The line is damaged, or the file is not text in that encoding: {_REMEDY}"
        ) from None
    if encoding is None and "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise ValueError(f"{path}, line {line}: a NUL byte is not text. Remove it, or {_REMEDY}")
    return text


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
