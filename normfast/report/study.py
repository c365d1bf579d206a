"""A decoding study's files: its record, table, texts and page."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from normfast import storage
from normfast.report.spreadsheet import to_csv

FORMAT_VERSION = 1
RECORD, TEXTS = "study.json", "texts.jsonl"

Record = Mapping[str, Any]


def texts_of(
    tokenizer: Any, prompts: Sequence[list[int]], traces: Mapping[str, Sequence[Record]]
) -> list[dict[str, Any]]:
    return [
        {
            "method": method,
            "window": window,
            "prompt": tokenizer.decode(prompts[window], skip_special_tokens=True),
            "text": tokenizer.decode(trace["ids"], skip_special_tokens=True),
            "tokens": len(trace["ids"]),
            "logprob_under": trace["mixed"],
        }
        for method, own in traces.items()
        for window, trace in enumerate(own)
    ]


def formatted(table: Sequence[Record]) -> list[dict[str, str]]:
    """Return the table for people to read."""
    counts = {row["texts"] for row in table}

    def cells(row: Record) -> dict[str, str]:
        equal = {f"Self-BLEU-4 of {min(counts)}": f"{row['self_bleu_fewest']:.2f}"}
        return {
            "Method": row["method"],
            "Texts": str(row["texts"]),
            "Perplexity": "{value:.2f} ({low:.2f} to {high:.2f})".format_map(row["perplexity"]),
            "Self-BLEU-4": f"{row['self_bleu']:.2f}",
            **(equal if len(counts) > 1 else {}),
            "Zipf": "" if row["zipf"] is None else f"{row['zipf']:.2f}",
            "Repetition": f"{row['repetition']:.1%}",
            "Distinct-2": f"{row['distinct_2']:.2f}",
            "HUSE": "" if row["huse"] is None else f"{row['huse']:.2f}",
        }

    return list(map(cells, table))


def render(record: Record, texts: Sequence[Record]) -> str:
    from normfast.report import page, study_plots  # matplotlib is slow to import

    return page.fill(
        "study.html.jinja",
        **record,
        cells=formatted(record["table"]),
        plots=study_plots.draw(record),
        examples=[text for text in texts if text["window"] == 0],
    )


def write_study(folder: Path, record: Record, texts: Sequence[Record]) -> None:
    flat = [{**row, "perplexity": row["perplexity"]["value"]} for row in record["table"]]
    storage.write_text(folder / TEXTS, "".join(json.dumps(text) + "\n" for text in texts))
    storage.write_text(folder / "table.csv", to_csv(flat))
    storage.write_text(folder / "report.html", render(record, texts))
    storage.write_json(folder / RECORD, record)


def read_study(folder: Path) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    text = (folder / RECORD).read_text(encoding="utf-8")
    lines = (folder / TEXTS).read_text(encoding="utf-8").splitlines()
    return storage.parse_versioned(text, FORMAT_VERSION, folder / RECORD), [*map(json.loads, lines)]
