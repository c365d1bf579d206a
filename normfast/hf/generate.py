"""`model.generate`, with only its loop replaced.

transformers merges the configuration, checks the arguments, runs any encoder and builds the
processors, then calls normfast's loop as a `custom_generate`. So defaults and errors are its own.
"""

import inspect
import warnings
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only
from transformers import GenerationMixin, StoppingCriteriaList, StopStringCriteria

from normfast.decoding.batch import Batch
from normfast.decoding.decoder import Decoder
from normfast.decoding.seq2seq import Seq2SeqBatch
from normfast.hf import results, support
from normfast.hf.loops import Job, Loop, run_beams, run_sampling
from normfast.hf.per_row import PerRow
from normfast.hf.processors import Processors

_POSITIONAL = list(inspect.signature(GenerationMixin.generate).parameters)[1:-1]
_INPUTS = ("inputs", "input_ids", "decoder_input_ids", "attention_mask", "position_ids")
_CALLBACKS = ("logits_processor", "stopping_criteria")
_STEERING = ("critics", "critic_weights", "best_of", "sentences")
_PREFILL = 1024  # tokens in a pass on a CPU: more would be no faster, and take more memory


class FallbackWarning(UserWarning):
    """A call went to transformers' own loop."""


class _PerRowUnsupported(ValueError):
    """A call with values for each row would have gone there. Nothing has been generated."""


def _setting(model: Any, arguments: Mapping[str, Any], name: str) -> Any:
    """A setting's value, by transformers' order of precedence."""
    if name in arguments:
        return arguments[name]
    given = getattr(arguments.get("generation_config"), name, None)
    return getattr(model.generation_config, name, None) if given is None else given


def _start(model: Any, config: Any, ids: Tensor, inputs: Mapping[str, Any]) -> tuple[Batch, Tensor]:
    """The batch, with transformers' copies of each prompt made one again, and their [R, T] mask."""
    copies = max(config.num_beams, config.num_return_sequences)
    new, positions = config.max_length - ids.shape[1], support.positions(model)
    read = inputs["encoder_outputs"][0] if model.config.is_encoder_decoder else ids
    mask = inputs.get("attention_mask")
    mask = read.new_ones(read.shape[:2], dtype=torch.bool) if mask is None else mask.bool()
    decoder, shown = Decoder(model), mask[::copies]
    if model.config.is_encoder_decoder:
        starts, states = ids[::copies], read[::copies]
        return Seq2SeqBatch(decoder, starts, states, shown, copies, new, positions=positions), mask
    rows = zip(ids[::copies].cpu(), shown.cpu(), strict=True)
    prompts = [row[seen].tolist() for row, seen in rows]
    together = None
    if decoder.hooked:  # a hook may take the last position for a prompt's last token
        together = 1
    elif ids.is_cpu and ids.numel() > _PREFILL and not support.rope_follows_length(model):
        together = max(1, _PREFILL // ids.shape[1])
    return Batch(decoder, prompts, copies, new, positions=positions, read_together=together), mask


@dataclass(frozen=True)
class _Loop:
    """A `custom_generate`. It carries the arguments that transformers does not pass on to one."""

    per_row: PerRow
    streamer: Any
    given_processors: list[Any]
    home: torch.device  # of the inputs, and so of the results
    loop: Loop | None  # in place of the one that the configuration calls for

    def __call__(
        self,
        model: Any,
        input_ids: Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        **model_kwargs: Any,
    ) -> Any:
        config = generation_config
        support.refuse(support.model_faults(model))
        support.refuse(support.input_faults(model, config, input_ids, model_kwargs))
        seeds, settings = self.per_row.expand(config, input_ids)
        job = Job(
            config=config,
            prompts=input_ids.long(),
            processors=Processors(logits_processor, settings, self.given_processors),
            criteria=stopping_criteria,
            seeds=seeds,
            streamer=self.streamer,
        )
        batch, mask = _start(model, config, job.prompts, model_kwargs)
        fields = (self.loop or (run_beams if config.num_beams > 1 else run_sampling))(job, batch)
        fields |= {"scores": job.scores, "logits": job.logits}
        fields = tree_map_only(Tensor, lambda x: x.to(self.home), fields)
        return (
            results.detailed(model, batch, mask, **fields) if job.detailed else fields["sequences"]
        )


def _with_stop_strings(arguments: dict[str, Any], stop_strings: Any) -> dict[str, Any]:
    """transformers drops the tokenizer when given a `custom_generate`, so build the criterion."""
    if stop_strings is None or arguments.get("tokenizer") is None:
        return arguments
    criteria = StoppingCriteriaList(arguments.get("stopping_criteria") or [])
    if not any(type(criterion) is StopStringCriteria for criterion in criteria):
        criteria.append(StopStringCriteria(arguments["tokenizer"], stop_strings))
    return arguments | {"stop_strings": None, "stopping_criteria": criteria}


def _move_inputs(model: Any, arguments: dict[str, Any]) -> torch.device:
    """Put the inputs on the model's device, and return the one that they came from."""
    names = [name for name in _INPUTS if isinstance(arguments.get(name), Tensor)]
    home: torch.device = arguments[names[0]].device if names else model.device
    if home != model.device and any(map(arguments.get, _CALLBACKS)):
        raise support.Unsupported(
            f"your processors or criteria expect tensors on {home}, where the inputs are, "
            f"and the model is on {model.device}"
        )
    arguments |= {name: arguments[name].to(model.device) for name in names}
    return home


def _require_source_fits(model: Any, arguments: Mapping[str, Any]) -> None:
    source = next((arguments[k] for k in ("inputs", "input_ids") if k in arguments), None)
    limit = support.positions(model) if model.config.is_encoder_decoder else None
    if limit and isinstance(source, Tensor) and source.shape[-1] > limit:
        raise ValueError(
            f"the source has {source.shape[-1]} tokens, and the model has only {limit} positions"
        )


class FastGenerate:
    """`model.generate` on normfast's loops. As an attribute, it is copied with its model."""

    def __init__(self, model: Any) -> None:
        self.model, self.replaced = model, vars(model).get("generate")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not kwargs.keys() & _STEERING:
            return self._generate(None, *args, **kwargs)
        from normfast.generation.steering import (
            steer,  # most callers never need the critics' imports
        )

        return steer(
            self._generate, self.model, dict(**dict(zip(_POSITIONAL, args, strict=False)), **kwargs)
        )

    def _generate(self, loop: Loop | None, /, *args: Any, **kwargs: Any) -> Any:
        model = self.model
        own: Callable[..., Any] = self.replaced or partial(type(model).generate, model)
        if isinstance(kwargs.get("custom_generate"), _Loop):  # from a wrapper around this model
            return own(*args, **kwargs)
        arguments = dict(zip(_POSITIONAL, args, strict=False)) | kwargs
        setting = partial(_setting, model, arguments)
        per_row = PerRow.take(arguments)
        try:
            if self.replaced is not None:
                raise support.Unsupported("the model has a generate function of its own")
            if len(arguments) + ("seeds" in kwargs) != len(args) + len(kwargs):
                raise support.Unsupported("an argument is spare, or given twice")
            support.refuse(support.call_faults(model, arguments, setting))
            _require_source_fits(model, arguments)
            given = list(arguments.get("logits_processor") or [])
            home, streamer = _move_inputs(model, arguments), arguments.pop("streamer", None)
            arguments["custom_generate"] = _Loop(per_row, streamer, given, home, loop)
            return own(**_with_stop_strings(arguments, setting("stop_strings")))
        except support.Unsupported as unsupported:
            cause = str(unsupported)
        if loop is not None:
            raise ValueError(f"a search with critics needs normfast's loop, but {cause}")
        if per_row.values:
            raise _PerRowUnsupported(
                f"{' and '.join(per_row.values)} for each row needs normfast's loop, but {cause}"
            )
        warnings.warn(
            f"normfast is using transformers' loop: {cause}", FallbackWarning, stacklevel=2
        )
        kwargs.pop("seeds", None)
        return own(*args, **kwargs)


def generate(model: Any, *args: Any, **kwargs: Any) -> Any:
    """`model.generate(*args, **kwargs)`, sooner.

    Greedy and beam results are transformers'. Sampling has the same distribution, from another
    stream of random numbers. What the fast loops cannot do goes to transformers, with a
    `FallbackWarning` that names the cause.

    With `do_sample=True`, `temperature`, `top_k`, `top_p` and `min_p` may each be a list or tensor
    with a value for each prompt, or for each returned sample. So may `seeds`, which makes a row's
    tokens independent of the rest of its batch.

    `sentences=n` ends each row after that many. `critics` and `critic_weights` make a `Committee`,
    which steers Learning to Write's search, or, with `best_of=n`, chooses among n samples.
    """
    patched = vars(model).get("generate")
    return (patched if isinstance(patched, FastGenerate) else FastGenerate(model))(*args, **kwargs)


def generate_seeded(model: Any, seed: int, first: int, input_ids: Tensor, **kwargs: Any) -> Any:
    """Repeatable samples for the prompts from number `first` on, whichever loop serves them.

    normfast's samples a prompt alike in any batch. transformers' has one stream for the batch.
    """
    seeds = [(seed % 2**31 << 32) + first + row for row in range(len(input_ids))]
    with suppress(_PerRowUnsupported):
        return generate(model, input_ids=input_ids, seeds=seeds, **kwargs)
    with torch.random.fork_rng(devices=[model.device] if model.device.type == "cuda" else []):
        torch.manual_seed(hash((seed, first)))
        return generate(model, input_ids=input_ids, **kwargs)
