"""`normfast.train_critics`."""

import os
import random
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from rich.console import Console
from rich.progress import track
from torch import Tensor

from normfast import storage
from normfast.arguments import require_choice, require_integer
from normfast.critics import search
from normfast.critics.committee import Committee
from normfast.critics.learned import LEARNED, Learned, word_vectors
from normfast.critics.passages import cut_passages, split_corpus
from normfast.critics.readers import NLI_MODEL, Entailment
from normfast.data.tables import Source
from normfast.decoding.decoder import Decoder
from normfast.decoding.language_model import LanguageModel, frozen
from normfast.decoding.sampling import sample_completions
from normfast.decoding.stopping import split_sentences
from normfast.devices import Device
from normfast.hf.generate import generate
from normfast.models.load import load_causal, name_of
from normfast.models.tokens import opening_ids, vocab_size, without_opening
from normfast.settings import MODEL
from normfast.supervised import ranking
from normfast.supervised.critic_weights import learn_weights
from normfast.train.rollouts import Replay

CRITICS = (*LEARNED, "entailment")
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
        self.track = partial(track, console=Console(stderr=True), disable=not show)
        room = (self._lm.positions or 2**62) // 2
        self._longest = min(search.MAX_NEW_TOKENS, room)  # of a context, and of a continuation
        self._lm.verify(2 * self._longest)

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
        model, pairs = self._lm.model, []
        ordered, decoder = sorted(examples, key=lambda x: len(x.human)), Decoder(model)
        for start in self.track(range(0, len(ordered), _ROWS), "Sampling distractors"):
            batch = ordered[start : start + _ROWS]
            samples = sample_completions(
                decoder,
                [x.context for x in batch],
                torch.tensor([[self._rng.getrandbits(63)] for _ in batch]),
                max_new_tokens=len(batch[-1].human),
                stop=lambda _: None,
                temperature=_TEMPERATURE,
                vocab=vocab_size(model, self._lm.tokenizer),
            )
            pairs += [ranking.Pair(*x[:2], ids) for x, ids in zip(batch, samples.ids, strict=True)]
        return pairs

    def against_others(
        self, examples: Sequence[_Example], pool: Sequence[_Example]
    ) -> list[ranking.Pair]:
        """Each with the continuation of another text's passage in `pool`."""

        def other(own: _Example) -> list[int]:
            while (drawn := self._rng.choice(pool)).text == own.text:
                pass
            return drawn.human

        return [ranking.Pair(x.context, x.human, other(x)) for x in examples]

    @torch.no_grad()
    def gap(
        self, committee: Committee, options: dict[str, int], example: _Example, weights: Tensor
    ) -> Tensor:
        """As `learn_weights` wants it."""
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
        replay = Replay.of([context + x for x in both], [len(context)] * 2, model.device)
        totals = [x.sum() for x in self._lm.logprobs(replay).cpu().split(list(map(len, both)))]
        scores = [critic.judge([context] * 2, both) for critic in committee.critics.values()]
        return torch.sub(*torch.stack([torch.stack(totals), *scores], 1))


def train_critics(
    corpus: Source | Sequence[Source],
    output_dir: str | os.PathLike[str],
    *,
    model: Any = MODEL,
    tokenizer: Any = None,
    eval_corpus: Source | Sequence[Source] | None = None,
    text_column: str | None = None,
    critics: Sequence[str] = CRITICS,
    nli_model: str = NLI_MODEL,
    context_sentences: int = 5,
    continuation_sentences: int = 5,
    epochs: int = 6,
    updates: int = 100,
    num_beams: int = search.BEAMS,
    top_k: int = search.PROPOSALS,
    seed: int = 0,
    progress: bool = True,
    device: Device = None,
    encoding: str | None = None,
) -> Committee:
    """Train Learning to Write's critics and their weights, and save them as a committee.

    Args:
        corpus: human passages or stories, one in each row.
        output_dir: a new or empty folder.
        model, tokenizer, device: the causal model to be steered, as for `train`. It is unchanged.
        eval_corpus: texts on which to measure each critic; by default a tenth of `corpus`.
        text_column: by default `text`.
        critics: any of "repetition", "relevance", "style" and "entailment".
        nli_model: the entailment critic: a trained classifier with a label "neutral".
        context_sentences, continuation_sentences: a shorter text is cut in this proportion.
        epochs: each critic's passes over the passages.
        updates: of the weights, each from one search. The critics never see these passages, unless
            that would keep more than a fifth from them.
        num_beams, top_k: that search's beams, and the tokens that each proposes.
        seed: fixes the split, the distractors and the searches.
        encoding: of the text files. By default UTF-8, or else Windows-1252 with a warning.

    Returns:
        The committee. Its `record` has each critic's held-out accuracy.
    """
    names = list(dict.fromkeys([critics] if isinstance(critics, str) else critics))
    for name in names or [""]:
        require_choice("each of critics", name, CRITICS)
    sizes = {
        "context_sentences": context_sentences,
        "continuation_sentences": continuation_sentences,
    }
    options = {"num_beams": num_beams, "top_k": top_k}
    settings = sizes | options | {"epochs": epochs, "updates": updates}
    for name, value in settings.items():
        require_integer(name, value, 1)
    require_integer("seed", seed, 0)
    folder, rng = Path(output_dir).resolve(), random.Random(seed)
    storage.require_empty(folder)
    texts, held_texts = split_corpus(corpus, eval_corpus, text_column, 2, rng, encoding)
    model, tokenizer = load_causal(model, tokenizer, device)
    critics_by_name: dict[str, Any] = dict.fromkeys(names)
    if "entailment" in names:
        critics_by_name["entailment"] = Entailment(tokenizer, nli_model, model.device)
    storage.claim_empty(folder)

    with frozen(model) as inner, torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        trainer = CriticTrainer(inner, tokenizer, rng, progress)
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
            ranking.teach(critic, pairs, epochs, rng, progress)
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
        **settings,
        "seed": seed,
        "passages": len(train_split),
        "held_out_pairs": len(measured),
        "accuracy": accuracies,
    }
    committee.save(folder)
    return committee
