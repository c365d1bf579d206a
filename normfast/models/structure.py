"""The parts of a model: its blocks, its head, and its limits on length."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from normfast.models import internals, rotary
from normfast.models.attention_layers import declares_bidirectional_attention
from normfast.models.families import family_of
from normfast.models.modifications import is_unmodified, keeps_its_architecture
from normfast.models.quantized_layers import QuantizedLinear
from normfast.models.shallow_copy import replaced
from normfast.ops.reference import capped

_HEAD_FACTORS = ("logit_scale", "logits_scaling", "lm_head_multiplier")
_HEAD_CAPS = ("final_logit_softcapping", "logits_soft_cap", "output_logit_soft_cap")


def text_config(model: Any) -> Any:
    """Return the config of the text decoder, which a multimodal model keeps inside its own."""
    config = model.config
    return config if config.is_encoder_decoder else config.get_text_config(decoder=True)


def _lists(module: nn.Module, configs: tuple[type, ...]) -> Iterator[nn.ModuleList]:
    """Yield the outermost lists of modules, but not from a part that has another kind of config."""
    for child in module.children():
        if isinstance(child, nn.ModuleList):
            yield child
        elif "config" not in vars(child) or isinstance(child.config, configs):
            yield from _lists(child, configs)


def find_blocks(model: Any) -> nn.ModuleList:
    """Return the blocks of the text decoder: its largest list, leaving out any vision tower."""
    for configs in ((type(model.config), type(text_config(model))), (object,)):
        if lists := list(_lists(model, configs)):
            return max(lists, key=lambda blocks: sum(p.numel() for p in blocks.parameters()))
    raise ValueError(f"{type(model).__name__} has no list of blocks: use trainable='all' or 'lora'")


def context_length(model: Any) -> int | None:
    """Return the number of positions that the model was built for, if its config gives one."""
    limit = getattr(text_config(model), "max_position_embeddings", None)
    return limit if limit and limit > 0 else None


def position_table_size(model: Any) -> int | None:
    """Return the context length if positions are looked up in a table, so that it is a limit."""
    if (limit := context_length(model)) is None:
        return None
    tables = (x for x in internals.modules(model) if isinstance(x, nn.Embedding))
    if not any(x.num_embeddings in (limit, limit + 2) for x in tables):  # naming them all is slow
        return None
    sizes = (
        module.num_embeddings
        for path, module in model.named_modules()
        if isinstance(module, nn.Embedding) and ("pos" in path or "wpe" in path)
    )
    return limit if {limit, limit + 2} & set(sizes) else None  # BART's and OPT's have spare rows


def token_tables(model: Any) -> list[Tensor]:
    """Return the plain weights of the input embeddings, under any adapter's wrappers."""
    modules = model.get_input_embeddings().modules()
    weights = (x.weight for x in modules if isinstance(x, nn.Embedding))
    return [x for x in weights if type(x) in (Tensor, nn.Parameter)]


def fixed_rotation_length(model: Any) -> float:
    """Return the length past which longrope or dynamic scaling changes every token's rotation."""
    rotaries = (x for x in internals.modules(model) if "rope_type" in vars(x))
    return min(map(rotary.length_limit, rotaries), default=math.inf)


def weight_bytes(model: Any) -> int:
    """Return about how many bytes of weights a decoding step reads."""
    total = 0
    for module in model.modules():
        if isinstance(module, QuantizedLinear):
            total += module.weight.packed.nbytes + module.weight.scales.nbytes
        elif not isinstance(module, nn.Embedding):
            total += sum(x.nbytes for x in internals.own_tensors(module))
    return total


def takes_left_padding(model: Any) -> bool:
    """Whether padding on the left is known to leave a row's logits as they are."""
    return family_of(model).left_padding and keeps_its_architecture(model)


def _probe_inputs(model: Any) -> dict[str, Any]:
    ids = torch.arange(1, 4, device=model.device)[None] % text_config(model).vocab_size
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids), "use_cache": False}


class HeadForm(NamedTuple):
    """The logits are one matrix product, times `scale`, and then under `softcap` unless it is 0."""

    scale: float
    softcap: float


def _declared_head_forms(config: Any) -> Iterator[HeadForm]:
    factors = [
        x for name in _HEAD_FACTORS if isinstance(x := getattr(config, name, None), int | float)
    ]
    caps = [x for name in _HEAD_CAPS if (x := getattr(config, name, None))]
    for cap in (0.0, *caps):
        yield HeadForm(1.0, cap)
        yield from (HeadForm(float(x) ** power, cap) for x in factors if x > 0 for power in (1, -1))


@torch.no_grad()
def head_form(model: Any) -> HeadForm | None:
    """Return the form of the head, or None if it has an adapter, a hook or anything else.

    The config proposes a form. It is taken if the model turns marked fp32 logits into just that.
    """
    head = model.get_output_embeddings()
    if head is None or not is_unmodified(head, nn.Linear):
        return None
    marker = torch.linspace(-10, 10, head.out_features, device=head.weight.device).sinh()
    shapes = []

    def give_marker(states: Tensor) -> Tensor:
        shapes.append(states.shape[:-1])
        return marker.repeat(*shapes[-1], 1)

    with replaced({head: give_marker}):
        logits = model(**_probe_inputs(model)).logits
    if shapes != [(1, 3)] or (logits.shape[-1], logits.dtype) != (len(marker), marker.dtype):
        return None
    for form in _declared_head_forms(text_config(model)):
        expected = capped(marker * form.scale, form.softcap).expand_as(logits)
        if torch.allclose(logits, expected, rtol=1e-6, atol=0):  # a division rounds otherwise
            return form
    return None


def _reads_later_tokens(model: Any) -> bool:
    """Whether a token's embedding has a gradient from earlier logits. If not, it is exactly 0."""
    embeddings, outputs = model.get_input_embeddings(), []

    def record(module: nn.Module, inputs: object, output: Tensor) -> Tensor:
        outputs.append(output.detach().requires_grad_())
        return outputs[-1].clone()

    with torch.enable_grad(), embeddings.register_forward_hook(record):
        logits = model(**_probe_inputs(model)).logits[0, :-1]
        (gradient,) = torch.autograd.grad(logits.square().sum(), outputs[0])
    return bool(gradient.flatten(0, -2)[-1].any())


def require_causal(model: Any) -> None:
    """Refuse a model whose logits are not a distribution of the next token given earlier ones."""
    config, name = model.config, type(model).__name__
    if config.is_encoder_decoder or not model.can_generate():
        raise ValueError(f"{name} is not a causal language model, so normfast cannot train it")
    is_known = takes_left_padding(model) and not declares_bidirectional_attention(config)
    try:
        reads_later_tokens = not is_known and _reads_later_tokens(model)
    except AssertionError as error:  # Reformer's
        raise ValueError(f"{name} has no gradient with its dropout off: {error}") from error
    if reads_later_tokens:
        raise ValueError(
            f"{name} lets a token attend to later ones, so it is not a causal language model "
            "and normfast cannot train it. For an encoder such as BERT, set is_decoder=True"
        )
