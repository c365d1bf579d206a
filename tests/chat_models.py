"""Tiny tokenizers under the real chat templates that TRL installs, and models that say a script."""

import importlib.util
from pathlib import Path

import torch
import transformers

from tests import tiny

TEMPLATES = Path(importlib.util.find_spec("trl").origin).with_name("chat_templates")
_SPECIAL = {
    "qwen3": ["<|im_start|>", "<|im_end|>"],
    "gemma4": ["<|turn>", "<turn|>", "<|channel>", "<channel|>"],
    "gptoss": ["<|start|>", "<|return|>", "<|channel|>", "<|message|>", "<|end|>"],
    "mistral_medium_3_5": ["[INST]", "</s>", "[THINK]", "[/THINK]"],
    "deepseek_r1_distill": ["<｜Assistant｜>", "<｜end▁of▁sentence｜>"],
}


def template(name):
    return (TEMPLATES / f"{name}.jinja").read_text(encoding="utf-8")


def tokenizer(name, parses=False):
    """A family's second special token ends a turn. `parses` adds TRL's response template."""
    made = tiny.tokenizer(template(name))
    made.bos_token = "<eos>"
    if special := next((x for family, x in _SPECIAL.items() if name.startswith(family)), None):
        made.add_special_tokens({"extra_special_tokens": special, "eos_token": special[1]})
    if parses:
        from trl.chat_template_utils import add_response_schema

        add_response_schema(made)
    return made


def sentencepiece(name):
    pieces = ["<unk>", "<s>", "</s>", "▁", *map(chr, range(33, 127)), "\n", "▁a"]
    made = transformers.LlamaTokenizer({x: i for i, x in enumerate(pieces)}, [("▁", "a")])
    made.chat_template = template(name)
    return made


def scripted(tokenizer, prompt, reply, positions=2600, **arguments):
    """A GPT-2 that writes `reply` and an EOS after the chat `prompt`, or any of as many tokens.

    Its blocks add nothing, and each position's embedding names the next token.
    """
    begun = prompt[-1]["role"] == "assistant"
    start = tokenizer.apply_chat_template(
        prompt, add_generation_prompt=not begun, continue_final_message=begun, **arguments
    )["input_ids"]
    ids = [*tokenizer.encode(reply, add_special_tokens=False), tokenizer.eos_token_id]
    known, eos = list(dict.fromkeys(ids)), tokenizer.eos_token_id
    sizes = {"vocab_size": len(tokenizer), "n_embd": 64, "n_positions": positions}
    model = tiny.model(**sizes, tie_word_embeddings=False, eos_token_id=eos, pad_token_id=eos)
    script = torch.full([positions], known.index(eos))
    script[len(start) - 1 :][: len(ids)] = torch.tensor(list(map(known.index, ids)))
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.zero_()
        model.transformer.ln_f.weight.fill_(1)
        model.transformer.wpe.weight.copy_(torch.eye(64)[script])
        model.lm_head.weight[known] = 10 * torch.eye(64)[: len(known)]
    return model


def save(folder, tokenizer, *arguments, **options):
    scripted(tokenizer, *arguments, **options).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder
