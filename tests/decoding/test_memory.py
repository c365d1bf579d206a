"""Memory follows the tokens that are alive. It is counted as tensors are made and freed."""

import weakref

import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import normfast
from normfast.decoding.cache import Cache
from tests import tiny


class Peak(TorchDispatchMode):
    """The most bytes that tensors made within it hold at once, whether touched or only reserved."""

    def __init__(self):
        super().__init__()
        self.bytes, self._live = 0, {}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        for tensor in filter(torch.is_tensor, tree_leaves(result)) if not op.is_view else ():
            storage = tensor.untyped_storage()
            if (key := storage.data_ptr()) not in self._live:
                self._live[key] = storage.nbytes()
                weakref.finalize(storage, self._live.pop, key, None)
                self.bytes = max(self.bytes, sum(self._live.values()))
        return result


def peak(work, *args, **kwargs):
    with Peak() as counter:
        work(*args, **kwargs)
    return counter.bytes


class EndAllButTheFirst(transformers.StoppingCriteria):
    def __call__(self, ids, scores, **_):
        return torch.arange(len(ids)) > 0


@pytest.mark.parametrize("architecture", ["mistral", "gemma2", "llama"])
def test_a_long_prompt_takes_no_more_than_in_transformers(architecture):
    sizes = {"hidden_size": 128, "intermediate_size": 512, "max_position_embeddings": 8192}
    window = {} if architecture == "llama" else {"sliding_window": 512}
    model = tiny.model(architecture, **sizes, **window)
    model.config._attn_implementation = "eager" if architecture == "gemma2" else "sdpa"
    arguments = {"inputs": torch.randint(1, tiny.VOCAB, (1, 4096)), "max_new_tokens": 2}
    ours = peak(normfast.generate, model, **arguments)
    assert ours <= peak(model.generate, **arguments)
    assert ours < 4096 * 4096 * 2  # which is one square mask in half precision


@pytest.mark.parametrize("hooked", [False, True], ids=["packed", "general"])
def test_scoring_short_rows_beside_a_long_one_costs_only_their_tokens(hooked):
    model = tiny.model("gemma2", max_position_embeddings=1024, sliding_window=512)
    if hooked:
        model.model.norm.register_forward_hook(lambda *_: None)

    def step(policy, prompts):
        replay = policy.replay(prompts, [[7, 8, 9]] * len(prompts))
        policy.logprobs(replay).sum().backward()

    with tiny.policy(model, trainable="all") as policy:
        long, short = [[5] * 500], [[i + 1] * 8 for i in range(15)]
        alone = peak(step, policy, long)
        assert peak(step, policy, long + short) < 1.5 * alone


@pytest.mark.full
def test_one_long_lived_row_among_many_costs_its_own_tokens():
    model, ids = tiny.model(n_embd=64, n_positions=2048), torch.full((256, 4), 5)
    arguments = {"stopping_criteria": [EndAllButTheFirst()], "suppress_tokens": [tiny.EOS]}
    shorter, longer = (
        peak(normfast.generate, model, ids, **arguments, max_new_tokens=count)
        for count in (1000, 1100)
    )
    every_row = 256 * 1000 * 2 * 2 * 64 * 4  # the keys and values of two layers
    assert longer < 1.15 * shorter < every_row / 10


def test_rows_that_end_at_once_reserve_little():
    model, ids = tiny.model(n_positions=2048), torch.full((256, 4), 5)
    ends = {"eos_token_id": list(range(tiny.VOCAB))}
    short, long = (
        peak(normfast.generate, model, ids, **ends, max_new_tokens=n) for n in (16, 1000)
    )
    assert long < 1.5 * short


def test_the_pages_of_finished_rows_are_used_again():
    class OneEndsEachStep(transformers.StoppingCriteria):
        def __call__(self, ids, scores, **_):
            return 1000 // torch.arange(1, len(ids) + 1) < ids.shape[1]

    model, ids = tiny.model(n_embd=64, n_positions=2048), torch.full((200, 1), 5)
    arguments = {"stopping_criteria": [OneEndsEachStep()], "suppress_tokens": [tiny.EOS]}
    with pytest.MonkeyPatch.context() as patch:
        caches, append = set(), Cache.append
        patch.setattr(Cache, "append", lambda x, *rest: caches.add(x) or append(x, *rest))
        normfast.generate(model, ids, **arguments, max_new_tokens=1000)
    written = sum(1000 // row for row in range(1, 201))
    assert len(caches.pop().tokens) < written


def test_a_training_limit_costs_nothing_until_it_is_reached(tmp_path):
    def run(limit):
        model = tiny.model("gemma2", max_position_embeddings=8192)
        model.generation_config.eos_token_id = list(range(0, tiny.VOCAB, 2))
        return peak(tiny.train, tmp_path / str(limit), model, steps=1, max_new_tokens=limit)

    assert run(4000) < 1.2 * run(256)
