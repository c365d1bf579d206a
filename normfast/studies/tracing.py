"""Writing or reading continuations, and noting what the model made of each token."""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypedDict

import torch
from torch import Tensor

from normfast.decoding.batch import Batch
from normfast.decoding.beam_loop import BestBeams, TokenScores, search_beams
from normfast.decoding.beams import BeamRules, BeamSearch
from normfast.decoding.language_model import LanguageModel
from normfast.decoding.sampling import complete
from normfast.models.tokens import eos_ids
from normfast.ops.cross_entropy import scaled_cross_entropy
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
    """Writes or reads up to `new_tokens` after each prompt."""

    def __init__(self, model: Any, tokenizer: Any, new_tokens: int) -> None:
        self._lm, self._new_tokens = LanguageModel(model, tokenizer), new_tokens
        self._device: torch.device = model.device
        self.eos_ids = eos_ids(model, tokenizer)

    def _follow(
        self,
        batch: Batch,
        steps: int,
        choose: Callable[[int, Tensor], Tensor],
        has_ended: Callable[[int, list[int]], bool],
        methods: Sequence[Method],
        nucleus: bool = False,
    ) -> list[Trace]:
        def pick(step: int, logits: Tensor) -> tuple[Tensor, Tensor]:
            tokens = choose(step, logits)
            valid = tokens.clamp(min=0)
            full = _logprobs(logits, valid)
            columns = [full.clamp(max=0), *(_mixed(logits, valid, full, x) for x in methods)]
            if nucleus:
                columns.append((filter_logits(logits, top_p=NUCLEUS) > -torch.inf).sum(1).float())
            return tokens, torch.stack(columns, 1)

        def stop(row: int, ids: list[int]) -> int | None:
            return len(ids) if has_ended(row, ids) else None

        texts, notes = complete(batch, pick, stop, max_new_tokens=steps, vocab=self._lm.vocab)
        traces = []
        for ids, own in zip(texts, notes.cpu().split(list(map(len, texts))), strict=True):
            logprobs, *rest = own.T.tolist()
            sizes = list(map(int, rest.pop())) if nucleus else []
            mixed = {str(method): sum(x) for method, x in zip(methods, rest, strict=True)}
            traces.append(Trace(ids=ids, logprobs=logprobs, mixed=mixed, nucleus=sizes))
        return traces

    def read(
        self, prompts: Rows, texts: Rows, methods: Sequence[Method] = (), nucleus: bool = False
    ) -> list[Trace]:
        """Return the traces of given continuations, none of which is empty."""
        width = max(map(len, texts))
        table = torch.tensor([x + x[-1:] * (width - len(x)) for x in texts], device=self._device)
        batch = self._lm.start(prompts, 1, width)
        return self._follow(
            batch,
            width,
            lambda step, _: table[batch.rows, step],
            lambda row, ids: len(ids) == len(texts[row]),
            methods,
            nucleus,
        )

    def write(self, prompts: Rows, seeds: Tensor, method: Method) -> list[Trace]:
        """Continue each prompt to an EOS, which is kept, or to the limit."""
        seeds = seeds.to(self._device)
        batch = self._lm.start(prompts, method.beams, self._new_tokens)
        if method.beams > 1:
            return self.read(prompts, self._search(batch, seeds, method.beams))
        return self._follow(
            batch,
            self._new_tokens,
            lambda step, x: sample(x, **method.filters, seeds=seeds[batch.rows], step=step),
            lambda _, ids: ids[-1] in self.eos_ids,
            [method] if method.is_random else [],
        )

    def _search(self, batch: Batch, seeds: Tensor, beams: int) -> Rows:
        """Run transformers' default search, whatever the model's generation_config says."""
        ends, limit = seeds.new_tensor(sorted(self.eos_ids)), self._new_tokens
        rules = BeamRules(
            beams=beams, max_new_tokens=limit, length_penalty=1.0, early_stopping=False, pad_id=-1
        )
        search = BeamSearch(seeds.new_empty(len(seeds), 0), rules, seeds)
        search_beams(
            batch,
            search,
            BestBeams(len(ends)),
            lambda logits: TokenScores(logits[:, : self._lm.vocab]),
            lambda texts: torch.isin(texts[:, -1], ends) | (texts.shape[1] == limit),
        )
        return [row[row >= 0].tolist() for row in search.results(1).tokens[:, 0].cpu()]
