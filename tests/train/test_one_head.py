import pytest
import torch

from tests import architectures, tiny


@pytest.mark.parametrize("architecture", tiny.ARCHITECTURES)
def test_only_the_first_head_of_the_last_block_changes(tmp_path, architecture):
    """With that head's output silenced, the trained model is the starting one."""
    before = tiny.model(architecture)
    after = tiny.train(tmp_path, tiny.model(architecture), trainable="one-head").model
    ids = torch.arange(9)[None]
    assert not torch.equal(before(ids).logits, after(ids).logits)
    changed = [
        name for name, x in after.state_dict().items() if not x.equal(before.state_dict()[name])
    ]
    assert len(changed) >= 2 and all(".1." in name for name in changed)
    for model in (before, after):
        names = ("attn.c_proj", "o_proj", "attention.dense")
        output = [layer for name, layer in model.named_modules() if name.endswith(names)][-1]
        output.register_forward_pre_hook(lambda _, x: x[0] * (torch.arange(32) >= 8))
    assert torch.equal(before(ids).logits, after(ids).logits)


def test_it_resumes_exactly(tmp_path):
    whole = tiny.train(tmp_path / "whole", trainable="one-head", steps=4).model
    tiny.train(tmp_path / "parts", trainable="one-head", steps=2)
    parts = tiny.train(tmp_path / "parts", trainable="one-head", steps=4, resume=True).model
    assert tiny.same_weights(whole, parts)


@pytest.mark.parametrize(("fixed", "distinct"), [(True, 1), (False, 2)])
def test_fixed_prompts(tmp_path, fixed, distinct):
    seen = set()

    def reward(prompts, completions):
        seen.add(tuple(prompts))
        return tiny.likes_e(prompts, completions)

    tiny.train(tmp_path, reward=reward, prompts_per_step=2, steps=2, fixed_prompts=fixed)
    assert len(seen) == distinct


@pytest.mark.parametrize("architecture", ["gpt_bigcode", "falcon", "phi3"])
def test_keys_and_values_that_heads_share_stay_as_they_are(tmp_path, architecture):
    before = architectures.model(architecture).state_dict()
    after = tiny.train(tmp_path, architectures.model(architecture), trainable="one-head").model
    fused = ("c_attn.weight", "query_key_value.weight", "qkv_proj.weight")
    name = [name for name in before if name.endswith(fused)][-1]
    assert len(before[name]) < 3 * 32
    assert (after.state_dict()[name] != before[name]).any(1).nonzero()[:, 0].tolist() == [*range(8)]
