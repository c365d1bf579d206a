"""Writes that land whole or not at all, and the stamps on what is read back."""

import errno
import hashlib
import json
import os
import secrets
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import filelock
import numpy as np
import torch
from safetensors import SafetensorError
from torch import Tensor


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _is_fixed(folder: Path) -> bool:
    """Whether no other folder can take its place."""
    return folder.is_dir() and (
        folder.is_mount() or folder.samefile(os.curdir) or not os.access(folder.parent, os.W_OK)
    )


def _land(draft: Path, folder: Path) -> None:
    """Move a finished folder into place. It may have taken hours, so a failure keeps it."""
    scratch = draft.parent
    try:
        if scratch.parent != folder:
            draft.replace(folder)
        elif list(folder.iterdir()) != [scratch]:
            raise FileExistsError(errno.ENOTEMPTY, os.strerror(errno.ENOTEMPTY))
        else:  # the records go last, so that a part never opens as the whole
            for file in sorted(draft.iterdir(), key=lambda file: file.suffix == ".json"):
                file.rename(folder / file.name)
    except OSError as error:
        kept = draft.replace(tempfile.mkdtemp(prefix=f"{folder.name}-", dir=scratch.parent))
        raise OSError(f"could not write {folder}: {error.strerror}. See {kept} instead") from error


def _clear_abandoned(home: Path, marker: str) -> None:
    """Remove the scratch folders that have `marker`, and whose writer has been killed."""
    for found in home.glob(f".partial-*/{marker}"):
        with suppress(OSError):  # its writer holds the lock, or it is another user's
            filelock.FileLock(found.with_name(".lock")).acquire(blocking=False).lock.release()
            shutil.rmtree(found.parent)


@contextmanager
def _scratch_folder(home: Path, name: str) -> Iterator[Path]:
    """Yield an empty file in a new scratch folder, which is locked for as long as it is in use."""
    marker = f".{digest(name)}"
    _clear_abandoned(home, marker)
    with (
        tempfile.TemporaryDirectory(prefix=".partial-", dir=home) as scratch,
        filelock.FileLock(Path(scratch, ".lock")),
    ):
        (probe := Path(scratch, marker)).touch()
        yield probe


@contextmanager
def atomic(path: Path, *, replace_folder: bool = False) -> Iterator[Path]:
    """Yield a scratch path; the file or folder made there becomes `path` if the block completes.

    A file replaces an older one. A folder replaces only an empty one, unless `replace_folder`.
    What a killed write of the same path left behind is removed first.
    """
    path = path.resolve() if path.is_dir() and not replace_folder else path
    path.parent.mkdir(parents=True, exist_ok=True)
    home = path if _is_fixed(path) and not replace_folder else path.parent
    with _scratch_folder(home, path.name) as probe:
        draft = probe.with_name(path.name)
        try:
            yield draft
        except SafetensorError as error:  # a full disk, say
            raise OSError(f"could not write {path}: {error}") from error
        for written in (draft, *draft.rglob("*")):
            if written.is_file():
                with suppress(OSError):  # some file systems have no modes
                    shutil.copymode(probe, written)  # safetensors ignores the umask
            _flush(written)
        if replace_folder and path.is_dir():
            path.rename(probe.with_name(".old"))
        (_land if draft.is_dir() else Path.replace)(draft, path)
    _flush(home)


@contextmanager
def exclusively(path: Path, work: str, lock_file: Path | None = None) -> Iterator[None]:
    """Lock `path` for this process. It is a folder, unless its `lock_file` is named."""
    try:
        lock = filelock.FileLock(lock_file or path / ".lock").acquire(blocking=False)
    except filelock.Timeout:
        raise FileExistsError(f"{path} is in use by a {work} that is still going") from None
    with lock:
        yield


@contextmanager
def new_file(path: Path) -> Iterator[Path]:
    """Act as `atomic` does, for a file that must not exist and that no other command may claim."""
    path.parent.mkdir(parents=True, exist_ok=True)
    lock_file = path.with_name(f".{path.name}.lock")
    with exclusively(path, "command", lock_file):
        try:
            if path.exists():
                raise FileExistsError(f"{path} exists: choose another --output")
            with atomic(path) as draft:
                yield draft
                if path.exists():
                    kept = draft.replace(path.with_stem(f"{path.stem}-{secrets.token_hex(4)}"))
                    raise FileExistsError(f"{path} was made meanwhile. See {kept} instead")
        finally:
            lock_file.unlink(missing_ok=True)


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()


def weights_digest(parameters: Iterable[Tensor]) -> str:
    """Return a digest that tells models apart by a few values from each tensor."""
    running = hashlib.sha256()
    for parameter in parameters:
        spread = torch.arange(64, device=parameter.device) * parameter.numel() // 64
        running.update(parameter.detach().take(spread).cpu().numpy().astype("<f4").tobytes())
    return running.hexdigest()


def require_empty(folder: Path) -> None:
    if folder.exists() and any(folder.iterdir()):
        raise FileExistsError(f"{folder} is not empty: choose another output_dir")


def claim_empty(folder: Path) -> None:
    """Make the folder for a result, so as to fail before the work if it cannot be written."""
    require_empty(folder)
    folder.mkdir(parents=True, exist_ok=True)
    if not os.access(folder, os.W_OK):
        raise PermissionError(f"{folder} is not writable: choose another output_dir")


def discard_partial_writes(folder: Path) -> None:
    """Remove what a killed process left half-written. The caller must be the only writer."""
    for scratch in folder.glob(".partial-*"):
        shutil.rmtree(scratch)


def write_text(path: Path, text: str) -> None:
    with atomic(path) as draft:
        draft.write_text(text, encoding="utf-8")


def write_json(path: Path, record: Mapping[str, Any]) -> None:
    text = json.dumps(record, indent=2, allow_nan=False, default=np.generic.item)
    write_text(path, text + "\n")


def parse_versioned(text: str, newest: int, origin: Path) -> dict[str, Any]:
    """Parse a JSON record of ours, refusing one in a format that this release does not know."""
    try:
        record: dict[str, Any] = json.loads(text)
        version = int(record["format_version"])
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{origin} is damaged or was not written by normfast: {error}") from error
    if version > newest:
        raise ValueError(
            f"{origin} has format_version {version}, and this release reads up to {newest}: "
            "upgrade normfast"
        )
    return record
