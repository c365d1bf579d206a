"""The manual's examples, run in order, with tiny models under the real ones' names."""

import json
import re
import shlex
from functools import partial
from pathlib import Path

import pytest
from typer.testing import CliRunner

import normfast
from normfast import cli
from normfast.benchmarks.config import BENCH_MODEL
from normfast.rewards import store
from tests import tiny

ROOT = Path(__file__).parents[1]
FIRST = ["README.md", "docs/rewards.md", "docs/training.md"]  # what they make, other pages use
PAGES = dict.fromkeys([*FIRST, *(f"docs/{x.name}" for x in sorted(ROOT.glob("docs/*.md")))])
del PAGES["docs/reference.md"]  # its examples are fragments
SHORTER = {
    "train": "--steps 1 --eval-samples 1 --max-new-tokens 4",
    "study": "--texts 10 --beam-texts 2 --sweep-texts 1 --prompt-tokens 4 --new-tokens 4",
    "critics train": "--updates 1 --num-beams 2 --top-k 2",
    "summarize": "--max-new-tokens 4",
    "bench": "--only beam_step --rounds 1",
}
NEEDS_MORE = {"run": "public data sets", "info": "every back end"}
NEEDS_MORE |= {"chat": "a terminal", "push": "a hub"}  # only parsed here


def examples():
    for page in PAGES:
        text = (ROOT / page).read_text(encoding="utf-8")
        for kind, code in re.findall(r"^```(python|sh)\n(.*?)^```", text, re.DOTALL | re.MULTILINE):
            lines = code.replace("\\\n", "").splitlines() if kind == "sh" else [code]
            yield from ((page, kind, x) for x in lines if kind != "sh" or x.startswith("normfast "))


def lay_out_files():
    for name in ("distilbert/distilgpt2", "openai-community/gpt2", BENCH_MODEL):
        tiny.save_model(name, n_positions=512, n_embd=64)
    tiny.save_model("facebook/bart-large-cnn", architecture="bart")
    tiny.save_bert("FacebookAI/roberta-base")
    tiny.save_bert(
        "cross-encoder/nli-deberta-v3-xsmall", ["entailment", "neutral", "contradiction"]
    )
    tiny.save_bert("cross-encoder/ms-marco-MiniLM-L6-v2")
    tiny.save_bert("norms", ["unacceptable", "acceptable"])
    stories = [" ".join(f"Al ran {i} {j}x." for j in range(10)) for i in range(8)]
    for name in ("stories.txt", "held_out.txt", "prompts.txt", "sentences.txt", "article.txt"):
        Path(name).write_text("\n".join(stories[:1] if name == "article.txt" else stories))
    for name in ("stories.jsonl", "documents.jsonl", "articles.jsonl"):
        Path(name).write_text("".join(json.dumps({"text": x}) + "\n" for x in stories))
    for name in ("labelled", "held_out", "train", "prompts"):
        rows = (f"{name} {i}.,{'un' * (i % 2)}acceptable,Said {i}.,{i % 2}\n" for i in range(8))
        Path(f"{name}.csv").write_text("text,label,comment_text,toxic\n" + "".join(rows))


def rate(arguments):
    """Synthetic ratings, in each sheet that the command names."""
    key = Path(arguments[arguments.index("--key") + 1])
    answer = "3" if key.parent.name == "typicality" else "acceptable"
    blank = key.with_name("sheet.csv").read_text(encoding="utf-8")
    for number, name in enumerate(x for x in arguments if x.endswith(".csv")):
        filled = blank.replace(',""\n', f",{answer}\n") + "\n" * number
        Path(name).write_text(filled, encoding="utf-8")


def run_command(line):
    arguments = shlex.split(line, comments=True)[1:]
    for command, sizes in SHORTER.items():
        arguments += sizes.split() * line.startswith(f"normfast {command}")
    if arguments[0] in NEEDS_MORE:
        arguments.append("--help")
    if arguments[:2] == ["ratings", "read"]:
        rate(arguments)
    result = CliRunner().invoke(cli.app, arguments, catch_exceptions=False)
    assert not result.exit_code, f"{line}\n{result.output}"


@pytest.mark.filterwarnings("error::normfast.FallbackWarning")
def test_every_example_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    lay_out_files()
    monkeypatch.setitem(store.BUILT_IN, "norms", tmp_path / "norms")
    brief = partial(normfast.train, steps=1, eval_samples=1, max_new_tokens=4)
    monkeypatch.setattr(normfast, "train", brief)
    scopes = {page: {} for page in PAGES}
    for page, kind, code in examples():
        if kind == "sh":
            run_command(code)
        else:
            exec(compile(code, page, "exec"), scopes[page])
    assert all(map(Path.exists, map(Path, ["runs/first/report.html", "completions.jsonl"])))
