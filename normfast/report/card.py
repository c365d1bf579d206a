"""The model card in a run's saved folders. It may be published, so it has no local path."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from huggingface_hub import ModelCardData

from normfast.report.guard_table import guard_rows

_HUB_NAME = re.compile(r"\w[\w.-]*/[\w.-]+")
_CACHED = re.compile(r".*/models--([\w.-]+?)--([\w.-]+)/snapshots/\w+/?")
_ROW = re.compile(r"^\| (model|reward|earlier_rewards|objective) \| `(.*)` \|$", re.MULTILINE)


def public_name(name: str, roots: Iterable[Path] = ()) -> str | None:
    """Return a model's name as others can know it, or None for a local path.

    "runs/mine" could be either. It is a path if it exists here or under one of the `roots`.
    """
    if cached := _CACHED.fullmatch(name):
        return "/".join(cached.groups())
    if _HUB_NAME.fullmatch(name):
        # Not Path.exists, which raises on a long name.
        is_local = any(os.path.exists(root / name) for root in (Path(), *roots))  # noqa: PTH110
        return None if is_local else name
    return None if "/" in name else name


def _names(card: str) -> Iterator[str]:
    """Yield each name in a card that may be a path."""
    yield from re.findall(r"(?<!\S)`(/[^`:/]+/[^`:]+)", card)  # a judge that only the verdict names
    for setting, value in _ROW.findall(card):
        if setting == "model":
            yield value
        elif setting == "objective":  # the fields of a dataclass
            yield from (x for _, x in re.findall(r"(['\"])(.*?)\1", value))
        else:  # such as "0.5 × runs/judge: acceptable + length"
            for term in re.split(r" \+ |, then ", value):
                yield term.split(" × ", 1)[-1].rsplit(": ", 1)[0]


def without_local_paths(card: str, roots: Iterable[Path] = ()) -> str:
    """Take the paths that a card names out of all its text.

    It works on the text, so that it also serves a card that is stored, and perhaps edited.
    """
    roots = list(roots)
    for name in sorted(set(_names(card)), key=len, reverse=True):
        if name.strip("/") and (public := public_name(name, roots)) != name:
            card = card.replace(f"base_model: {name}\n", "").replace(name, public or "(local)")
    return card


def _code(value: object) -> str:
    """Format a value as a code span that nothing in it can close, even in a table."""
    return "`" + re.sub(r"[`|\x00-\x1f]", " ", str(value)) + "`"


def render_card(report: Mapping[str, Any], library: str) -> str:
    run, evaluation = report["run"], report["evaluation"]
    start = public_name(run["model"])
    header = ModelCardData(
        base_model=start if start and _HUB_NAME.fullmatch(start) else None,
        library_name=library,
        pipeline_tag="text-generation",
        tags=["normfast", run["objective"].partition("(")[0]],
    )
    title = _code(start) if start and not Path(start).is_dir() else "A local model"
    lines = [
        *("---", header.to_yaml(), "---", ""),
        f"# {title}, tuned with normfast {report['normfast_version']}",
        "",
        f"It was trained by reinforcement learning against the reward {_code(run['reward'])}.",
        report["verdict"]["summary"],
        "",
    ]
    if evaluation:
        rows = guard_rows(evaluation)
        table = [list(rows[0]), ["---"] * len(rows[0]), *(row.values() for row in rows)]
        lines += [
            f"That is on {evaluation['prompts']} prompts ({_code(evaluation['source'])}), and by "
            "the reward that it was trained to please. Another judge may find less, and no "
            "figure makes a model safe.",
            *("", *(f"| {' | '.join(cells)} |" for cells in table), ""),
        ]
    lines += ["| Setting | Value |", "| --- | --- |"]
    lines += [f"| {name} | {_code(value)} |" for name, value in run.items()]
    return without_local_paths("\n".join(lines) + "\n")
