"""CUDA graphs that outlive a call. Run with --device=cuda, or --device=pretend."""

import pytest
import torch
from torch.testing import assert_close

import normfast
from normfast.decoding import cache, step_graphs
from tests import tiny
from tests.gpu.test_loops import moved
from tests.hf.compare import VOCAB, prompts

pytestmark = [
    pytest.mark.off_cpu,
    pytest.mark.usefixtures("kept_graphs"),
    pytest.mark.filterwarnings("error::normfast.FallbackWarning"),
]
ENDLESS = {"eos_token_id": None, "max_new_tokens": 4}


@pytest.fixture
def model():
    return tiny.model("llama", vocab_size=VOCAB)


@pytest.fixture
def there(model, device):
    return normfast.patch(moved(model, device), frozen=True)


@pytest.fixture
def captures(model, there, counted):
    """Check a call of the frozen model against the CPU, and return how many graphs it captured."""

    def call(lengths=(3, 7, 5), **arguments):
        arguments = prompts(model, lengths) | ENDLESS | arguments
        with counted() as tally:
            ours = there.generate(**arguments)
        assert_close(ours, normfast.generate(model, **arguments))
        return len(tally.captured)

    return call


def test_buckets_waste_less_than_a_third():
    assert sorted(set(map(step_graphs.bucket, range(1, 33)))) == [1, 2, 3, 4, 6, 8, 12, 16, 24, 32]


@pytest.mark.parametrize("way", ["packed", "native"])
def test_a_second_call_captures_nothing(request, captures, there, monkeypatch, way):
    if way == "native":
        request.getfixturevalue("fused")
    else:
        monkeypatch.setattr("normfast.ops.fused_step.unavailable", lambda _: "not in this test")
    assert normfast.explain(there).way == way
    assert [captures((3, 7)), captures((6, 2))] == [1, 0]


def test_batches_share_the_graph_of_their_bucket(captures):
    assert [captures([4] * 6), captures([3] * 5), captures([3]), captures([2] * 6)] == [1, 0, 1, 0]


@pytest.mark.parametrize("beams", [1, 2])
def test_finished_rows_leave(captures, beams):
    ends = {"eos_token_id": list(range(3, VOCAB, 3)), "pad_token_id": 2, "max_new_tokens": 9}
    ends |= {"lengths": (3, 7, 5, 2, 6), "num_beams": beams, "early_stopping": beams > 1}
    torch.manual_seed(1)
    assert captures(**ends) > 1
    torch.manual_seed(1)
    assert captures(**ends) == 0


def test_a_cache_that_grew_is_large_enough_for_the_next_call(captures, monkeypatch):
    monkeypatch.setattr(cache, "PAGE", 2)
    monkeypatch.setattr(cache, "_STATIC_STEPS", 3)
    assert captures(max_new_tokens=14) > 1
    assert captures(max_new_tokens=14) == 0


def test_a_change_of_the_weights_drops_the_graphs(captures, model, there):
    captures()
    with torch.no_grad():
        for each in (model, there):
            each.model.layers[0].mlp.up_proj.weight.neg_()
    assert [captures(), captures()] == [1, 0]


def test_memory_from_inference_mode_is_not_used_outside_it(captures, device):
    if device.type != "cuda":
        pytest.skip("the pretend device has no inference mode")
    with torch.inference_mode():
        assert captures() == 1
    assert [captures(), captures()] == [1, 0]


def test_a_cache_too_large_to_keep_is_freed(captures, monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (1000, 1000))
    assert [captures(), captures()] == [1, 1]


def test_a_call_within_a_call_has_its_own_memory(captures, model, there, device):
    captures()

    def interrupt(ids, scores):
        assert ids.shape[1] != 9 or captures() == 1
        return scores

    inputs = prompts(model, (3, 7, 5))
    on_device = {name: x.to(device) for name, x in inputs.items()}
    ours = there.generate(**on_device, **ENDLESS, logits_processor=[interrupt])
    assert_close(ours.cpu(), model.generate(**inputs, **ENDLESS))
    assert captures() == 0


@pytest.mark.parametrize("trainable", ["last-block", "lora"])
def test_rollouts_keep_their_graphs_and_follow_the_weights(device, counted, trainable):
    seeds, found = torch.arange(8).view(4, 2), []
    for where in ("cpu", device):
        with tiny.policy(moved(tiny.model("llama"), where), trainable=trainable) as policy:
            with policy.as_reference():
                policy.roll_out(tiny.PROMPTS, seeds)
            policy.roll_out(tiny.PROMPTS, seeds)
            with counted() as tally, torch.no_grad():
                for master in policy.weights.masters.values():
                    master += 1e-3
                found.append(policy.roll_out(tiny.PROMPTS, seeds))
    assert tally.replays and not tally.captured
    assert found[0].completion_ids == found[1].completion_ids
    assert_close(found[0].kl_estimates, found[1].kl_estimates, atol=1e-3, rtol=0)
