"""`normfast.train_critics`."""

import random
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from normfast import storage
from normfast.arguments import require_choice
from normfast.critics.committee import Committee
from normfast.critics.defaults import CRITICS, MAX_NEW_TOKENS
from normfast.critics.learned import LEARNED, Learned, word_vectors
from normfast.critics.passages import cut_passages, split_corpus
from normfast.critics.readers import Entailment
from normfast.data.sentences import split_sentences
from normfast.decoding.language_model import LanguageModel, frozen
from normfast.decoding.sampling import sample_completions
from normfast.generation.generate import generate
from normfast.models.load import load_causal, name_of
from normfast.models.tokens import opening_ids, without_opening
from normfast.report.progress import stage, track
from normfast.settings import configured_by
from normfast.supervised import ranking
from normfast.supervised.config import CriticsConfig
from normfast.supervised.critic_weights import learn_weights
from normfast.supervised.descent import require_room_for_epochs

_ROWS, _HELD_OUT = 64, 500
_TEMPERATURE = 0.5  # of distractors: pure samples seldom have the faults of searched text


class _Example(NamedTuple):
    context: list[int]
    human: list[int]
    sentences: int
    text: int  # which one it was cut from


class CriticTrainer:
    """The language model's part: its samples as distractors, and its searches."""

    def __init__(self, model: Any, tokenizer: Any, rng: random.Random, show: bool) -> None:
        self._lm, self._rng = LanguageModel(model, tokenizer), rng
        self.track = partial(track, show=show)
        room = (self._lm.positions or 2**62) // 2
        self._longest = min(MAX_NEW_TOKENS, room)  # of a context, and of a continuation

    def examples(self, texts: list[list[str]], *sizes: int) -> list[_Example]:
        cuts = [(i, x) for i, text in enumerate(texts) for x in cut_passages(text, *sizes)]
        opening = opening_ids(self._lm.tokenizer)
        contexts, humans = (
            self._lm.encode(part, False) for part in zip(*(x for _, x in cuts), strict=True)
        )
        return [
            _Example(
                opening + without_opening(context, opening)[len(opening) - self._longest :],
                human[: self._longest],
                max(1, len(split_sentences(passage.continuation)[0])),
                text,
            )
            for context, human, (text, passage) in zip(contexts, humans, cuts, strict=True)
        ]

    def against_samples(self, examples: Sequence[_Example]) -> list[ranking.Pair]:
        ordered, pairs = sorted(examples, key=lambda x: len(x.human)), []
        for start in self.track(range(0, len(ordered), _ROWS), "Sampling distractors"):
            batch = ordered[start : start + _ROWS]
            samples = sample_completions(
                self._lm.start([x.context for x in batch], 1, len(batch[-1].human)),
                torch.tensor([[self._rng.getrandbits(63)] for _ in batch]),
                max_new_tokens=len(batch[-1].human),
                stop=lambda _: None,
                temperature=_TEMPERATURE,
                vocab=self._lm.vocab,
            )
            pairs += [ranking.Pair(*x[:2], ids) for x, ids in zip(batch, samples.ids, strict=True)]
        return pairs

    def against_others(
        self, examples: Sequence[_Example], pool: Sequence[_Example]
    ) -> list[ranking.Pair]:
        """Pair each example with the continuation of another text's passage in `pool`."""

        def other(own: _Example) -> list[int]:
            while (drawn := self._rng.choice(pool)).text == own.text:
                pass
            return drawn.human

        return [ranking.Pair(x.context, x.human, other(x)) for x in examples]

    @torch.no_grad()
    def gap(
        self, committee: Committee, options: dict[str, int], example: _Example, weights: Tensor
    ) -> Tensor:
        """Search once, and return the human text's log P and scores less those of the result."""
        model, tokenizer, context = self._lm.model, self._lm.tokenizer, example.context
        ids = torch.tensor([context], device=model.device)
        decoded = generate(
            model,
            ids,
            attention_mask=torch.ones_like(ids),
            tokenizer=tokenizer,
            critics=committee,
            critic_weights=dict(zip(committee.critics, weights.tolist(), strict=True)),
            sentences=example.sentences,
            max_new_tokens=min(2 * len(example.human), self._longest),
            seeds=[self._rng.getrandbits(63)],
            pad_token_id=tokenizer.eos_token_id,
            **options,
        )
        both = [example.human, decoded[0, len(context) :].tolist()]
        replay = self._lm.replay([context] * 2, both)
        totals = [x.sum() for x in self._lm.logprobs(replay).cpu().split(list(map(len, both)))]
        scores = [critic.judge([context] * 2, both) for critic in committee.critics.values()]
        return torch.sub(*torch.stack([torch.stack(totals), *scores], 1))


@configured_by(CriticsConfig)
def train_critics(config: CriticsConfig) -> Committee:
    """Train Learning to Write's critics and their weights, and save them as a committee.

    Returns:
        The committee. Its `record` has each critic's held-out accuracy.

    Raises:
        ValueError: a setting, the corpus or the model cannot be used.
        FileExistsError: `output_dir` is not empty.

    Example:
        ```python
        committee = normfast.train_critics("stories.csv", "committee")
        ```
    """
    names = list(dict.fromkeys([x] if isinstance(x := config.critics, str) else x))
    for name in names or [""]:
        require_choice("each of critics", name, CRITICS)
    sizes = config.values("context_sentences", "continuation_sentences")
    options, updates = config.values("num_beams", "top_k"), config.updates
    folder, rng = Path(config.output_dir).resolve(), random.Random(config.seed)
    storage.require_empty(folder)
    texts, held_texts = split_corpus(
        config.corpus, config.eval_corpus, config.text_column, 2, rng, config.encoding
    )
    require_room_for_epochs(config.epochs, len(texts))
    stage("Loading the model", config.progress)
    model, tokenizer = load_causal(config.model, config.tokenizer, config.device)
    critics_by_name: dict[str, Any] = dict.fromkeys(names)
    if "entailment" in names:
        critics_by_name["entailment"] = Entailment(tokenizer, config.nli_model, model.device)
    storage.claim_empty(folder)

    with frozen(model) as inner, torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(config.seed)
        trainer = CriticTrainer(inner, tokenizer, rng, config.progress)
        aside = min(updates, len(texts) // 5)
        train_split, tuning, held = (
            trainer.examples(part, *sizes.values())
            for part in (texts[aside:], texts[:aside] or texts, held_texts)
        )
        measured = rng.sample(held, min(len(held), _HELD_OUT))
        vectors = word_vectors(inner.get_input_embeddings().weight)
        sampled = [
            trainer.against_samples(x) if {"repetition", "style"} & {*names} else []
            for x in (train_split, measured)
        ]
        accuracies = {}
        for name in filter(LEARNED.__contains__, names):
            critic: Learned = LEARNED[name](vectors).to(model.device)
            by_others = name == "relevance"
            pairs = (
                partial(trainer.against_others, train_split, train_split)
                if by_others
                else sampled[0].copy
            )
            ranking.train_critic(critic, pairs, config.epochs, rng, config.progress)
            test = trainer.against_others(measured, held) if by_others else sampled[1]
            critics_by_name[name], accuracies[name] = critic, ranking.accuracy(critic, test)

        committee = Committee(critics_by_name, tokenizer)
        rng.shuffle(tuning)
        steps = trainer.track(range(updates), "Learning the weights")
        gaps = (partial(trainer.gap, committee, options, tuning[i % len(tuning)]) for i in steps)
        weights = learn_weights(gaps, len(names))
    committee.weights = dict(zip(names, weights.tolist(), strict=True))
    committee.record = {
        "model": name_of(model),
        **sizes | options | config.values("epochs", "updates", "seed"),
        "passages": len(train_split),
        "held_out_pairs": len(measured),
        "accuracy": accuracies,
    }
    stage("Saving the committee", config.progress)
    committee.save(folder)
    return committee
