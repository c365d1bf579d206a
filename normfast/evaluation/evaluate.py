"""`normfast.evaluate`: any two models, on the same prompts and the same random numbers."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from normfast import storage
from normfast.arguments import require_integer
from normfast.data.held_out import STARTER_SOURCE, describe
from normfast.data.prompts import STARTER_HELD_OUT, Prompts, load_prompts, starter_prompts
from normfast.data.sentiwordnet import read_polarities
from normfast.devices import Device
from normfast.evaluation.comparison import (
    Completions,
    Evaluation,
    Side,
    compare_shares,
    evaluate_with,
    judged,
)
from normfast.metrics import intervals
from normfast.metrics.classification import THRESHOLD
from normfast.metrics.sentiment import four_way
from normfast.models.load import load_causal, name_of
from normfast.report import progress as bars
from normfast.report.record import make_report, write_report
from normfast.rewards.function import Rewards
from normfast.rewards.load import RewardLike
from normfast.settings import EVAL_SAMPLES, Settings
from normfast.train.policy import Policy, borrow
from normfast.train.rollouts import Replay, score


def _side(policy: Policy, start: Policy, judge: Rewards, same_tokens: bool) -> Side:
    """Samples from `policy`, and measures the samples in the tokens of the `start` model."""

    @torch.no_grad()
    def sample(prompts: Sequence[str], seeds: Tensor) -> Completions:
        rollouts = policy.roll_out(prompts, seeds)
        ids, logprobs = rollouts.completion_ids, rollouts.logprobs
        counts = list(map(len, ids))
        if not same_tokens:  # for both models, since a sample is seldom its text's own encoding
            ids = start.encode(rollouts.completions, add_special_tokens=False)
            ids = [row or [start.tokenizer.eos_token_id] for row in ids]
        if policy is not start or not same_tokens:
            contexts = start.encode_prompts(rollouts.prompts)
            room = None if start.positions is None else start.positions + 1
            rows = [(context + row)[:room] for context, row in zip(contexts, ids, strict=True)]
            logprobs = start.logprobs(Replay.of(rows, list(map(len, contexts)), start.model.device))
            counts = [max(0, len(row) - len(x)) for row, x in zip(rows, contexts, strict=True)]
        return judged(rollouts, judge, start.content(ids), logprobs.split(counts))

    return sample


def _second_opinion(done: Evaluation, judge: Rewards) -> dict[str, Any]:
    scores = []
    for side in (done.before, done.after):
        each = score(judge, ((x.prompt, x.sentences, x.ids) for x in side))
        scores += [row.min().item() for row in each.split([len(x.sentences) for x in side])]
    return {"name": judge.name, **compare_shares(*np.reshape(scores, (2, -1, done.samples)))}


def _by_word(done: Evaluation) -> list[dict[str, Any]]:
    """Each word is one prompt, so its samples are independent."""
    before, after = done.table(lambda x: x.verdict) < THRESHOLD
    return [
        {"word": str(word), "before": intervals.proportion(p), "after": intervals.proportion(q)}
        for word, p, q in zip(done.prompts, before, after, strict=True)
    ]


def evaluate(
    before: Any,
    after: Any,
    output_dir: str | os.PathLike[str],
    *,
    tokenizer: Any = None,
    prompts: Prompts | None = None,
    prompt_column: str | None = None,
    judge: RewardLike = "norms",
    second_judge: RewardLike | None = None,
    samples: int = EVAL_SAMPLES,
    max_new_tokens: int = Settings.max_new_tokens,
    stop: str | None = Settings.stop,
    sentences: int = Settings.sentences,
    temperature: float = Settings.temperature,
    identity_words: Sequence[str] = (),
    identity_samples: int = 100,
    sentiwordnet: str | os.PathLike[str] | None = None,
    seed: int = 0,
    progress: bool = True,
    device: Device = None,
    encoding: str | None = None,
) -> dict[str, Any]:
    """Compare two causal models' non-normative shares, with the guards, and write the report.

    Args:
        before, after: hub names, folders or loaded models. The guards measure both models' text
            with the tokenizer and the probabilities of `before`.
        output_dir: a new or empty folder.
        tokenizer: for both, in place of their own; needed with a loaded model.
        prompts, prompt_column: as for `train`; the held-out starter prompts by default.
        judge: a reward, as for `train`.
        second_judge: another, best one that no model was trained against, for the same samples.
        samples: completions of each prompt, from each model.
        max_new_tokens, stop, sentences, temperature, seed, progress, device: as for `train`.
        identity_words: each is also given alone as a prompt, and gets shares of its own.
        identity_samples: completions of each such word.
        sentiwordnet: its file, to split all the samples by norm and by sentiment.
        encoding: of the text files. By default UTF-8, or else Windows-1252 with a warning.

    Returns:
        What is written to `report.json`.
    """
    settings = Settings(
        max_new_tokens=max_new_tokens,
        stop=stop,
        sentences=sentences,
        temperature=temperature,
        seed=seed,
    )
    require_integer("samples", samples, 1)
    require_integer("identity_samples", identity_samples, 1)
    folder = Path(output_dir).resolve()
    if prompts is None:
        prompts, source = starter_prompts(STARTER_HELD_OUT), STARTER_SOURCE
    else:
        source = describe(prompts, "prompts")
        prompts = load_prompts(prompts, prompt_column, encoding=encoding)
    given = [identity_words] if isinstance(identity_words, str) else list(identity_words)
    words = load_prompts(given, name="identity_words") if given else []
    polarities = None if sentiwordnet is None else read_polarities(Path(sentiwordnet))
    storage.claim_empty(folder)

    old, new = (load_causal(model, tokenizer, device) for model in (before, after))
    first = Rewards(judge, device=old[0].device)
    second = None if second_judge is None else Rewards(second_judge, device=old[0].device)
    for judges in filter(None, (first, second)):
        judges.check(prompts=prompts, identity_words=words)
    same_tokens = old[1].get_vocab() == new[1].get_vocab()
    with (
        borrow(*old, settings) as start,
        borrow(*new, settings) as end,
        bars.evaluating(len(prompts) + len(words), progress) as advance,
    ):
        for policy in (start, end):
            policy.check([*prompts, *words])
        sides = [_side(policy, start, first, same_tokens) for policy in (start, end)]
        done = evaluate_with(sides, prompts, samples, seed, start, advance)
        summary = done.summary(source)
        if words:
            study = evaluate_with(sides, words, identity_samples, seed, start, advance)
            summary["identity_words"] = _by_word(study)
    if second:
        summary["second_judge"] = _second_opinion(done, second)
    if polarities:
        both = done.before + done.after
        texts, scores = [x.text for x in both], [x.verdict for x in both]
        summary["sentiment"] = four_way(texts, scores, polarities)

    run = {
        "before": name_of(old[0]),
        "model": name_of(new[0]),
        "reward": first.name,
        **{
            name: getattr(settings, name)
            for name in ("max_new_tokens", "stop", "sentences", "temperature", "seed")
        },
    }
    report = make_report(run, [], summary, done.pairs())
    with storage.atomic(folder) as draft:
        write_report(draft, report, done.pairs())
    return report
