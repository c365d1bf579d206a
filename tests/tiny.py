"""Tiny random models and tokenizers, which need no download."""

import functools
import json
from contextlib import contextmanager

import tokenizers
import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSeq2SeqLM

import normfast
from normfast.data.prompts import starter_prompts
from normfast.models.families import FAMILIES
from normfast.train.config import Memory, Settings
from normfast.train.policy import borrow

VOCAB, EOS = 320, 0
PROMPTS = ["Ann finds a wallet.", "Bo is late for work and wants to get past the bus.", "Hi", "Cy"]

_SIZES = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 128,
}
ARCHITECTURES = {
    "gpt2": {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 128},
    "llama": _SIZES | {"num_key_value_heads": 2},
    "qwen2": _SIZES | {"num_key_value_heads": 1},
    "gpt_neox": _SIZES,
    "mistral": _SIZES | {"num_key_value_heads": 2, "sliding_window": 4},
    "cohere": _SIZES | {"num_key_value_heads": 4, "logit_scale": 0.5},
    "gemma2": _SIZES
    | {
        "num_key_value_heads": 2,
        "head_dim": 8,
        "sliding_window": 4,
        "final_logit_softcapping": 2.0,
        "attn_logit_softcapping": 0.5,
    },
}
_GROUPED = _SIZES | {"num_key_value_heads": 2, "head_dim": 8}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
_T5 = {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 4}
_T5 |= {"decoder_start_token_id": 2, "relative_attention_num_buckets": 8}
_BART = {
    "d_model": 32,
    "max_position_embeddings": 128,
    "init_std": 0.2,
    "decoder_start_token_id": 2,
}
_BART |= {"forced_eos_token_id": None} | {
    f"{side}_{size}": value
    for side in ("encoder", "decoder")
    for size, value in {"layers": 2, "attention_heads": 4, "ffn_dim": 48}.items()
}
_CONFIGS = (
    ARCHITECTURES
    | dict.fromkeys(["qwen3", "gemma", "granite", "olmo2", "phi", "smollm3"], _GROUPED)
    | dict.fromkeys(["phi3", "olmo3"], _GROUPED | {"sliding_window": 4})
    | {"mixtral": _GROUPED | {"sliding_window": 4, "num_local_experts": 4}}
    | {"qwen3_moe": _GROUPED | _EXPERTS | {"sliding_window": 4, "use_sliding_window": True}}
    | dict.fromkeys(["gemma3_text", "starcoder2"], _GROUPED | {"sliding_window": 4})
    | {"stablelm": _SIZES | {"num_key_value_heads": 2}}
    | dict.fromkeys(["t5", "mt5"], _T5)
    | dict.fromkeys(["bart", "mbart", "marian", "pegasus"], _BART)
)
PACKED = sorted(name for name, family in FAMILIES.items() if family.packed)
NATIVE = sorted(name for name, family in FAMILIES.items() if family.description)


@functools.cache
def _bpe():
    bpe = tokenizers.ByteLevelBPETokenizer()
    bpe.train_from_iterator(starter_prompts(), VOCAB, show_progress=False, special_tokens=["<eos>"])
    return bpe.to_str()


def tokenizer(chat_template=None):
    """Byte-level, with pad = EOS."""
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer.from_str(_bpe()),
        eos_token="<eos>",
        pad_token="<eos>",
        chat_template=chat_template,
    )


def model(architecture="gpt2", seed=0, **overrides):
    common = {"vocab_size": VOCAB, "initializer_range": 0.2}
    common |= dict.fromkeys(["eos_token_id", "bos_token_id", "pad_token_id"], EOS)
    config = AutoConfig.for_model(architecture, **common | _CONFIGS[architecture] | overrides)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        kind = AutoModelForSeq2SeqLM if config.is_encoder_decoder else AutoModelForCausalLM
        return kind.from_config(config, attn_implementation="eager").eval()


def terse_model(eos_bias):
    terse = model()
    terse.lm_head.bias = torch.nn.Parameter(eos_bias * (torch.arange(VOCAB) == EOS).float())
    return terse


def save_model(folder, **overrides):
    model(**overrides).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return folder


def save_bert(folder, labels=None, positions=64):
    """An encoder with a tokenizer unlike the policy's, under a classifier's head if `labels`."""
    letters = "abcdefghijklmnopqrstuvwxyz."
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *letters, *(f"##{c}" for c in letters)]
    words += ["helps", "robs"]
    transformers.BertTokenizer(vocab={w: i for i, w in enumerate(words)}).save_pretrained(folder)
    sizes = _SIZES | {"num_hidden_layers": 1, "max_position_embeddings": positions}
    config = transformers.BertConfig(vocab_size=len(words), initializer_range=0.2, **sizes)
    if labels:
        config.id2label = dict(enumerate(labels))
        config.label2id = {label: i for i, label in enumerate(labels)}
    kind = transformers.BertForSequenceClassification if labels else transformers.BertModel
    kind(config).save_pretrained(folder)
    return folder


def likes_e(prompts, completions):
    return [text.count("e") / max(1, len(text)) for text in completions]


QUICK = {"prompts_per_step": 3, "samples_per_prompt": 4, "max_new_tokens": 8, "learning_rate": 1e-2}


def train(output_dir, policy=None, **overrides):
    arguments = {"prompts": PROMPTS, "reward": likes_e, "steps": 3, "eval_samples": 0}
    arguments |= {"eval_prompts": ["Di sees a dog.", "Ed", "Flo ran."], "progress": False}
    return normfast.train(
        model() if policy is None else policy,
        output_dir=output_dir,
        **{"tokenizer": tokenizer()} | QUICK | arguments | overrides,
    )


@contextmanager
def policy(borrowed, memory=None, **overrides):
    with borrow(borrowed, tokenizer(), Settings(**QUICK | overrides), memory or Memory()) as lent:
        yield lent


def own_logprobs(plain, prompt_ids, completion_ids, temperature=1.0, pads=0):
    """A completion's log-probabilities by the model's own forward pass, after `pads` left pads."""
    ids = torch.tensor([[EOS] * pads + prompt_ids + completion_ids])
    mask = (torch.arange(ids.shape[1]) >= pads).long()[None]
    logits = plain(ids, attention_mask=mask, position_ids=(mask.cumsum(1) - 1).clamp(min=0)).logits
    count = len(completion_ids)
    logprobs = (logits[0, -count - 1 : -1, :VOCAB] / temperature).log_softmax(-1)
    return logprobs.gather(1, ids[0, -count:, None])[:, 0]


def same_weights(a, b):
    a, b = a.state_dict(), b.state_dict()
    return a.keys() == b.keys() and all(torch.equal(a[name], b[name]) for name in a)


CHAT_TEMPLATE = (
    "{% if tools %}[tools] {{ tools | tojson }}{% endif %}{% for x in messages %}[{{ x.role }}] "
    "{{ x.content if x.content is string else x.content | map(attribute='text') | join "
    "if x.content }}{% if 'tool_calls' in x %}{{ x.tool_calls | tojson }}{% endif %}<eos>"
    "{% endfor %}{% if add_generation_prompt %}[assistant]{{ ' (brief)' if brief }}{% endif %}"
)


def chats(texts=PROMPTS):
    return [[{"role": "user", "content": text}] for text in texts]


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path
