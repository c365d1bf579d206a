"""A device's peak memory in training: the formula, the docs' table, and a check against real runs.

python bench/sizing.py table|check
"""

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

RANK, SAMPLES = 16, 4


class Shape(NamedTuple):
    """A Llama whose head is not tied to its embeddings."""

    layers: int
    hidden: int
    inner: int
    keys: int  # the width of a token's keys
    vocab: int


class Run(NamedTuple):
    trainable: str
    precision: str = "bf16"
    shards: int = 1  # processes under FSDP
    recompute: bool = True
    micro_batch_size: int = 16
    rows: int = 64  # completions in each process
    prompt: int = 128
    new: int = 128


def peak_bytes(shape: Shape, run: Run, chunk_logits: int = 1 << 28) -> float:
    (layers, h, i, k, vocab), b = shape, 4 if run.precision == "fp32" else 2
    block, ends = 2 * h * (h + k) + 3 * h * i, 2 * vocab * h
    adapter = layers * RANK * (9 * h + 2 * k + 3 * i)
    in_blocks = {"last-block": block, "lora": adapter, "all": layers * block}[run.trainable]
    trained = in_blocks / run.shards + ends * (run.trainable == "all")
    whole_blocks = 2 * block * (run.shards > 1)  # FSDP gathers the next while one is at work
    state = b * (ends + layers * block / run.shards + whole_blocks) + (24 - 2 * b) * trained

    each = run.prompt / SAMPLES + run.new  # a prompt is read once for all its samples
    cache = b * run.rows * each * layers * 2 * k
    tokens, cells = (run.micro_batch_size * n for n in (each, run.prompt + run.new))
    one = tokens * (8 * h + b * (3 * h + 4 * i)) + b * cells * 2 * (h + k)
    depth = 1 if run.trainable == "last-block" else layers
    kept = depth * b * tokens * h + one if run.recompute else depth * one
    head = b * min(chunk_logits, tokens * vocab) + 8 * vocab * h * (run.trainable == "all")
    return state + max(cache, kept + one + head)


SHAPES = {
    "0.16B": Shape(30, 576, 1536, 192, 49_152),
    "1.5B": Shape(16, 2048, 8192, 512, 128_256),
    "3.6B": Shape(28, 3072, 8192, 1024, 128_256),
    "8B": Shape(32, 4096, 14_336, 1024, 128_256),
}
SMALL = Shape(12, 512, 1536, 128, 16_384)
SHORT = {"rows": 16, "prompt": 32, "new": 48}
CHECKED = [
    Run("last-block", "fp32", recompute=False, **SHORT),
    Run("lora", "fp32", recompute=False, **SHORT),
    Run("lora", micro_batch_size=8, **SHORT),
    Run("all", "fp32", recompute=False, **SHORT),
    Run("all", micro_batch_size=8, **SHORT),
    Run("all", shards=2, micro_batch_size=8, **SHORT),
]


def table() -> None:
    runs = [Run("last-block"), Run("lora"), Run("lora", shards=8), Run("all"), Run("all", shards=8)]
    for name, shape in SHAPES.items():
        print(f"| {name} |", *(f"{peak_bytes(shape, run) / 2**30:.0f} |" for run in runs))


def resident(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def measure(run: Run, folder: str) -> None:
    """Print the second step's peak, less the libraries and whatever would not be on a GPU."""
    import tokenizers
    import torch
    import transformers as hf

    import normfast

    def train(shape: Shape, output: str, **listeners: object) -> None:
        torch.manual_seed(0)
        config = hf.LlamaConfig(
            num_hidden_layers=shape.layers,
            hidden_size=shape.hidden,
            intermediate_size=shape.inner,
            num_attention_heads=shape.hidden // 64,
            num_key_value_heads=shape.keys // 64,
            vocab_size=shape.vocab,
            eos_token_id=None,
        )
        model = hf.LlamaForCausalLM(config)
        on_host[0] = 4 * model.num_parameters() * (run.precision != "fp32")
        normfast.train(
            model,
            tokenizer=tokenizer,
            prompts=[" ".join(str(i + j) for j in range(run.prompt)) for i in range(64)],
            reward=lambda prompts, completions: [len(text) for text in completions],
            trainable=run.trainable,
            precision=run.precision,
            fsdp=run.shards > 1,
            gradient_checkpointing=run.recompute,
            micro_batch_size=run.micro_batch_size,
            prompts_per_step=run.shards * run.rows // SAMPLES,
            max_new_tokens=run.new,
            stop=None,
            steps=3,
            eval_samples=0,
            output_dir=Path(folder, output),
            progress=False,
            device="cpu",
            **listeners,
        )

    def watch(record: dict[str, float]) -> None:
        if record["step"] == 1:  # forget the set-up and the first checkpoint
            Path("/proc/self/clear_refs").write_text("5")
        elif record["step"] == 2:
            print(resident("VmHWM") - libraries - on_host[0])

    words = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({str(i): i for i in range(SMALL.vocab)}, "0")
    )
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer, on_host = hf.PreTrainedTokenizerFast(tokenizer_object=words), [0]
    train(Shape(2, 64, 64, 64, SMALL.vocab), "warm-up")
    libraries = resident("VmRSS")
    train(SMALL, "run", callback=watch)


def check() -> None:
    freed_at_once = os.environ | {"MALLOC_MMAP_THRESHOLD_": "65536"}
    for index, run in enumerate(CHECKED):
        launcher = ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={run.shards}"]
        with tempfile.TemporaryDirectory() as folder:
            command = [sys.executable, *launcher * (run.shards > 1), __file__, str(index), folder]
            found = int(subprocess.check_output(command, env=freed_at_once).split()[-1])
        expected = peak_bytes(SMALL, run, chunk_logits=1 << 24)
        print(f"{run}: {found >> 20} MiB, {found / expected:.2f}× the formula's", flush=True)


if __name__ == "__main__":
    if sys.argv[1].isdigit():
        measure(CHECKED[int(sys.argv[1])], sys.argv[2])
    else:
        {"table": table, "check": check}[sys.argv[1]]()
