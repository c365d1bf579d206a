import copy
import functools
import gc
import inspect
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from peft import LoraConfig, get_peft_model
from torch.testing import assert_close

import normfast
from tests import tiny

IDS = torch.tensor([[5, 6, 7], [8, 9, 10]])
SEARCH = {"max_new_tokens": 8, "num_beams": 2}


def checked(model):
    """The patched model's tokens, which must be those of transformers on its present weights."""
    tokens = model.generate(IDS, **SEARCH)
    assert_close(tokens, type(model).generate(model, IDS, **SEARCH))
    return tokens.tolist()


def is_fast(model):
    try:
        return model.generate(IDS, do_sample=True, seeds=[1, 2], max_new_tokens=1) is not None
    except ValueError:
        return False


def test_patch_and_unpatch_change_nothing_else():
    model = tiny.model()
    attributes = set(vars(model))
    assert normfast.patch(normfast.patch(model)) is model and is_fast(model)
    assert tiny.same_weights(model, tiny.model()) and model.config._attn_implementation == "eager"
    assert normfast.unpatch(normfast.unpatch(model)) is model and not is_fast(model)
    assert set(vars(model)) == attributes


def test_changed_weights_are_used():
    model = normfast.patch(tiny.model())
    seen = [checked(model)]
    model(IDS, labels=IDS).loss.backward()
    torch.optim.SGD(model.parameters(), 1.0).step()
    seen.append(checked(model))
    model.transformer.h[0].mlp.c_proj.weight.data.neg_()
    seen.append(checked(model))
    model.load_state_dict(tiny.model(seed=1).state_dict(), assign=True)
    seen.append(checked(model))
    assert len(set(map(str, seen))) == 4
    assert checked(model.half().float()) and is_fast(model.bfloat16())


@pytest.mark.parametrize("patched", ["inside", "outside", "both"])
def test_a_peft_adapter_is_used_merged_or_not(patched):
    base = tiny.model("llama")
    plain = base.generate(IDS, **SEARCH)
    lora = LoraConfig(task_type="CAUSAL_LM", target_modules=["v_proj"], init_lora_weights=False)
    model = get_peft_model(base, lora).eval()
    adapted = model.generate(IDS, **SEARCH)
    assert adapted.tolist() != plain.tolist()
    for target in {"inside": [base], "outside": [model], "both": [base, model]}[patched]:
        normfast.patch(target)
    assert is_fast(model)
    assert_close(model.generate(IDS, **SEARCH), adapted)
    with model.disable_adapter():
        assert_close(model.generate(IDS, **SEARCH), plain)
    model.merge_adapter()
    assert_close(model.generate(IDS, **SEARCH), adapted)


def test_a_copy_uses_its_own_weights_and_a_saved_model_is_plain(tmp_path):
    model = normfast.patch(tiny.model())
    before, double = checked(model), copy.deepcopy(model)
    double.transformer.h[0].mlp.c_proj.weight.data.neg_()
    assert is_fast(double) and checked(double) != before == checked(model)
    model.save_pretrained(tmp_path)
    saved = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert not is_fast(saved) and checked(saved) == before


def test_a_pipeline_gives_the_same_text():
    model, tokenizer = tiny.model(), tiny.tokenizer()
    pipeline = transformers.pipeline("text-generation", model=model, tokenizer=tokenizer)
    arguments = {"do_sample": False, "batch_size": 2, **SEARCH}
    expected = pipeline(tiny.PROMPTS, **arguments)
    normfast.patch(model)
    assert pipeline(tiny.PROMPTS, **arguments) == expected
    assert pipeline("Ann", seeds=[3], max_new_tokens=8) == pipeline(
        "Ann", seeds=[3], max_new_tokens=8
    )


def test_threads_may_share_a_model():
    model = normfast.patch(tiny.model())
    expected = checked(model)
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(checked, [model] * 12)) == [expected] * 12


def test_inference_mode():
    with torch.inference_mode():
        assert checked(normfast.patch(tiny.model()))


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("architecture", ["llama", "cohere", "lora"])
def test_del_frees_the_weights_at_once(architecture, frozen):
    model = tiny.model("llama" if architecture == "lora" else architecture)
    if architecture == "lora":
        model.add_adapter(LoraConfig())
    gc.collect()
    gc.disable()
    try:
        normfast.patch(model, frozen=frozen).generate(IDS, **SEARCH)
        weights = [weakref.ref(x) for x in model.parameters()]
        del model
        assert not [x for x in weights if x() is not None]
    finally:
        gc.enable()


def test_it_is_a_method_with_transformers_signature_that_keeps_its_model():
    plain, generate = tiny.model(), normfast.patch(tiny.model()).generate
    assert inspect.signature(generate) == inspect.signature(plain.generate)
    assert (generate.__name__, generate.__doc__) == ("generate", plain.generate.__doc__)
    assert is_fast(generate.__self__) and not is_fast(plain)
    assert_close(generate(IDS, **SEARCH), plain.generate(IDS, **SEARCH))


def test_a_shallow_copy_generates_with_its_own_modules():
    model = normfast.patch(tiny.model())
    double = copy.copy(model)
    double._modules = tiny.model(seed=1)._modules
    assert is_fast(double) and checked(double) != checked(model)


def test_a_subclass_may_call_the_generate_of_a_class_that_has_been_patched():
    class Mine(transformers.GPT2LMHeadModel):
        def generate(self, *args, **kwargs):
            return super().generate(*args, **kwargs)[:1]

    model = normfast.patch(Mine(normfast.patch(tiny.model()).config).eval())
    with pytest.warns(normfast.FallbackWarning, match="generate function of its own"):
        assert len(checked(model)) == 1


@pytest.mark.filterwarnings("error::normfast.FallbackWarning")
@pytest.mark.parametrize("kind", ["wraps", "closure", "partial"])
def test_a_decorator_around_it_stays_through_explain_unpatch_and_patch(kind):
    model, calls = normfast.patch(tiny.model()), []
    inner = model.generate

    def counted(generate, *args, **kwargs):
        calls.append(None)
        return generate(*args, **kwargs)

    def closure(*args, **kwargs):
        return counted(inner, *args, **kwargs)

    decorator = functools.partial(counted, inner) if kind == "partial" else closure
    model.generate = functools.wraps(inner)(decorator) if kind == "wraps" else decorator
    assert normfast.explain(model).way == "native" and not calls
    assert normfast.generate(model, IDS, **SEARCH).tolist() == checked(model) and len(calls) == 2
    assert not is_fast(normfast.unpatch(model)) and model.generate is decorator and checked(model)
    assert is_fast(normfast.patch(model)) and model.generate is decorator


def test_a_generate_of_the_models_own_is_called_and_put_back():
    def own(*_, **__):
        return "mine"

    model = normfast.patch(tiny.model())
    model.generate = own
    assert normfast.explain(model).way == "transformers"
    with pytest.warns(normfast.FallbackWarning, match="generate function of its own"):
        assert normfast.patch(model).generate(IDS) == "mine"
    assert normfast.unpatch(model).generate is own
