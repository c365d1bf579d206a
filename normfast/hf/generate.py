"""`model.generate`, with only its loop replaced.

transformers merges the configuration, checks the arguments, runs any encoder and builds the
processors, then calls normfast's loop as a `custom_generate`. So defaults and errors are its own.
"""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import GenerationMixin, StoppingCriteriaList, StopStringCriteria

from normfast.decoding.batch import Batch
from normfast.decoding.beam_loop import BeamStrategy
from normfast.decoding.decoder import Decoder
from normfast.decoding.frozen import Frozen, prepare
from normfast.decoding.general import GeneralBatch, PaddedRows
from normfast.decoding.seq2seq import Seq2SeqBatch
from normfast.hf import support
from normfast.hf.drafting import Drafting
from normfast.hf.inputs import CausalInputs, find_cache, leave_a_token_to_read
from normfast.hf.job import Job
from normfast.hf.loops import run_beams, run_sampling
from normfast.hf.per_row import PerRow
from normfast.hf.processors import Processors
from normfast.hf.rollback import rolled_back
from normfast.models.structure import position_table_size
from normfast.models.ways import Way, choose_way

POSITIONAL = list(inspect.signature(GenerationMixin.generate).parameters)[1:-1]
_INPUTS = ("inputs", "input_ids", "decoder_input_ids", "attention_mask", "position_ids")
_CALLBACKS = ("logits_processor", "stopping_criteria")


def _setting(model: Any, arguments: Mapping[str, Any], name: str) -> Any:
    """Return a setting's value, by transformers' order of precedence."""
    if name in arguments:
        return arguments[name]
    given = getattr(arguments.get("generation_config"), name, None)
    return getattr(model.generation_config, name, None) if given is None else given


def _start_seq2seq(
    decoder: Decoder, config: Any, ids: Tensor, inputs: dict[str, Any]
) -> tuple[Batch, Callable[[], Any]]:
    """Return the batch, and the function that gives its cache afterwards."""
    assert decoder.packed is not None
    # transformers has copied each source for its samples or beams. The batch reads it once.
    copies, states = (
        max(config.num_beams, config.num_return_sequences),
        inputs["encoder_outputs"][0],
    )
    mask = inputs.get("attention_mask")
    mask = states.new_ones(states.shape[:2], dtype=torch.bool) if mask is None else mask.bool()
    new = config.max_length - ids.shape[1]
    batch = Seq2SeqBatch(
        decoder.packed, ids[::copies], states[::copies], mask[::copies], copies, new
    )
    return batch, partial(batch.export_cache, mask)


class Plan(NamedTuple):
    """How a call will run."""

    way: Way
    no_drafts: str | None  # why it will have none, if it asks for some


@dataclass(frozen=True, kw_only=True)
class CustomLoop:
    """A `custom_generate`. It carries the arguments that transformers does not pass on to one."""

    per_row: PerRow
    streamer: Any
    given_processors: list[Any]
    passes_cache: bool
    drafting: Drafting | None
    frozen: Frozen | None
    home: torch.device  # of the inputs, and so of the results
    strategy: BeamStrategy | None
    dry_run: bool

    def __call__(
        self,
        model: Any,
        input_ids: Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        **model_kwargs: Any,
    ) -> Any:
        config, ids = generation_config, input_ids.long()
        support.refuse(support.unsupported_mode_reasons(config))
        seeds, settings = self.per_row.expand(config, ids)
        if self.passes_cache:
            leave_a_token_to_read(model, config, ids, model_kwargs)
        plan, causal = self._plan(model, config, ids, model_kwargs)
        if self.dry_run:
            return plan
        job = Job(
            config=config,
            prompts=ids,
            processors=Processors(logits_processor, settings, self.given_processors),
            criteria=stopping_criteria,
            seeds=seeds,
            streamer=self.streamer,
            fills_cache=self.passes_cache,
        )
        batch, export_cache = self._start(model, plan, job, causal, model_kwargs)
        if self.strategy is None and config.num_beams == 1:
            fields = run_sampling(job, batch)
        else:
            fields = run_beams(job, batch, self.strategy)
        cache = export_cache() if job.keeps_rows else None
        if not job.detailed:
            return fields["sequences"].to(self.home)
        return job.output(fields, cache, model.config.is_encoder_decoder, self.home)

    def _plan(
        self, model: Any, config: Any, ids: Tensor, inputs: dict[str, Any]
    ) -> tuple[Plan, CausalInputs | None]:
        reasons = list(support.unpackable_input_reasons(model, config, inputs))
        causal, longest = None, config.max_length - 1
        if model.config.is_encoder_decoder:
            reasons += support.unpackable_source_reasons(config, inputs, self.passes_cache)
        else:
            causal = CausalInputs(model, config, ids, inputs, self.passes_cache)
            reasons, longest = reasons + causal.reasons, causal.longest
        way = choose_way(model, longest, reasons)
        if self.drafting is None:
            return Plan(way, None), causal
        if self.strategy is not None:
            return Plan(way, "a search with critics has none"), causal
        return Plan(way, self.drafting.reason_against(config, way, causal)), causal

    def _start(
        self, model: Any, plan: Plan, job: Job, causal: CausalInputs | None, inputs: dict[str, Any]
    ) -> tuple[Batch, Callable[[], Any]]:
        """Return the batch, and the function that gives its cache afterwards."""
        (decoder, prefixes), ids = prepare(model, plan.way, self.frozen), job.prompts
        if decoder.packed is None:
            rows = PaddedRows(torch.arange(len(ids), device=ids.device), ids, job.config, inputs)
            general = GeneralBatch(decoder.model, [rows])
            return general, general.export_cache
        if causal is None:
            return _start_seq2seq(decoder, job.config, ids, inputs)
        batch = causal.start(decoder, job.keeps_rows, prefixes)
        export_cache = partial(causal.hand_back, batch)
        if self.drafting is None or plan.no_drafts:
            return batch, export_cache
        return self.drafting.start(model, job, causal, batch), export_cache


def _with_stop_strings(arguments: dict[str, Any], stop_strings: Any) -> dict[str, Any]:
    """Build the criterion here, since transformers gives a `custom_generate` no tokenizer."""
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
    if not (model.config.is_encoder_decoder and isinstance(source, Tensor)):
        return
    limit = position_table_size(model)
    if limit and not source.is_floating_point() and source.shape[-1] > limit:
        raise ValueError(
            f"the source has {source.shape[-1]} tokens, and the model has only {limit} positions"
        )


def generate_on_custom_loop(
    model: Any,
    own_generate: Callable[..., Any],
    arguments: dict[str, Any],
    per_row: PerRow,
    strategy: BeamStrategy | None = None,
    dry_run: bool = False,
    frozen: Frozen | None = None,
    frozen_assistant: Frozen | None = None,
) -> Any:
    """Call `own_generate(**arguments)`, with normfast's loop in place of transformers'.

    Args:
        strategy: chooses the beams, in place of transformers' rule.
        dry_run: generate nothing, and return the call's `Plan`.
        frozen, frozen_assistant: what the model and its `assistant_model` keep between calls.

    Raises:
        Unsupported: only transformers' loop can serve the call. Nothing has been generated.
    """
    arguments, setting = dict(arguments), partial(_setting, model, arguments)
    support.refuse(support.unsupported_call_reasons(model, arguments, setting))
    _require_source_fits(model, arguments)
    arguments["custom_generate"] = CustomLoop(
        per_row=per_row,
        streamer=arguments.pop("streamer", None),
        given_processors=list(arguments.get("logits_processor") or []),
        passes_cache=find_cache(arguments) is not None,
        drafting=Drafting.take(arguments, setting, frozen_assistant),
        frozen=frozen,
        home=_move_inputs(model, arguments),
        strategy=strategy,
        dry_run=dry_run,
    )
    with rolled_back(find_cache(arguments), always=dry_run):
        return own_generate(**_with_stop_strings(arguments, setting("stop_strings")))
