"""What training must know of a model's build, found by looking and confirmed by running it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from normfast.decoding.decoder import Decoder
from normfast.decoding.sampling import sample_completions
from normfast.models.shallow_copy import replaced


def _unsupported(model: Any, cause: str) -> ValueError:
    return ValueError(
        f"normfast cannot train {type(model).__name__}: {cause}. "
        "Decoder-only models such as GPT-2, Llama, Qwen, GPT-NeoX and Gemma work"
    )


def find_blocks(model: Any) -> nn.ModuleList:
    if model.config.is_encoder_decoder or model.get_output_embeddings() is None:
        raise _unsupported(model, "it is not a causal language model")
    if not model.is_backend_compatible():
        raise _unsupported(model, "it does not use transformers' attention interface")
    for module in model.modules():
        if isinstance(module, nn.ModuleList) and len(module) == model.config.num_hidden_layers:
            return module
    raise _unsupported(model, "its list of blocks was not found")


@torch.no_grad()
def has_plain_head(model: Any) -> bool:
    """Whether the logits are one matrix product, with no adapter, hook, scale or cap."""
    head = model.get_output_embeddings()
    if type(head) is not nn.Linear or head._forward_hooks or head._forward_pre_hooks:
        return False
    if "forward" in vars(head):
        return False
    marker = torch.linspace(-1e4, 1e4, head.out_features, device=model.device)[None, None]
    with replaced({head: lambda _: marker.clone()}):
        logits = model(input_ids=torch.ones_like(marker[..., 0], dtype=torch.int64)).logits
    return torch.equal(logits, marker)


@contextmanager
def _with_its_cap(model: Any) -> Iterator[None]:
    """Older transformers run Gemma 2 through SDPA, which drops the cap on its attention."""
    before = model.config._attn_implementation
    if before != "sdpa" or not getattr(model.config, "attn_logit_softcapping", None):
        yield
        return
    model.set_attn_implementation("eager")
    try:
        yield
    finally:
        model.set_attn_implementation(before)


@torch.no_grad()
def verify_decoding(model: Any, decoder: Decoder, vocab: int, length: int) -> None:
    """Refuse a model whose own forward pass, at the run's full length, differs from normfast's."""
    new = 2
    prompts = [[1 % vocab], [(7 * i + 3) % vocab for i in range(max(1, length - new))]]
    samples = sample_completions(
        decoder,
        prompts,
        torch.arange(2)[:, None],
        max_new_tokens=new,
        stop=lambda _: None,
        temperature=1.0,
        vocab=vocab,
    )
    ids = torch.tensor([prompts[1] + samples.ids[1]], device=decoder.device)
    context, mask = ids[:, :-1], torch.ones_like(ids[:, :-1])
    with _with_its_cap(model):
        own = model(input_ids=context, attention_mask=mask, logits_to_keep=new)
    expected = own.logits[0, -new:, :vocab].float().log_softmax(-1).gather(1, ids[0, -new:, None])
    rounding = max(2e-3, 128 * torch.finfo(model.dtype).eps)
    if model.dtype == torch.float16 and not expected.isfinite().all():
        raise _unsupported(model, "it overflows in fp16, so use precision='bf16'")
    if not torch.allclose(samples.logprobs[new:], expected[:, 0], rtol=0, atol=rounding):
        raise _unsupported(model, "it mixes tokens by more than causal attention")
