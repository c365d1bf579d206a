"""Publishing a run's model on the Hugging Face Hub."""

import os
from pathlib import Path

from huggingface_hub import CommitOperationAdd, HfApi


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

    The checkpoint, the report and the samples stay behind, since they hold your prompts.

    Args:
        run: the run's folder.
        repo_id: such as "your-name/your-model". The repository is made if it does not exist.
        adapter: upload the adapter alone, in place of the merged model.
        private: whether a new repository is private. By default the hub decides.
        overwrite: allow a repository that already has a model or an adapter.
        token: by default the one that you are logged in with.

    Returns:
        The address of the commit.

    Raises:
        FileNotFoundError: the run has no such folder.
        FileExistsError: the repository has weights, and `overwrite` is not set.
        OSError: the hub refused, or could not be reached.

    Example:
        ```python
        normfast.push_to_hub("runs/mine", "your-name/kinder-model", private=True)
        ```
    """
    folder = Path(run, "adapter" if adapter else "model")
    if not any(folder.glob("*.safetensors")):
        raise FileNotFoundError(f"{run} is not a run that has saved its {folder.name}")
    api = HfApi(token=token)
    repo_id = api.create_repo(repo_id, private=private, exist_ok=True).repo_id
    if not overwrite and any(
        name.endswith((".safetensors", ".bin")) for name in api.list_repo_files(repo_id)
    ):
        raise FileExistsError(
            f"{repo_id} already has a model: choose another, or pass overwrite=True (--overwrite)"
        )
    files = [
        CommitOperationAdd(path.relative_to(folder).as_posix(), path)
        for path in sorted(folder.rglob("*"))
        if path.is_file()
    ]
    message = f"Upload the {folder.name} of a normfast run"
    return str(api.create_commit(repo_id, files, commit_message=message).commit_url)
