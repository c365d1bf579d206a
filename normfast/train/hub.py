"""Publishing a run's model on the Hugging Face Hub."""

import json
import os
import re
from pathlib import Path
from typing import Any

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi

from normfast.notices import warn
from normfast.report.card import public_name, without_local_paths

_WEIGHTS = re.compile(r".*\.(safetensors|bin|pth?|ckpt|h5|msgpack|ot|gguf|onnx(_data)?|tflite)")
# What else a loader reads. Left from another model, any of these would change the new one.
_LOADED = re.compile(
    r".*\.index\.json|(.*/)?adapter_config\.json|additional_chat_templates/.*"
    r"|(generation_|tokenizer_)?config\.json|chat_template\.(jinja|json)"
    r"|(tokenizer|special_tokens_map|added_tokens|vocab|tekken)\.json|(vocab|merges)\.txt|[^/]*\.model"
)
_PATH_KEY = re.compile(r".*_(path|file|dir)")


def _public_config(path: Path, roots: list[Path]) -> bytes:
    """Return a JSON config with null for each local path."""

    def public(table: dict[str, Any]) -> dict[str, Any]:
        names = {k: x for k, x in table.items() if isinstance(x, str) and _PATH_KEY.fullmatch(k)}
        return table | {key: public_name(name, roots) for key, name in names.items()}

    stored = path.read_bytes()
    try:
        config = json.loads(stored, object_hook=public)
    except ValueError as error:
        raise ValueError(f"{path} is damaged: {error}") from error
    return stored if config == json.loads(stored) else json.dumps(config, indent=2).encode()


def _files(folder: Path) -> dict[str, Path | bytes]:
    """Return what to upload, by its path in the repository. The folder stays as it is."""
    files: dict[str, Path | bytes] = {}
    roots = list(folder.resolve().parents)  # where the run may have been started from
    for path in sorted(folder.rglob("*")):
        name = path.relative_to(folder).as_posix()
        if not path.is_file() or "/." in f"/{name}":  # such as what a killed write left
            continue
        if path.name == "README.md":
            files[name] = without_local_paths(path.read_text(encoding="utf-8"), roots).encode()
        else:
            files[name] = _public_config(path, roots) if name.endswith("config.json") else path
    return files


def _bases(files: dict[str, Path | bytes]) -> list[str | None]:
    """Return the base model that each adapter among `files` names."""
    configs = (x for name, x in files.items() if name.endswith("adapter_config.json"))
    return [json.loads(x).get("base_model_name_or_path") for x in configs if isinstance(x, bytes)]


def push_to_hub(
    run: str | os.PathLike[str],
    repo_id: str,
    *,
    adapter: bool = False,
    private: bool | None = None,
    overwrite: bool = False,
    token: str | None = None,
) -> str:
    """Upload a run's model, its tokenizer and its card, in one commit.

    The checkpoint, the report and the samples stay behind, since they hold your prompts. Local
    paths are left out of the card and the configs.

    Args:
        run: the run's folder.
        repo_id: such as "your-name/your-model". The repository is made if it does not exist.
        adapter: upload the adapter alone, in place of the merged model.
        private: whether a new repository is private. By default the hub decides. If it is True, a
            repository that exists and is public is refused.
        overwrite: replace a model or an adapter that the repository has. Its weights in any
            format, its configs and its tokenizer are deleted, and other files stay.
        token: by default the one that you are logged in with.

    Returns:
        The address of the commit.

    Raises:
        FileNotFoundError: the run has no such folder.
        FileExistsError: the repository has weights, and `overwrite` is not set.
        ValueError: the repository is public and `private` is set, or it is the adapter's base.
        OSError: the hub refused, or could not be reached.

    Example:
        ```python
        normfast.push_to_hub("runs/mine", "your-name/kinder-model", private=True)
        ```
    """
    folder = Path(run, "adapter" if adapter else "model")
    if not any(folder.glob("*.safetensors")):
        raise FileNotFoundError(f"{run} is not a run that has saved its {folder.name}")
    files, api = _files(folder), HfApi(token=token)
    repo_id = api.create_repo(repo_id, private=private, exist_ok=True).repo_id
    if private and not api.repo_info(repo_id).private:
        raise ValueError(
            f"{repo_id} exists and is public, so nothing was uploaded: "
            "make it private on the hub, or choose another"
        )
    if repo_id.casefold() in (base.casefold() for base in _bases(files) if base):
        raise ValueError(f"{repo_id} is the model that the adapter needs: choose another")
    present = api.list_repo_files(repo_id)
    if not overwrite and any(map(_WEIGHTS.fullmatch, present)):
        raise FileExistsError(
            f"{repo_id} already has a model: choose another, or pass overwrite=True (--overwrite)"
        )
    if not all(_bases(files)):
        warn(
            "the adapter's base model is not on the hub, so its config names none. Others need "
            "that model to use it: without adapter=True (--adapter), the merged model is pushed"
        )
    stale = [x for x in present if _WEIGHTS.fullmatch(x) or _LOADED.fullmatch(x)]
    changes: list[CommitOperationAdd | CommitOperationDelete] = [
        *(CommitOperationDelete(name) for name in stale if name not in files),
        *(CommitOperationAdd(name, content) for name, content in files.items()),
    ]
    message = f"Upload the {folder.name} of a normfast run"
    return str(api.create_commit(repo_id, changes, commit_message=message).commit_url)
