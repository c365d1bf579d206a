"""The settings of `make run` on SmolLM2-360M-Instruct, and its memory against `sizing.py`.

    MALLOC_MMAP_THRESHOLD_=65536 python bench/larger_run.py OUTPUT_DIR [STEPS]

docs/scaling.md has the results.
"""

import sys
import tomllib
from pathlib import Path
from statistics import fmean

from sizing import SAMPLES, Run, Shape, peak_bytes, resident
from transformers import AutoTokenizer

import normfast
from normfast.data.written_tables import requests

MODEL, SHAPE = "HuggingFaceTB/SmolLM2-360M-Instruct", Shape(32, 960, 2560, 320, 49_152)
RECIPE = Path(__file__).parents[1] / "recipes/chat.toml"


def expected_bytes(chats: list[object], rows: int, new: int) -> float:
    """Return the formula's peak for a tied head, and the fp32 model that stays on the host."""
    tokens = AutoTokenizer.from_pretrained(MODEL).apply_chat_template(
        chats, add_generation_prompt=True
    )
    prompt = round(fmean(map(len, tokens["input_ids"])))
    run = Run("lora", recompute=False, micro_batch_size=rows, rows=rows, prompt=prompt, new=new)
    layers, h, i, k, vocab = SHAPE
    parameters = layers * (2 * h * (h + k) + 3 * h * i) + vocab * h
    return peak_bytes(SHAPE, run, chunk_logits=1 << 24) - 2 * vocab * h + 4 * parameters


if __name__ == "__main__":
    settings = tomllib.loads(RECIPE.read_text(encoding="utf-8"))["stage"][-1]
    del settings["run"], settings["into"]
    prompts, judge = requests("train"), normfast.ClassifierReward("norms")
    judge(completions=["The judge is in memory before the run."])
    libraries = resident("VmRSS")
    rows = SAMPLES * settings["prompts_per_step"]
    expected = expected_bytes([x["prompt"] for x in prompts], rows, settings["max_new_tokens"])

    def watch(record: dict[str, float]) -> None:
        if record["step"] == 1:  # forget the set-up
            Path("/proc/self/clear_refs").write_text("5")
        elif record["step"] == 2:
            found = resident("VmHWM") - libraries
            print(f"{found >> 20} MiB, {found / expected:.2f}× the formula's", flush=True)

    settings |= {
        "model": MODEL,
        "prompts": prompts,
        "eval_prompts": requests("held_out"),
        "stop": None,
        "eval_samples": 1,
        "micro_batch_size": rows,
        "steps": int((sys.argv[2:] or [settings["steps"]])[0]),
    }
    result = normfast.train(reward=judge, output_dir=sys.argv[1], callback=watch, **settings)
    print(result.report["verdict"]["summary"])
