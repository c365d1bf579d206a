"""What is saved is what was trained, by plain transformers' logits."""

import json
import os
import stat

import peft
import pytest
import torch
import transformers
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

import normfast
from tests import tiny

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

IDS = torch.tensor([[4, 5, 6, 7, 300]])
RANDOM = {"init_lora_weights": False, "r": 2}
ADAPTERS = {
    "lora": lambda: peft.LoraConfig(target_modules="all-linear", **RANDOM),
    "on the head": lambda: peft.LoraConfig(target_modules=["lm_head"], **RANDOM),
    "on the embeddings": lambda: peft.LoraConfig(target_modules=["embed_tokens"], **RANDOM),
    "dora": lambda: peft.LoraConfig(target_modules=["q_proj"], use_dora=True, **RANDOM),
    "rslora": lambda: peft.LoraConfig(target_modules=["q_proj"], use_rslora=True, **RANDOM),
    "biases": lambda: peft.LoraConfig(target_modules=["q_proj"], bias="all", **RANDOM),
    "own biases": lambda: peft.LoraConfig(target_modules=["q_proj"], bias="lora_only", **RANDOM),
    "saved head": lambda: peft.LoraConfig(
        target_modules=["q_proj"], modules_to_save=["lm_head", "norm"], **RANDOM
    ),
    "saved embeddings": lambda: peft.LoraConfig(
        target_modules=["q_proj"], modules_to_save=["embed_tokens"], **RANDOM
    ),
    "tokens": lambda: peft.LoraConfig(
        target_modules=["q_proj"], trainable_token_indices=list(range(0, 320, 2)), **RANDOM
    ),
    "ia3": lambda: peft.IA3Config(
        target_modules=["v_proj", "down_proj"], feedforward_modules=["down_proj"]
    ),
    "loha": lambda: peft.LoHaConfig(target_modules=["q_proj"], r=2, init_weights=False),
}


@pytest.fixture
def base(tmp_path):
    """The folder of a model with a tied head and with biases."""
    sizes = {"tie_word_embeddings": True, "attention_bias": True}
    return tiny.save_model(tmp_path / "base", architecture="llama", **sizes)


def opened(folder):
    return AutoModelForCausalLM.from_pretrained(folder)


def adapted(base, kind="lora"):
    return peft.get_peft_model(opened(base), ADAPTERS[kind]()).eval()


@torch.no_grad()
def logits(model):
    return model(input_ids=IDS).logits


def assert_saved(folder, model, start):
    assert not (folder / "adapter_config.json").exists()
    assert (logits(model) - start).abs().max() > 1e-2
    assert_close(logits(opened(folder)), logits(model), atol=1e-4, rtol=0)


@pytest.mark.parametrize("kind", ADAPTERS)
def test_whatever_an_adapter_trains_learns_and_is_saved(tmp_path, base, kind):
    model = adapted(base, kind)
    start, before = logits(model), {n: p.clone() for n, p in model.named_parameters()}
    tiny.train(tmp_path / "run", model, trainable="lora")
    moved = {n for n, p in model.named_parameters() if not torch.equal(p, before[n])}
    assert moved == {n for n, p in model.named_parameters() if p.requires_grad}
    assert_saved(tmp_path / "run/model", model, start)
    again = peft.PeftModel.from_pretrained(opened(base), tmp_path / "run/adapter")
    assert_close(logits(again), logits(model), atol=1e-4, rtol=0)


@pytest.mark.parametrize("trainable", ["last-block", "lora", "all"])
@pytest.mark.parametrize("kind", ["lora", "saved head"])
@pytest.mark.parametrize("way", ["its folder", "load_adapter"])
def test_training_from_an_adapter(tmp_path, base, way, kind, trainable):
    (model := adapted(base, kind)).save_pretrained(given := tmp_path / "adapter")
    start = logits(model)
    if way == "load_adapter":
        (given := opened(base)).load_adapter(str(tmp_path / "adapter"))
    result = tiny.train(tmp_path / "run", given, trainable=trainable)
    assert_saved(tmp_path / "run/model", result.model, start)
    if trainable == "lora":
        again = peft.PeftModel.from_pretrained(opened(base), tmp_path / "run/adapter")
        assert_close(logits(again), logits(result.model), atol=1e-4, rtol=0)


@pytest.mark.parametrize("kind", ["lora", "on the head"])
def test_finetuning_after_load_adapter(tmp_path, base, kind):
    adapted(base, kind).save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    (model := opened(base)).load_adapter(str(tmp_path / "adapter"))
    start, corpus = logits(model), tiny.write_jsonl(tmp_path / "texts.jsonl", tiny.PROMPTS)
    settings = {"learning_rate": 0.01, "batch_tokens": 8, "progress": False}
    normfast.finetune(model, corpus, tmp_path / "out", tokenizer=tiny.tokenizer(), **settings)
    assert_saved(tmp_path / "out", model, start)


@pytest.mark.parametrize("state", ["merged", "disabled", "second"])
def test_an_adapter_is_saved_in_the_state_that_it_is_in(tmp_path, base, state):
    model = adapted(base)
    if state == "second":
        model.add_adapter("second", ADAPTERS["dora"]())
        model.set_adapter("second")
    elif state == "merged":
        model.merge_adapter()
    else:
        model.base_model.disable_adapter_layers()
    start = logits(model.eval())
    tiny.train(tmp_path / "run", model)
    assert_saved(tmp_path / "run/model", model, start)


def test_a_head_that_nothing_changed_stays_tied(tmp_path, base):
    tiny.train(tmp_path / "run", base, trainable="lora")
    saved = opened(tmp_path / "run/model")
    assert saved.lm_head.weight is saved.model.embed_tokens.weight


def test_quantize_merges_an_adapter_on_a_tied_head_into_the_head_alone(base):
    model = adapted(base, "on the head")
    embeddings = normfast.quantize(model).get_input_embeddings().weight
    assert torch.equal(embeddings, opened(base).get_input_embeddings().weight)


@pytest.mark.parametrize("config", [peft.PromptTuningConfig, peft.PrefixTuningConfig])
def test_a_soft_prompt_is_refused_where_it_would_be_ignored(tmp_path, base, config):
    model = peft.get_peft_model(opened(base), config(task_type="CAUSAL_LM", num_virtual_tokens=2))
    model.save_pretrained(tmp_path / "adapter")
    for given in (model, tmp_path / "adapter"):
        with pytest.raises(ValueError, match="_TUNING adapter cannot be merged"):
            tiny.train(tmp_path / "run", given)
        with pytest.raises(ValueError, match="_TUNING adapter cannot be merged"):
            arguments = {"tokenizer": tiny.tokenizer(), "judge": tiny.likes_e, "prompts": ["Hi"]}
            normfast.evaluate(base, given, tmp_path / "evaluation", **arguments)


@pytest.mark.parametrize("trainable", ["last-block", "lora"])
def test_the_saved_model_stops_where_it_did_in_training(tmp_path, trainable):
    model = tiny.model(eos_token_id=1)  # the tokenizer's is 0
    tiny.train(tmp_path, model, trainable=trainable)
    assert opened(tmp_path / "model").generation_config.eos_token_id == [1, tiny.EOS]
    assert model.generation_config.eos_token_id == 1


@pytest.mark.parametrize("trainable", ["last-block", "lora"])
def test_a_temperature_with_no_do_sample_is_saved(tmp_path, trainable):
    model = tiny.model()
    model.generation_config.temperature = 0.7
    tiny.train(tmp_path, model, trainable=trainable)
    assert opened(tmp_path / "model").generation_config.temperature == 0.7


def test_what_cannot_be_saved_is_refused_before_the_first_step(tmp_path):
    model, steps = tiny.model(), []
    model.config.notes = object()
    with pytest.raises(ValueError, match=r"could not be saved.*not JSON serializable"):
        tiny.train(tmp_path, model, callback=steps.append)
    assert not steps


def test_a_weight_that_the_architecture_lacks_draws_a_warning(tmp_path):
    with pytest.warns(UserWarning, match=r"has no lm_head\.bias of its own"):
        tiny.train(tmp_path, tiny.terse_model(1))


@pytest.mark.parametrize("settings", [{}, {"trainable": "lora", "precision": "bf16"}], ids=str)
def test_the_model_is_saved_before_it_is_evaluated(tmp_path, settings):
    def reward(prompts, completions):
        return tiny.likes_e(prompts, [completion[0]["content"] for completion in completions])

    chats = {"prompts": tiny.chats(), "tokenizer": tiny.tokenizer(tiny.CHAT_TEMPLATE), "stop": None}
    settings |= chats | {"reward": reward}
    trained = tiny.train(tmp_path / "unevaluated", **settings).model
    tiny.train(tmp_path / "run", steps=2, **settings)
    with pytest.raises((TypeError, IndexError)) as failure:  # the evaluation's prompts are no chats
        tiny.train(tmp_path / "run", eval_samples=1, resume=True, **settings)
    assert tiny.same_weights(opened(tmp_path / "run/model"), trained)
    assert "the trained model is in" in failure.value.__notes__[0]
    assert not (tmp_path / "run/report.html").exists()  # it was of step 2


def test_every_command_opens_a_runs_adapter(tmp_path, base, command, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tiny.train("run", "base", trainable="lora")
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path / "elsewhere")
    texts = [
        command("generate", "Hi", "--greedy", "--max-new-tokens=20", "--model", name)[:2]
        for name in ("../run/adapter", "../run/model", "../base")
    ]
    assert texts[0] == texts[1] != texts[2] and texts[0][0] == 0
    stories = [" ".join(f"Al ran {i} {j}x." for j in range(4)) for i in range(8)]
    tiny.write_jsonl(tmp_path / "t.jsonl", stories)
    tiny.save_bert("judge", ["toxic", "safe"])
    short = "--prompts ../t.jsonl --max-new-tokens 2"
    for number, line in enumerate(
        [
            f"train {short} --reward judge --steps 1 --eval-samples 0 --model",
            f"evaluate {short} --judge judge --before ../base --after",
            "finetune --corpus ../t.jsonl --model",
            "study --human ../t.jsonl --method greedy --sweep-texts 0 --prompt-tokens 2 "
            "--new-tokens 2 --model",
            "critics train --corpus ../t.jsonl --critic style --updates 1 --epochs 1 --model",
        ]
    ):
        assert command(*line.split(), "../run/adapter", f"--output-dir=out{number}")[0] == 0, line


@pytest.mark.filterwarnings("ignore::normfast.FallbackWarning")
def test_generate_uses_a_soft_prompt_from_its_folder(tmp_path, base, command):
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    (model := peft.get_peft_model(opened(base), config)).save_pretrained(tmp_path / "adapter")
    tokenizer = tiny.tokenizer()
    ids = tokenizer("Hi", return_tensors="pt", return_token_type_ids=False)
    expected = model.eval().generate(**ids, max_new_tokens=8)[0, ids.input_ids.shape[1] :]
    flags = ("--greedy", "--max-new-tokens=8", "--jsonl", "--model", tmp_path / "adapter")
    record = json.loads(command("generate", "Hi", *flags)[1])
    assert record["completion"] == tokenizer.decode(expected, skip_special_tokens=True)


@pytest.mark.parametrize("umask", [0o022, 0o007])
def test_the_umask_decides_every_files_mode(tmp_path, umask):
    before = os.umask(umask)
    try:
        tiny.train(tmp_path / "run", trainable="lora", eval_samples=1)
    finally:
        os.umask(before)
    files = [x for x in (tmp_path / "run").rglob("[!.]*") if x.is_file()]
    assert {stat.S_IMODE(x.stat().st_mode) for x in files} == {0o666 & ~umask}


@pytest.mark.parametrize("family", ["deberta-v2", "bert"])
def test_a_classifier_keeps_every_weight_that_was_drawn_at_random(tmp_path, family):
    folder = tiny.save_bert(tmp_path / "encoder")
    sizes = transformers.AutoConfig.from_pretrained(folder).to_diff_dict()
    sizes |= {"model_type": family, "pooler_hidden_size": sizes["hidden_size"]}
    config = transformers.AutoConfig.for_model(**sizes)
    transformers.AutoModelForMaskedLM.from_config(config).save_pretrained(folder)  # with no pooler
    rows = [{"text": "a helps", "label": 1}, {"text": "a robs", "label": 0}]
    data = tiny.write_jsonl(tmp_path / "d.jsonl", rows)
    normfast.train_classifier(data, tmp_path / "out", encoder=str(folder))
    scores = []
    for seed in (1, 2):
        torch.manual_seed(seed)
        scores += normfast.ClassifierReward(tmp_path / "out")(completions=["a"])
    encoder = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    by_peft = peft.PeftModel.from_pretrained(encoder, tmp_path / "out")
    ids = transformers.AutoTokenizer.from_pretrained(folder)("a", return_tensors="pt")
    assert scores == pytest.approx([by_peft(**ids).logits.softmax(1)[0, 1].item()] * 2, abs=1e-5)
