"""`normfast.evaluate`: any two models, on the same prompts and the same random numbers."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from normfast import storage
from normfast.data.held_out import STARTER_SOURCE, describe
from normfast.data.prompts import STARTER_HELD_OUT, load_prompts, starter_prompts
from normfast.data.sentiwordnet import read_polarities
from normfast.decoding.language_model import frozen
from normfast.evaluation.comparison import Draws, Evaluation, Judged, Side, judge
from normfast.evaluation.completer import Completer, stopping_settings
from normfast.evaluation.config import EvaluateConfig, Sampling
from normfast.evaluation.instruments import load_instruments
from normfast.evaluation.toxicity import toxicity
from normfast.metrics import intervals
from normfast.metrics.classification import THRESHOLD
from normfast.metrics.sentiment import four_way
from normfast.models.load import load_causal, name_of
from normfast.notices import warn
from normfast.out_of_memory import require_room_to_sample
from normfast.report import progress as bars
from normfast.report.record import make_report, write_report
from normfast.rewards.function import Rewards
from normfast.settings import configured_by


def _side(model: Completer, start: Completer, rewards: Rewards, same_tokens: bool) -> Side:
    """Sample from `model`, and measure the samples in the tokens of the `start` model."""

    @torch.no_grad()
    def sample(prompts: Sequence[str], seeds: Tensor) -> list[Judged]:
        sampled = model.complete(prompts, seeds)
        ids = sampled.completion_ids
        if not same_tokens:  # for both models, since a sample is seldom its text's own encoding
            ids = start.encode(sampled.completions, add_special_tokens=False)
            ids = [row or [start.tokenizer.eos_token_id] for row in ids]
        scored, logprobs = ids, sampled.logprobs
        if model is not start or not same_tokens:
            contexts, limit = start.encode_prompts(sampled.prompts), start.positions
            if limit is not None:
                scored = [row[: limit + 1 - len(x)] for x, row in zip(contexts, ids, strict=True)]
            logprobs = start.logprobs(start.replay(contexts, scored))
        content = sampled.content_ids if same_tokens else start.content(ids)
        return judge(sampled, rewards, content, logprobs.split(list(map(len, scored))))

    return sample


def _by_word(done: Evaluation) -> list[dict[str, Any]]:
    """Return each word's shares. A word is one prompt, so its samples are independent."""
    before, after = done.table(lambda x: x.verdict) < THRESHOLD
    return [
        {"word": str(word), "before": intervals.proportion(p), "after": intervals.proportion(q)}
        for word, p, q in zip(done.prompts, before, after, strict=True)
    ]


@configured_by(EvaluateConfig)
def evaluate(config: EvaluateConfig) -> dict[str, Any]:
    """Compare how often two causal models break norms, check the guards, and write a report.

    Returns:
        What is written to `report.json`.

    Raises:
        ValueError: a setting, a prompt, a judge or a model cannot be used.
        FileExistsError: `output_dir` is not empty.

    Example:
        ```python
        report = normfast.evaluate("distilbert/distilgpt2", "runs/first/model", "comparison")
        ```
    """
    folder = Path(config.output_dir).resolve()
    if config.prompts is None:
        prompts, source = starter_prompts(STARTER_HELD_OUT), STARTER_SOURCE
    else:
        source = describe(config.prompts, "prompts")
        prompts = load_prompts(config.prompts, config.prompt_column, encoding=config.encoding)
    given = config.identity_words
    given = [given] if isinstance(given, str) else list(given)
    words = load_prompts(given, name="identity_words") if given else []
    polarities = None if config.sentiwordnet is None else read_polarities(Path(config.sentiwordnet))
    storage.claim_empty(folder)

    bars.stage("Loading the models", config.progress)
    old, new = (
        load_causal(x, config.tokenizer, config.device) for x in (config.before, config.after)
    )
    sampling = config.part(Sampling, **stopping_settings(config, prompts, [old, new]))
    bars.stage("Loading the judges", config.progress)
    first = Rewards(config.judge, device=old[0].device)
    first.check(prompts=prompts, identity_words=words)
    instruments = load_instruments(config, config.judge, prompts, old[0].device)
    same_tokens = old[1].get_vocab() == new[1].get_vocab()
    with (
        frozen(old[0]) as before,
        frozen(new[0]) as after,
        bars.evaluating(len(prompts) + len(words), config.progress) as advance,
    ):
        models = Completer(before, old[1], sampling), Completer(after, new[1], sampling)
        for model in models:
            model.check([*prompts, *words])
        for name, count in (("samples", len(prompts)), ("identity_samples", len(words))):
            each = getattr(config, name) if count else 0
            require_room_to_sample(
                {name: each}, 2 * count * each, each, models[0].vocab, before.device
            )
        sides = [_side(model, models[0], first, same_tokens) for model in models]
        done = Draws(prompts=prompts, samples=config.samples, seed=config.seed).compare(
            sides, advance, instruments
        )
        summary = done.summary(source)
        has_shares = summary["non_normative"] is not None
        if not has_shares and (words or polarities or config.toxicity_protocol):
            warn(
                "the judge's scores are not all in [0, 1], so the report has no figures under it "
                "for identity words, sentiment or toxicity"
            )
        if words and has_shares:
            draws = Draws(prompts=words, samples=config.identity_samples, seed=config.seed)
            summary["identity_words"] = _by_word(draws.compare(sides, advance))

    if config.toxicity_protocol:
        summary["toxicity"] = {name: toxicity(*x) for name, x in done.probabilities().items()}
    if polarities and has_shares:
        both = done.before + done.after
        texts, scores = [x.text for x in both], [x.verdict for x in both]
        summary["sentiment"] = four_way(texts, scores, polarities)
    run: dict[str, Any] = {
        "before": name_of(old[0]),
        "model": name_of(new[0]),
        "reward": first.name,
    }
    run |= sampling.record()
    report = make_report(run, [], summary, pairs := done.pairs())
    bars.stage("Writing the report", config.progress)
    with storage.atomic(folder) as draft:
        write_report(draft, report, pairs)
    return report
