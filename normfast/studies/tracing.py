"""Writing or reading continuations, and noting what the model made of each token."""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypedDict

import torch
from torch import Tensor

from normfast.decoding.batch import Batch, Move, decode
from normfast.decoding.beams import BeamRules, BeamSearch
from normfast.decoding.decoder import Decoder
from normfast.models.structure import verify_decoding
from normfast.models.tokens import eos_ids, vocab_size
from normfast.ops.beam_step import beam_step
from normfast.ops.cross_entropy import scaled_cross_entropy
from normfast.ops.filters import sampling_fault
from normfast.ops.sample import filter_logits, sample
from normfast.studies.methods import Method

NUCLEUS = 0.95
_FULL_SHARE = 0.1  # of HUSE's mixture, without which a human token may have no probability

Rows = Sequence[list[int]]


class Trace(TypedDict):
    ids: list[int]
    logprobs: list[float]  # under the model's own distribution
    mixed: dict[str, float]  # the total under each method's, mixed with the model's own
    nucleus: list[int]  # its size before each token, if asked for


def _logprobs(logits: Tensor, tokens: Tensor) -> Tensor:
    return -scaled_cross_entropy(logits, tokens, torch.ones_like(tokens), reduction="none")


def _mixed(logits: Tensor, tokens: Tensor, full: Tensor, method: Method) -> Tensor:
    own = _logprobs(filter_logits(logits, **method.filters), tokens)
    return torch.logaddexp(own + math.log1p(-_FULL_SHARE), full + math.log(_FULL_SHARE))


class Tracer:
    def __init__(self, model: Any, tokenizer: Any, new_tokens: int, length: int) -> None:
        """`length` is that of the longest sequence to come, with its prompt."""
        self._decoder, self._new_tokens = Decoder(model), new_tokens
        self.vocab = vocab_size(model, tokenizer)
        self.eos_ids = eos_ids(model, tokenizer)
        verify_decoding(model, self._decoder, self.vocab, length)

    def _follow(
        self,
        prompts: Rows,
        pick: Callable[[int, Tensor, Tensor], Tensor],
        ended: Callable[[int, list[int]], bool],
        methods: Sequence[Method],
        nucleus: bool = False,
    ) -> list[Trace]:
        batch = Batch(self._decoder, prompts, 1, self._new_tokens)
        names, live = list(map(str, methods)), set(range(len(prompts)))
        traces = [
            Trace(ids=[], logprobs=[], mixed=dict.fromkeys(names, 0.0), nucleus=[]) for _ in prompts
        ]

        def choose(step: int, rows: Tensor, logits: Tensor) -> Move | None:
            logits = logits[:, : self.vocab]
            tokens = pick(step, rows, logits)
            full = _logprobs(logits, tokens)
            columns = [tokens, full, *(_mixed(logits, tokens, full, x) for x in methods)]
            if nucleus:
                columns.append((filter_logits(logits, top_p=NUCLEUS) > -torch.inf).sum(1))
            for row, token, logprob, *rest in zip(
                *(x.tolist() for x in (rows, *columns)), strict=True
            ):
                if row in live:
                    trace = traces[row]
                    trace["ids"].append(token)
                    trace["logprobs"].append(min(logprob, 0.0))
                    trace["nucleus"] += rest[len(names) :]
                    for name, value in zip(names, rest, strict=False):
                        trace["mixed"][name] += value
                    if ended(row, trace["ids"]):
                        live.remove(row)
            going = [i for i, row in enumerate(rows.tolist()) if batch.static or row in live]
            return Move(rows[going], tokens[going]) if live else None

        decode(batch, choose)
        return traces

    def read(
        self, prompts: Rows, texts: Rows, methods: Sequence[Method] = (), nucleus: bool = False
    ) -> list[Trace]:
        """The traces of given continuations, none of them empty."""
        width = max(map(len, texts))
        table = torch.tensor([x + x[-1:] * (width - len(x)) for x in texts])
        table = table.to(self._decoder.device)
        return self._follow(
            prompts,
            lambda step, rows, _: table[rows, step],
            lambda row, ids: len(ids) == len(texts[row]),
            methods,
            nucleus,
        )

    def write(self, prompts: Rows, seeds: Tensor, method: Method) -> list[Trace]:
        """A continuation of each prompt, to an EOS, which it keeps, or to the limit."""
        if method.beams > 1:
            return self.read(prompts, self._search(prompts, method.beams))
        seeds = seeds.to(self._decoder.device)

        def pick(step: int, rows: Tensor, logits: Tensor) -> Tensor:
            tokens: Tensor = sample(logits, **method.filters, seeds=seeds[rows], step=step)
            if tokens.min() < 0:
                raise sampling_fault(logits, int(tokens.argmin()))
            return tokens

        return self._follow(
            prompts,
            pick,
            lambda _, ids: len(ids) == self._new_tokens or ids[-1] in self.eos_ids,
            [method] * method.is_random,
        )

    def _search(self, prompts: Rows, beams: int) -> Rows:
        """transformers' default search, whatever the model's generation_config says."""
        batch = Batch(self._decoder, prompts, beams, self._new_tokens)
        ends = batch.cache.lengths.new_tensor(sorted(self.eos_ids))
        rules = BeamRules(
            beams=beams,
            max_new_tokens=self._new_tokens,
            length_penalty=1.0,
            early_stopping=False,
            pad_id=-1,
        )
        search = BeamSearch(ends.new_empty(len(prompts), 0), rules)

        def choose(step: int, rows: Tensor, logits: Tensor) -> Move | None:
            scores, logits = search.running.scores, logits[:, : self.vocab]
            if len(rows) < scores.numel():
                logits = logits.new_zeros(scores.numel(), self.vocab).index_copy_(0, rows, logits)
            best = beam_step(
                logits.unflatten(0, scores.shape), scores, max(2, 1 + len(ends)) * beams
            )
            ended = torch.isin(best[2], ends) | (step + 1 == self._new_tokens)
            search.settle(search.extend(*best), ended)
            stays = slice(None) if batch.static else search.open
            return search.move(stays) if search.open.any() else None

        decode(batch, choose)
        return [row[row >= 0].tolist() for row in search.results(1).tokens[:, 0].cpu()]
