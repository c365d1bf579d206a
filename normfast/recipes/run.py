"""`normfast.run`: a recipe's stages in order, from wherever they stopped."""

import inspect
import json
import os
import re
import tomllib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import filelock

from normfast import storage
from normfast.arguments import require_choice
from normfast.data.labelled import Schema
from normfast.data.preparation import prepare
from normfast.data.text import read_text
from normfast.devices import Device, choose_device
from normfast.distributed import is_launched
from normfast.evaluation.evaluate import evaluate
from normfast.recipes.inputs import input_digests
from normfast.settings import none_as_word
from normfast.shared_settings import Folder
from normfast.supervised.classifier import train_classifier
from normfast.supervised.finetune import finetune
from normfast.train.loop import train
from normfast.train.run_folder import REPORT_FILES

FORMAT_VERSION = 1  # of a recipe, and of the record of a stage

# Each kind of stage, and the file that it writes last.
_KINDS: dict[str, tuple[Callable[..., Any], str]] = {
    "prepare": (prepare, "train.jsonl"),
    "classifier": (train_classifier, "classifier.json"),
    "finetune": (finetune, "finetune.json"),
    "train": (train, "report.html"),
    "evaluate": (evaluate, "report.json"),
}


class Stage(NamedTuple):
    kind: str
    folder: str  # under the output_dir
    arguments: dict[str, Any]


def _fill(value: Any, values: Mapping[str, Any]) -> Any:
    def look_up(match: re.Match[str]) -> str:
        if match[1] == "data" and "data" not in values:
            raise ValueError("it reads a folder of data sets: give data (--data)")
        require_choice("a placeholder", match[1], list(values))
        return str(values[match[1]])

    if isinstance(value, str):
        return re.sub(r"\{(\w+)\}", look_up, value)
    if isinstance(value, dict):
        return {name: _fill(part, values) for name, part in value.items()}
    return [_fill(part, values) for part in value] if isinstance(value, list) else value


def _stage(table: dict[str, Any], values: Mapping[str, Any], full: bool) -> Stage:
    larger = table.pop("full", {})
    arguments = _fill(table | larger if full else table, values)
    kind, folder = arguments.pop("run", None), arguments.pop("into", None)
    require_choice("run", kind, list(_KINDS))
    if not isinstance(folder, str) or not re.fullmatch(r"[\w-]+(/[\w-]+)*", folder):
        raise ValueError(f"into must be a folder under the output_dir, got {folder!r}")
    inspect.signature(_KINDS[kind][0]).bind(**arguments, output_dir=folder)
    Schema(**arguments.get("schema", {}))
    return Stage(kind, folder, arguments)


def read_recipe(
    path: Path, values: Mapping[str, Any], full: bool, within: tuple[Path, ...] = ()
) -> Iterator[Stage]:
    """Yield a recipe's stages and those that it includes, checked and with values filled in."""
    if path.resolve() in within:
        raise ValueError(f"{path} includes itself")
    where = str(path)
    try:
        recipe = tomllib.loads(read_text(path))
        if recipe.pop("format_version", 1) > FORMAT_VERSION:
            raise ValueError("its format_version is newer than this release: upgrade normfast")
        values = _fill(recipe.pop("values", {}), values) | dict(values)
        if list(recipe) != ["stage"]:
            raise ValueError(f"expected [values] and [[stage]] tables, got {list(recipe)}")
        for number, table in enumerate(recipe["stage"], 1):
            where = f"{path}, stage {number}"
            if list(table) == ["include"]:
                included = path.parent / table["include"]
                yield from read_recipe(included, values, full, (*within, path.resolve()))
            else:
                yield _stage(table, values, full)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{where}: {error}") from error


def _require_same(folder: Path, stored: dict[str, Any], wanted: dict[str, Any]) -> None:
    """Refuse a stage that was begun on other arguments or files. A file may since be deleted."""
    names = sorted({*stored, *wanted} - {"inputs"})
    causes = [f"with another {x}" for x in names if stored.get(x) != wanted.get(x)]
    digests = stored.get("inputs", {}).items()
    causes += [f"before {x} changed" for x, old in digests if wanted["inputs"].get(x, old) != old]
    if causes:
        raise FileExistsError(
            f"{folder} was made {causes[0]}: choose another output_dir, "
            "or delete that folder and those of the stages that follow it"
        )


def _discard_damaged_report(folder: Path) -> None:
    try:
        read_report(folder)
    except (ValueError, FileNotFoundError):
        for name in REPORT_FILES:
            (folder / name).unlink(missing_ok=True)


def _run_stage(stage: Stage, work: Path, device: Device) -> None:
    """Run a stage unless it is done. A record beside its folder has its arguments and inputs."""
    (function, last), folder = _KINDS[stage.kind], work / stage.folder
    path, arguments = folder.with_suffix(".json"), dict(stage.arguments)
    record = {"format_version": FORMAT_VERSION, "run": stage.kind, **arguments}
    record["inputs"], stored = input_digests(stage.kind, arguments), None
    if begun := any(file.is_file() for file in folder.rglob("[!.]*")):
        if not path.exists():
            raise FileExistsError(f"{folder} was not made by a recipe: choose another output_dir")
        stored = storage.parse_versioned(path.read_text(encoding="utf-8"), FORMAT_VERSION, path)
        _require_same(folder, stored, record)
        record["inputs"] |= stored.get("inputs", {})  # an earlier release stored none
    if record != stored:
        storage.write_json(path, record)
    if stage.kind in ("train", "evaluate"):
        _discard_damaged_report(folder)
    if (folder / last).exists():
        return
    if "schema" in arguments:
        arguments["schema"] = Schema(**arguments["schema"])
    for name in arguments.keys() & {"stop", "relevance_encoder"}:  # TOML has no None
        arguments[name] = none_as_word(arguments[name])
    if stage.kind in ("classifier", "finetune", "train"):
        arguments["resume"] = begun
    function(**({} if function is prepare else {"device": device}) | arguments, output_dir=folder)


def run_stages(
    recipe: Folder,
    data: Folder | None,
    output_dir: Folder | None,
    full: bool,
    device: Device,
    announce: Callable[[str], None],
) -> Iterator[tuple[Stage, Path]]:
    """Yield each stage and its folder, once it is done. The arguments are those of `run`."""
    if is_launched():
        raise ValueError("a recipe runs in one process: only `train` can be shared among several")
    if data is not None and not Path(data).is_dir():
        raise FileNotFoundError(f"data must be a folder, got {data}")
    work = Path(output_dir or ("runs/recipes-full" if full else "runs/recipes")).resolve()
    values = {"work": work} | ({} if data is None else {"data": Path(data).resolve()})
    stages, device = list(read_recipe(Path(recipe), values, full)), choose_device(device)
    for number, stage in enumerate(stages, 1):
        announce(f"Stage {number} of {len(stages)}: {stage.kind}, into {stage.folder}")
        folder = work / stage.folder
        folder.parent.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(folder.with_name(f".{folder.name}.lock")):
            _run_stage(stage, work, device)
        yield stage, folder


def read_report(folder: Path) -> dict[str, Any]:
    return dict(json.loads((folder / "report.json").read_text(encoding="utf-8")))


def run(
    recipe: str | os.PathLike[str],
    data: str | os.PathLike[str] | None = None,
    output_dir: str | os.PathLike[str] | None = None,
    *,
    full: bool = False,
    device: Device = None,
    announce: Callable[[str], None] = lambda _: None,
) -> dict[str, dict[str, Any]]:
    """Run the stages of a recipe that are not yet done.

    Args:
        recipe: a TOML file.
        data: the folder that its `{data}` stands for, if it has one.
        output_dir: its `{work}`; runs/recipes by default, or runs/recipes-full. Recipes may share
            one, also at the same time, and then run the stages that they have in common once.
        full: use each stage's full-size settings.
        device: as for `train`.
        announce: is given a line as each stage starts.

    Returns:
        Each evaluation's report, by the name of its folder.

    Example:
        ```python
        reports = normfast.run("recipe.toml", data="datasets")
        ```
    """
    folders = run_stages(recipe, data, output_dir, full, device, announce)
    return {x.folder: read_report(folder) for x, folder in folders if x.kind == "evaluate"}
