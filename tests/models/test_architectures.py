"""Every causal architecture in the installed transformers, against transformers itself."""

import copy
import warnings
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import normfast
from normfast.models.families import FAMILIES, family_of
from tests import architectures, tiny
from tests.hf.compare import prompts

TODAYS = ["qwen3", "qwen3_moe", "qwen3_5_text", "gemma3", "gemma3_text", "gemma4_text", "phi3"]
TODAYS += ["mixtral", "lfm2", "gpt_oss", "olmo3"]
REFUSED = dict.fromkeys(["cpmant", "prophetnet", "xlnet"], "attend to later ones")
REFUSED["reformer"] = "no gradient"


def cases(names):
    return [x if x in TODAYS else pytest.param(x, marks=pytest.mark.full) for x in sorted(names)]


every_architecture = pytest.mark.parametrize("architecture", cases(architectures.CAUSAL))
pytestmark = pytest.mark.filterwarnings("error::normfast.FallbackWarning")


def own(architecture, work):
    """Only transformers' own failure, on a family that normfast does not list, skips a test."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return work()
    except Exception as error:
        if architecture in FAMILIES or architecture in TODAYS:
            raise
        pytest.skip(f"transformers fails on a tiny {architecture}: {error!r:.150}")


def build(architecture):
    return own(architecture, lambda: architectures.model(architecture))


@every_architecture
@pytest.mark.parametrize("beams", [1, 3])
def test_tokens_and_logits_are_transformers(architecture, beams):
    model = build(architecture)
    arguments = prompts(model, (3, 9, 6), vocab=200) | {"num_beams": beams, "max_new_tokens": 6}
    arguments |= {"do_sample": False, "eos_token_id": 1, "pad_token_id": 0}
    details = {"return_dict_in_generate": True, "output_logits": True}
    theirs = own(architecture, lambda: model.generate(**arguments, **details))
    assert_close(normfast.generate(model, **arguments), theirs.sequences)
    ours = normfast.generate(model, **arguments, **details)
    assert_close(ours.logits, theirs.logits, atol=1e-3, rtol=1e-3)
    is_general = normfast.explain(model, **arguments).way == "general"
    assert is_general != family_of(model).packed


def own_logprobs(model, rollouts):
    """Each row alone, with no padding and no cache."""
    found = []
    for prompt, completion in zip(rollouts.prompts, rollouts.completion_ids, strict=True):
        ids = torch.tensor([tiny.tokenizer()(prompt).input_ids + completion])
        logits = model(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False).logits
        logprobs = logits[0, -len(completion) - 1 : -1, : tiny.VOCAB].log_softmax(-1)
        found.append(logprobs.gather(1, ids[0, -len(completion) :, None])[:, 0])
    return torch.cat(found)


def cached_logprobs(model, prompt, completion):
    """By transformers' `generate`, on this row alone, made to write the completion."""
    ids = torch.tensor([tiny.tokenizer()(prompt).input_ids])
    forced = {"prefix_allowed_tokens_fn": lambda _, row: [completion[len(row) - ids.shape[1]]]}
    details = {"return_dict_in_generate": True, "output_logits": True, "do_sample": False}
    details |= {"eos_token_id": None, "forced_eos_token_id": None, "pad_token_id": 0}
    mask, count = torch.ones_like(ids), len(completion)
    out = model.generate(ids, attention_mask=mask, max_new_tokens=count, **forced, **details)
    return torch.cat(out.logits)[:, : tiny.VOCAB].log_softmax(-1)[range(count), completion]


@every_architecture
def test_each_rollout_is_sampled_as_transformers_would_sample_it_alone(architecture):
    model, texts = build(architecture), ["Ann ran", "Hi", "Bo sat down"]
    own(architecture, lambda: cached_logprobs(model, "Ann", [5, 6]))
    if architecture in REFUSED:
        with pytest.raises(ValueError, match=REFUSED[architecture]), tiny.policy(model):
            pass
        assert f"`{architecture}`" in (Path(__file__).parents[2] / "docs/models.md").read_text()
        return
    with tiny.policy(model, max_new_tokens=4) as policy:
        sampled = policy.complete(texts, torch.arange(3)[:, None])
    rows = zip(texts, sampled.completion_ids, strict=True)
    expected = torch.cat([cached_logprobs(model, *row) for row in rows])
    assert_close(sampled.logprobs, expected, atol=5e-4, rtol=1e-4)


@pytest.mark.parametrize("architecture", cases(set(architectures.CAUSAL) - REFUSED.keys()))
@pytest.mark.parametrize("trainable", ["all", "lora", "last-block"])
def test_training_has_the_models_own_logprobs_and_gradients(architecture, trainable):
    model, texts = build(architecture), tiny.PROMPTS[::2] + tiny.PROMPTS[3:]
    ids = torch.arange(3, 9)[None]
    own(architecture, lambda: model.generate(ids, max_new_tokens=2, do_sample=False))
    start = copy.deepcopy(model)
    with tiny.policy(model, trainable=trainable, max_new_tokens=5) as policy:
        policy.check(texts)
        masters = policy.weights.masters
        policy.weights.load({name: x + 0.02 * torch.randn(x.shape) for name, x in masters.items()})
        rollouts = policy.roll_out(texts, torch.arange(6).view(3, 2))
        expected = own_logprobs(model, rollouts)
        assert_close(rollouts.logprobs, expected, atol=5e-4, rtol=1e-4)
        assert_close(
            rollouts.reference_logprobs, own_logprobs(start, rollouts), atol=5e-4, rtol=1e-4
        )

        weights = torch.randn(len(expected))
        policy.backward(rollouts, weights)
        trained = list(masters.values())
        exact = torch.autograd.grad(-weights @ expected, trained, materialize_grads=True)
        ours = [torch.zeros_like(x) if x.grad is None else x.grad for x in trained]
        ours, exact = (torch.cat([x.flatten() for x in grads]) for grads in (ours, exact))
        assert (ours - exact).norm() < 1e-3 * exact.norm()


@pytest.mark.parametrize("architecture", [x for x in FAMILIES if FAMILIES[x].left_padding])
def test_padded_rows_of_a_listed_family_get_their_own_logits(architecture):
    """A hook sends even a packed family the general way, where its prompts are padded."""
    model = architectures.model(architecture)
    model.get_input_embeddings().register_forward_hook(lambda *_: None)
    with tiny.policy(model) as policy:
        sampled = policy.complete(tiny.PROMPTS, torch.arange(4)[:, None])
        assert_close(sampled.logprobs, own_logprobs(model, sampled), atol=5e-4, rtol=1e-4)
