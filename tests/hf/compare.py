"""normfast's `generate` beside transformers'."""

from unittest import mock

import torch
from torch.testing import assert_close
from transformers import GenerationMixin

import normfast
from normfast.models.families import FAMILIES
from tests import tiny

VOCAB = 24  # small, so that EOS ids and repeats are common
CAUSAL = [x for x in tiny.PACKED if not FAMILIES[x].encoder_decoder]


def small(architecture, dtype=torch.float32, **overrides):
    return tiny.model(architecture, vocab_size=VOCAB, **overrides).to(dtype)


def is_fast(model, **arguments):
    return normfast.explain(model, **arguments).way in ("native", "packed")


def prompts(model, lengths=(1, 7, 4), vocab=VOCAB, pad=0):
    """Random prompts, padded on the side that the model expects."""
    ids = torch.randint(3, vocab, (len(lengths), max(lengths)))
    mask = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    mask = mask if model.config.is_encoder_decoder else mask.flip(1)
    return {"input_ids": ids.where(mask, pad), "attention_mask": mask.long()}


def has_near_tie(model, **arguments):
    """Whether transformers' own beam search meets two live candidates within fp32's rounding."""
    steps, rank = [], GenerationMixin._get_top_k_continuations

    def spy(*args, **kwargs):
        steps.append((ranked := rank(*args, **kwargs))[0])
        return ranked

    with mock.patch.object(GenerationMixin, "_get_top_k_continuations", spy):
        type(model).generate(model, **arguments)
    return any(((x.diff().abs() < -2e-7 * x[:, 1:]) & (x[:, 1:] > -1e8)).any() for x in steps)


def assert_same(model, tied=(), **arguments):
    """Equal tokens, both when finished rows leave the batch and when all is recorded.

    `tied` names the fields that an exact tie leaves open.
    """
    details = {"return_dict_in_generate": True, "output_scores": True, "output_logits": True}
    theirs = type(model).generate(model, **arguments, **details)
    assert_close(normfast.generate(model, **arguments), theirs.sequences)
    ours = normfast.generate(model, **arguments, **details)
    assert type(ours) is type(theirs) and ours.keys() == theirs.keys()
    for name in ours.keys() - {"cache", "past_key_values", *tied}:
        assert_close(
            ours[name], theirs[name], atol=2e-4, rtol=1e-4, msg=lambda m, n=name: f"{n}: {m}"
        )
    return ours
