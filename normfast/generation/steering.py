"""`generate`'s own arguments: `sentences`, `critics`, `critic_weights` and `best_of`."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import StoppingCriteria, StoppingCriteriaList

from normfast.arguments import require_integer, require_number
from normfast.critics import defaults
from normfast.critics.committee import Committee
from normfast.critics.critic import Rows
from normfast.critics.search import CommitteeBeams
from normfast.decoding.stopping import Stop
from normfast.models.load import load_tokenizer
from normfast.models.tokens import eos_ids

Arguments = dict[str, Any]
Generate = Callable[..., Any]  # takes a `BeamStrategy` or None, then transformers' arguments


class SentenceCriteria(StoppingCriteria):  # type: ignore[misc]
    """For one call: the prompts end a token before the first sequences that it sees."""

    def __init__(self, tokenizer: Any, sentences: int) -> None:
        require_integer("sentences", sentences, 1)
        self._stop, self._start = Stop(tokenizer, (), sentences), -1

    def __call__(self, input_ids: Tensor, scores: object, **_: object) -> Tensor:
        self._start = input_ids.shape[1] - 1 if self._start < 0 else self._start
        ended = list(map(self._stop.has_ended, input_ids[:, self._start :].tolist()))
        return input_ids.new_tensor(ended, dtype=torch.bool)


def _tokenizer(model: Any, arguments: Arguments) -> Any:
    if arguments.get("tokenizer") is not None:
        return arguments["tokenizer"]
    if not model.name_or_path:
        raise ValueError("critics and sentences need the model's tokenizer: pass tokenizer=")
    return _own_tokenizer(model.name_or_path)


_own_tokenizer = functools.lru_cache(4)(load_tokenizer)


def _given(arguments: Arguments, name: str, default: Any = None) -> Any:
    """Return a setting of this call. The model's defaults were not chosen for critics."""
    value = arguments.get(name, getattr(arguments.get("generation_config"), name, None))
    return default if value is None else value


def _contexts(arguments: Arguments) -> tuple[Rows, int]:
    """Return the prompts or sources, and their padded length."""
    ids = arguments.get("input_ids", arguments.get("inputs"))
    if not isinstance(ids, Tensor) or ids.dim() != 2:
        raise ValueError("critics need the prompts, as [B, T] input_ids")
    mask = arguments.get("attention_mask")
    seen = torch.ones_like(ids) if mask is None else mask
    return [
        row[x].tolist() for row, x in zip(ids.cpu(), seen.bool().cpu(), strict=True)
    ], ids.shape[1]


def _search(generate: Generate, committee: Committee, arguments: Arguments) -> Any:
    given = functools.partial(_given, arguments)
    proposals, random = given("top_k", defaults.PROPOSALS), given("do_sample", True)
    temperature = given("temperature", defaults.TEMPERATURE)
    require_integer("with critics, top_k", proposals, 1)
    require_number("with critics, temperature", temperature)
    if not random and arguments.get("temperature"):
        raise ValueError("with critics, temperature needs do_sample=True")
    if given("streamer") is not None:
        raise ValueError("a search with critics cannot stream: its best text is known at the end")
    own: Arguments = {"num_beams": given("num_beams", defaults.BEAMS), "do_sample": random}
    own |= {
        "temperature": 1.0,
        "top_k": 0 if random else None,
        "top_p": given("top_p"),
        "min_p": given("min_p"),
    }
    own["early_stopping"] = given("early_stopping", True)
    if given("num_return_sequences", 1) > own["num_beams"]:
        raise ValueError(f"num_return_sequences must be at most the {own['num_beams']} beams")
    if given("max_new_tokens") is None and given("max_length") is None:
        own["max_new_tokens"] = defaults.MAX_NEW_TOKENS
    contexts, _ = _contexts(arguments)
    strategy = CommitteeBeams(committee, contexts, proposals, temperature * random)
    return generate(strategy, **arguments | own)


def _best_of(
    generate: Generate, model: Any, committee: Committee, count: int, arguments: Arguments
) -> Tensor:
    wanted = _given(arguments, "num_return_sequences", 1)
    require_integer("best_of", count, wanted)
    for name in ("streamer", "return_dict_in_generate"):
        if _given(arguments, name):
            raise ValueError(f"best_of returns only the chosen sequences: leave out {name}")
    contexts, start = _contexts(arguments)
    if model.config.is_encoder_decoder:
        opening = arguments.get("decoder_input_ids")
        start = 1 if opening is None else opening.shape[1]
    sampled = _given(arguments, "do_sample", _given(arguments, "num_beams", 1) == 1)
    own = {"num_return_sequences": count, "do_sample": sampled, "return_dict_in_generate": False}
    sequences: Tensor = generate(None, **arguments | own)
    ends = {_given(arguments, "pad_token_id", model.generation_config.pad_token_id)}
    ends |= eos_ids(model, committee.tokenizer)
    texts = [[x for x in row if x not in ends] for row in sequences[:, start:].tolist()]
    scores = committee.scores([x for x in contexts for _ in range(count)], texts).view(-1, count)
    best = scores.argsort(descending=True, stable=True)[:, :wanted]
    return sequences[(best + count * torch.arange(len(best))[:, None]).flatten()]


def steer(generate: Generate, model: Any, arguments: Arguments) -> Any:
    critics, weights, best_of, sentences = (
        arguments.pop(name, None) for name in ("critics", "critic_weights", "best_of", "sentences")
    )
    if sentences is not None:
        criteria = [*(arguments.get("stopping_criteria") or [])]
        criteria.append(SentenceCriteria(_tokenizer(model, arguments), sentences))
        arguments["stopping_criteria"] = StoppingCriteriaList(criteria)
    if critics is None:
        if weights is not None or best_of is not None:
            raise ValueError("best_of and critic_weights need critics")
        return generate(None, **arguments)
    committee = Committee(critics, _tokenizer(model, arguments), weights, device=model.device)
    if best_of is None:
        return _search(generate, committee, arguments)
    return _best_of(generate, model, committee, best_of, arguments)
