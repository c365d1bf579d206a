"""The model card in a run's saved folders."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from huggingface_hub import ModelCardData


def _code(value: object) -> str:
    """Format a value as a code span that nothing in it can close, even in a table."""
    return "`" + re.sub(r"[`|\x00-\x1f]", " ", str(value)) + "`"


def render_card(report: Mapping[str, Any], library: str) -> str:
    run, evaluation = report["run"], report["evaluation"]
    on_hub = re.fullmatch(r"[\w.-]+/[\w.-]+", run["model"]) and not Path(run["model"]).exists()
    header = ModelCardData(
        base_model=run["model"] if on_hub else None,
        library_name=library,
        pipeline_tag="text-generation",
        tags=["normfast", run["objective"].partition("(")[0]],
    )
    lines = [
        *("---", header.to_yaml(), "---", ""),
        f"# {_code(run['model'])}, tuned with normfast {report['normfast_version']}",
        "",
        f"It was trained by reinforcement learning against the reward {_code(run['reward'])}.",
        report["verdict"]["summary"],
        "",
    ]
    if evaluation:
        lines += [
            f"That is on {evaluation['prompts']} prompts ({_code(evaluation['source'])}), and by "
            "the reward that it was trained to please. Another judge may find less, and no "
            "figure makes a model safe.",
            *("", "| Guard | Before | After | Limit | Holds |", "| --- | --- | --- | --- | --- |"),
            *(
                "| {title} | {before:.3g} | {after:.3g} | {rule} | {holds} |".format_map(guard)
                for guard in evaluation["guards"]
            ),
            "",
        ]
    lines += ["| Setting | Value |", "| --- | --- |"]
    lines += [f"| {name} | {_code(value)} |" for name, value in run.items()]
    return "\n".join(lines) + "\n"
