"""transformers' arguments for assisted decoding, on normfast's drafts."""

from collections import defaultdict
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor

from normfast.arguments import require_integer
from normfast.decoding.batch import Batch
from normfast.decoding.drafters import DraftBatch, DraftModel, PromptLookup, within
from normfast.decoding.drafts import DraftedBatch
from normfast.decoding.frozen import Frozen, prepare
from normfast.decoding.packed_batch import PackedBatch, Prefill
from normfast.hf.inputs import CausalInputs
from normfast.hf.job import Job
from normfast.models.adapters import unwrapped
from normfast.models.structure import weight_bytes
from normfast.models.ways import Way, choose_way
from normfast.ops.sample import sample

_MOST_TOKENS = 20  # transformers' default for a draft model
_STEP_BYTES = 20_000_000  # as many as could be read in the time of a step's Python
_MOST_PADDING = 1024  # spare rows of a head. Qwen2.5's differ by 128, and Pythia's by up to 384


def _vocab(model: Any) -> int:
    size: int = unwrapped(model).config.get_text_config().vocab_size
    return size


def shares_tokenizer(model: Any, arguments: Mapping[str, Any]) -> bool:
    """Whether the `assistant_model` differs in its vocabulary by at most the padding of a head.

    A wrong guess costs only speed, since drafts never change the text.
    """
    smaller, larger = sorted(map(_vocab, (model, arguments["assistant_model"])))
    if (theirs := arguments.get("assistant_tokenizer")) is None:
        return larger - smaller <= min(smaller, _MOST_PADDING)
    # transformers asks for both tokenizers if the sizes differ, and refuses them otherwise.
    if smaller == larger or (ours := arguments.get("tokenizer")) is None:
        return False
    return ours is theirs or bool(ours.get_vocab() == theirs.get_vocab())


def _predict(
    job: Job, vocab: int, logits: Tensor, rows: Sequence[int], steps: Sequence[int]
) -> list[int]:
    """Sample as the loop will, but without its processors, which may keep state."""
    logits = logits[:, :vocab]  # a draft model's head may be padded more than the model's
    logits = logits.to(job.seeds.device).nan_to_num()  # only the loop may raise an error
    settings: dict[str, Any] = job.truncation if job.config.do_sample else {"temperature": 0.0}
    places, tokens = defaultdict(list), job.seeds.new_empty(len(rows))
    for place, step in enumerate(steps):
        places[step if job.config.do_sample else 0].append(place)
    for step, chosen in places.items():
        own = job.seeds.new_tensor([rows[place] for place in chosen])
        values: dict[str, Any] = {
            k: v[own] if isinstance(v, Tensor) and v.dim() else v for k, v in settings.items()
        }
        tokens[chosen] = sample(logits[chosen], **values, seeds=job.seeds[own], step=step)
    return tokens.clamp(min=0).tolist()


@dataclass(frozen=True)
class Drafting:
    """A call's request for drafts, from `assistant`, or by prompt lookup if that is None."""

    most: int  # tokens in a draft
    assistant: Any = None
    frozen: Frozen | None = None  # the assistant's

    @classmethod
    def take(
        cls,
        arguments: MutableMapping[str, Any],
        setting: Callable[[str], Any],
        frozen: Frozen | None,
    ) -> "Drafting | None":
        """Move it out of `generate`'s arguments, so that transformers prepares a plain call."""
        lookup = setting("prompt_lookup_num_tokens")
        assistant = arguments.pop("assistant_model", None)
        arguments.pop("assistant_tokenizer", None)
        if lookup is not None:
            require_integer("prompt_lookup_num_tokens", lookup, 1)
            arguments["prompt_lookup_num_tokens"] = None
            return cls(lookup)
        if assistant is None:
            return None
        assistant = unwrapped(assistant)
        most = setting("num_assistant_tokens") or assistant.generation_config.num_assistant_tokens
        return cls(int(most or _MOST_TOKENS), assistant, frozen)

    def reason_against(self, config: Any, way: Way, inputs: CausalInputs | None) -> str | None:
        """Say why the call will decode without drafts, if it will."""
        if config.num_beams > 1:
            return "a beam search has none"
        if way.name == "general" or inputs is None:
            return "only a causal model in the native or the packed way can verify them"
        if not inputs.is_plain:
            return "they need input_ids, with no padding on the right"
        if self.assistant is not None:
            if self.assistant.config.is_encoder_decoder:
                return "the assistant_model is not a causal model"
            if (own := choose_way(self.assistant, inputs.longest)).name == "general":
                return f"the assistant_model runs the general way, since {own.reasons[0]}"
        return None

    def start(self, model: Any, job: Job, inputs: CausalInputs, target: PackedBatch) -> Batch:
        prompts, predict = inputs.known_tokens(), partial(_predict, job, _vocab(model))
        if (assistant := self.assistant) is None:
            return DraftedBatch(target, PromptLookup(prompts), predict, self.most)

        def start() -> DraftBatch:
            way, vocab = choose_way(assistant, inputs.longest), _vocab(assistant)
            decoder, prefixes = prepare(assistant, way, self.frozen)
            cache = decoder.paged_cache([within(vocab, x) for x in prompts], 1, inputs.new_tokens)
            return DraftBatch(decoder.start_on(cache, Prefill(prefixes=prefixes)), vocab)

        cost = (weight_bytes(assistant) + _STEP_BYTES) / (weight_bytes(model) + _STEP_BYTES)
        return DraftedBatch(target, DraftModel(start, predict, cost), predict, self.most)
