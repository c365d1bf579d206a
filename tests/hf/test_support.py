import inspect
import warnings
from functools import partial

import pytest
import torch
import transformers
from peft import LoraConfig, PromptTuningConfig, get_peft_model
from torch.testing import assert_close

import normfast
from normfast.generation.generate import FallbackWarning
from tests import tiny

IDS = torch.tensor([[5, 6, 7], [8, 9, 10]])


def mamba():
    config = transformers.MambaConfig(vocab_size=tiny.VOCAB, hidden_size=16, num_hidden_layers=2)
    return transformers.MambaForCausalLM(config).eval()


def subclassed():
    class Mine(transformers.GPT2LMHeadModel):
        pass

    return Mine(tiny.model().config).eval()


def wrapped_block():
    model = tiny.model()
    model.transformer.h[0].forward = model.transformer.h[0].forward
    return model


def prompt_tuned():
    config = PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    return get_peft_model(tiny.model("llama"), config).eval()


def with_lora():
    config = LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj"], init_lora_weights=False)
    return get_peft_model(tiny.model("llama"), config).eval()


GENERAL = {
    "mamba": (mamba, {}),
    "Mine": (subclassed, {}),
    "float64": (lambda: tiny.model().double(), {}),
    "transformer.h.0": (wrapped_block, {}),
    "train mode": (lambda: tiny.model().train(), {}),
    "prompt tuning": (prompt_tuned, {}),
    "q_proj has a hook": (with_lora, {"adapter_names": ["default", "__base__"]}),
    "sliding window": (
        partial(tiny.model, "mistral"),
        {"attention_mask": torch.tensor([[1, 1, 0], [1, 0, 1]])},
    ),
    "position_ids": (tiny.model, {"position_ids": IDS}),
    "token_type_ids": (tiny.model, {"token_type_ids": IDS}),
}
HANDED_OVER = {
    "output_hidden_states": {"output_hidden_states": True},
    "output_attentions": {"output_attentions": True},
}


@pytest.mark.parametrize("reason", GENERAL)
@pytest.mark.parametrize("beams", [1, 2])
def test_it_runs_the_general_way_and_says_why(reason, beams):
    make, extra = GENERAL[reason]
    model, arguments = make(), {"input_ids": IDS, "max_new_tokens": 4, "num_beams": beams} | extra
    explanation = normfast.explain(model, **arguments)
    assert explanation.way == "general" and reason in str(explanation)
    torch.manual_seed(0)
    ours = normfast.generate(model, **arguments)
    torch.manual_seed(0)
    assert_close(ours, model.generate(**arguments))


@pytest.mark.parametrize("reason", HANDED_OVER)
@pytest.mark.parametrize("patched", [False, True])
def test_it_is_handed_over_with_one_warning_at_the_callers_line(reason, patched):
    model, arguments = tiny.model(), {"input_ids": IDS, "max_new_tokens": 4} | HANDED_OVER[reason]
    explanation, expected = normfast.explain(model, **arguments), model.generate(**arguments)
    assert explanation.way == "transformers" and reason in explanation.reasons[0]
    generate = normfast.patch(model).generate if patched else partial(normfast.generate, model)
    with pytest.warns(FallbackWarning, match=reason) as caught:
        ours, line = generate(**arguments), inspect.currentframe().f_lineno
    places = [(x.filename, x.lineno) for x in caught if x.category is FallbackWarning]
    assert places == [(__file__, line)]
    assert_close(ours, expected)


@pytest.mark.parametrize("how", ["given", "ZeRO-3"])
def test_steps_that_processes_must_make_together_are_transformers(monkeypatch, how):
    model = tiny.model()
    if how == "ZeRO-3":
        monkeypatch.setattr(
            transformers.generation.utils, "is_deepspeed_zero3_enabled", lambda: True
        )
        monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
        monkeypatch.setattr(torch.distributed, "get_world_size", lambda *_: 2)
    explanation = normfast.explain(model, **({"synced_gpus": True} if how == "given" else {}))
    assert explanation.way == "transformers" and "synced_gpus" in explanation.reasons[0]
    assert normfast.explain(model, synced_gpus=False).way == "native"


@pytest.mark.parametrize(
    "bad",
    [
        {"no_such_argument": 1},
        {"max_new_tokens": 0},
        {"do_sample": True, "temperature": 0.0},
        {"do_sample": True, "top_p": -0.5},
        {"do_sample": True, "top_k": -1},
        {"num_return_sequences": 2},
        {"num_beams": 2, "num_return_sequences": 3},
        {"num_beams": 2, "streamer": transformers.TextStreamer(None)},
        {"num_beams": 2, "low_memory": True},
        {"early_stopping": "sometimes"},
        {"stop_strings": ["a"]},
        {"penalty_alpha": 0.5, "top_k": 4},
        {"inputs": IDS},
    ],
    ids=lambda bad: ",".join(bad),
)
def test_an_invalid_argument_gets_transformers_error(bad):
    model, arguments = tiny.model(), {"max_new_tokens": 2} | bad
    with pytest.raises((ValueError, TypeError)) as theirs:
        model.generate(IDS, **arguments)
    with pytest.raises(theirs.type) as ours, warnings.catch_warnings(action="ignore"):
        normfast.generate(model, IDS, **arguments)
    assert str(ours.value) == str(theirs.value)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"seeds": [1, 2]}, "needs do_sample=True"),
        ({"do_sample": True, "top_p": [0.5] * 3}, "top_p must have 2 values"),
        ({"do_sample": True, "top_p": [0.5, 2]}, "top_p must be between 0 and 1"),
        ({"do_sample": True, "seeds": [1, 2], "output_attentions": True}, "but output_attentions"),
    ],
)
def test_values_for_each_row_are_never_ignored(arguments, message):
    with pytest.raises(ValueError, match=message):
        normfast.generate(tiny.model(), IDS, max_new_tokens=2, **arguments)
