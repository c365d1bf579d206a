import pytest
import torch

from normfast.decoding.language_model import LanguageModel
from normfast.decoding.sampling import sample_completions
from tests import tiny

PROMPTS = [[5], list(range(10, 30)), [9, 8, 7]]
SEEDS = torch.arange(9).view(3, 3)


def complete(model, prompts=PROMPTS, seeds=SEEDS, temperature=1.0):
    """Rows end at different times, at their first id that 7 divides."""
    return sample_completions(
        LanguageModel(model, tiny.tokenizer()).start(prompts, seeds.shape[1], 12),
        seeds,
        max_new_tokens=12,
        stop=lambda ids: None if ids[-1] % 7 else len(ids),
        temperature=temperature,
        vocab=tiny.VOCAB,
    )


@pytest.mark.parametrize("architecture", tiny.ARCHITECTURES)
def test_logprobs_are_those_of_the_models_own_forward_pass(backend, either_way, architecture):
    model = tiny.model(architecture)
    samples = complete(model, temperature=0.8)
    assert len(set(map(len, samples.ids))) > 2
    expected = [
        tiny.own_logprobs(model, PROMPTS[r // 3], c, 0.8) for r, c in enumerate(samples.ids)
    ]
    torch.testing.assert_close(samples.notes, torch.cat(expected), atol=1e-4, rtol=0)


def test_a_row_equals_its_solo_run():
    model = tiny.model()
    solo = [complete(model, [PROMPTS[r // 3]], torch.tensor([[r]])).ids[0] for r in range(9)]
    assert complete(model).ids == solo


def test_prompts_are_read_once_and_finished_rows_leave(either_way, tokens_fed):
    samples, fed = complete(tiny.model("llama")), tokens_fed
    assert fed[0] == sum(map(len, PROMPTS))
    assert sum(fed[1:]) == sum(len(ids) - 1 for ids in samples.ids)


def test_the_model_is_left_as_it_was_even_after_an_error():
    model = tiny.model()
    model.transformer.ln_f.weight.data[0] = torch.nan
    with pytest.raises(ValueError, match="NaN"):
        complete(model)
    assert model.config._attn_implementation == "eager"
    assert not any("forward" in vars(module) for module in model.modules())
