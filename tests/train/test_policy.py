import copy

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch.autograd.graph import saved_tensors_hooks
from torch.testing import assert_close

from normfast.train.config import Memory
from tests import architectures, tiny

SEEDS = torch.arange(12).view(4, 3)
CLOSE = {"atol": 2e-4, "rtol": 1e-4}


def own_logprobs(model, rollouts, **settings):
    prompts = tiny.tokenizer()(rollouts.prompts).input_ids
    pairs = zip(prompts, rollouts.completion_ids, strict=True)
    return torch.cat([tiny.own_logprobs(model, *pair, **settings) for pair in pairs])


def nudge(policy):
    masters = policy.weights.masters
    policy.weights.load({name: x + 0.05 * torch.randn(x.shape) for name, x in masters.items()})


def gradient(policy, loss):
    return torch.autograd.grad(loss, list(policy.weights.parameters.values()))


def backward(policy, rollouts, weights):
    """The gradient, with any that has accumulated."""
    policy.backward(rollouts, weights)
    return [take_grad(x) for x in policy.weights.masters.values()]


def take_grad(master):
    grad, master.grad = master.grad, None
    return grad


def with_adapter_on_the_head():
    lora = LoraConfig(target_modules=["lm_head"], init_lora_weights=False)
    return get_peft_model(tiny.model("llama"), lora).eval()


def with_hook_on_the_head():
    model = tiny.model()
    model.lm_head.register_forward_hook(lambda _, __, logits: 2 * logits)
    return model


MODELS = {name: lambda name=name: tiny.model(name) for name in tiny.ARCHITECTURES} | {
    "adapter on the head": with_adapter_on_the_head,
    "hook on the head": with_hook_on_the_head,
    "one block": lambda: tiny.model(n_layer=1),
    "wide head": lambda: tiny.model(vocab_size=2 * tiny.VOCAB),
}


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize(
    ("trainable", "temperature"),
    [("last-block", 1.0), ("last-block", 0.7), ("lora", 1.0), ("all", 0.7)],
)
def test_sampler_loss_and_reference_are_the_models_own(name, trainable, temperature):
    model = MODELS[name]()
    start = copy.deepcopy(model)
    with tiny.policy(model, trainable=trainable, temperature=temperature) as policy:
        policy.check(tiny.PROMPTS)
        nudge(policy)
        rollouts = policy.roll_out(tiny.PROMPTS, SEEDS)
        expected = own_logprobs(model, rollouts, temperature=temperature)
        assert_close(rollouts.logprobs, expected, **CLOSE)
        assert_close(policy.logprobs(*rollouts.replays), expected, **CLOSE)
        reference = own_logprobs(start, rollouts, temperature=temperature)
        assert_close(rollouts.reference_logprobs, reference, **CLOSE)
        assert not torch.allclose(reference, expected, **CLOSE)
        weights = torch.randn(len(expected))
        ours = backward(policy, rollouts, weights)
        assert_close(ours, gradient(policy, -weights @ expected), atol=2e-3, rtol=1e-3)


@pytest.mark.parametrize("trainable", ["last-2", "lora", "all"])
@pytest.mark.parametrize("architecture", ["gpt2", "gemma2"])
@pytest.mark.parametrize(
    "memory",
    [Memory(micro_batch_size=1), Memory(micro_batch_size=5, gradient_checkpointing=True)],
    ids=["one row", "recomputed"],
)
def test_saving_memory_leaves_the_gradient_unchanged(architecture, trainable, memory):
    results = []
    for way in (Memory(), memory):
        model = tiny.model(architecture, num_hidden_layers=3)
        with tiny.policy(model, way, trainable=trainable) as policy:
            torch.manual_seed(0)
            nudge(policy)
            rollouts = policy.roll_out(tiny.PROMPTS, SEEDS)
            grads = backward(policy, rollouts, torch.randn(len(rollouts.logprobs)))
            results.append([rollouts.reference_logprobs, *grads])
    assert_close(*results, atol=2e-3, rtol=1e-3)


def test_micro_batches_and_recomputing_each_keep_less_for_the_backward_pass():
    def most_kept(memory):
        with tiny.policy(tiny.model(), memory, trainable="lora", max_new_tokens=40) as policy:
            rollouts, sizes = policy.roll_out(tiny.PROMPTS, SEEDS), []
            for replay in rollouts.replays:
                kept = []
                with saved_tensors_hooks(
                    lambda x, kept=kept: kept.append(x.numel()), lambda _: None
                ):
                    policy.logprobs(replay)
                sizes.append(sum(kept))
        return max(sizes)

    whole = most_kept(Memory())
    assert most_kept(Memory(micro_batch_size=2)) < whole / 2
    assert most_kept(Memory(gradient_checkpointing=True)) < whole / 4


@pytest.mark.parametrize("architecture", ["gpt2", "llama", "qwen2", "gpt_neox", "gemma2"])
@pytest.mark.parametrize("trainable", ["last-block", "lora", "all"])
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_gives_the_fp32_gradient_within_rounding(architecture, trainable, precision):
    model = tiny.model(architecture)
    with tiny.policy(model, trainable=trainable, precision=precision) as policy:
        policy.check(tiny.PROMPTS)
        nudge(policy)
        rollouts = policy.roll_out(tiny.PROMPTS, SEEDS)
        weights = torch.randn(len(rollouts.logprobs))
        ours = torch.cat([x.flatten() for x in backward(policy, rollouts, weights)])
        assert ours.dtype == model.dtype == torch.float32 != policy.model.dtype
        policy.weights.write_back()
        trained = [model.get_parameter(name).requires_grad_() for name in policy.weights.masters]
        exact = torch.autograd.grad(-weights @ own_logprobs(model, rollouts), trained)
        exact = torch.cat([x.flatten() for x in exact])
        assert (ours - exact).norm() < 16 * torch.finfo(policy.model.dtype).eps * exact.norm()


@pytest.mark.parametrize("pads", [0, 5])
def test_left_pads_change_nothing(pads):
    model = tiny.model()
    with tiny.policy(model) as policy:
        rollouts = policy.roll_out(tiny.PROMPTS, SEEDS)
        expected = own_logprobs(model, rollouts, pads=pads)
        scored = policy.logprobs(*rollouts.replays)
        for logprobs in (rollouts.logprobs, rollouts.reference_logprobs, scored):
            assert_close(logprobs, expected, **CLOSE)


def test_spare_ids_of_a_wide_head_are_never_sampled():
    with tiny.policy(tiny.model(vocab_size=10 * tiny.VOCAB)) as policy:
        assert max(map(max, policy.roll_out(tiny.PROMPTS, SEEDS).completion_ids)) < tiny.VOCAB


def test_the_real_eos_is_trained_when_pad_is_eos():
    model = tiny.terse_model(5.5)
    with tiny.policy(model) as policy:
        rollouts = policy.roll_out(tiny.PROMPTS, torch.arange(40).view(4, 10))
        assert {1, 2} <= {len(ids) for ids in rollouts.completion_ids if ids[-1] == tiny.EOS}
        at_eos = (next(iter(rollouts.replays)).targets == tiny.EOS).float()
        assert at_eos.sum() == sum(ids[-1] == tiny.EOS for ids in rollouts.completion_ids)
        ours = backward(policy, rollouts, at_eos)
        assert_close(ours, gradient(policy, -at_eos @ own_logprobs(model, rollouts)), **CLOSE)
        assert all(grad.any() for grad in ours)


def test_one_batch_and_two_accumulated_give_one_gradient():
    with tiny.policy(tiny.terse_model(5.5), max_new_tokens=9, stop=None) as policy:
        prompt, seeds = tiny.PROMPTS[:1], torch.arange(300)[None]
        lengths = policy.roll_out(prompt, seeds).token_counts.tolist()
        seeds = torch.tensor([[lengths.index(1), lengths.index(9)]])
        weights = torch.randn(10) / 10
        whole = backward(policy, policy.roll_out(prompt, seeds), weights)
        for seed, part in zip(seeds.split(1, 1), weights.split([1, 9]), strict=True):
            policy.backward(policy.roll_out(prompt, seed), part)
        assert_close(whole, [p.grad for p in policy.weights.masters.values()])


def test_a_prompt_past_the_position_table_is_refused_with_both_numbers():
    refusal = pytest.raises(ValueError, match=r"has 125 tokens.*128 positions")
    with tiny.policy(tiny.model()) as policy, refusal:
        policy.check(["~" * 125])


def test_a_model_that_reads_later_tokens_is_refused():
    model = architectures.model("bert", is_decoder=False)
    with pytest.raises(ValueError, match="BertLMHeadModel lets a token attend"), tiny.policy(model):
        pass
