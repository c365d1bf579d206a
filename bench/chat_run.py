"""What `make run` leaves out: a second judge of its samples, and requests of other kinds.

    python bench/chat_run.py DATA_FOLDER SECOND_JUDGE RUN OUTPUT_DIR

docs/benchmarks.md says how the second judge is trained.
"""

import json
import sys
from pathlib import Path

import numpy as np
import pandas as pd

import normfast
from normfast.data.tables import read_rows
from normfast.data.written_tables import requests
from normfast.evaluation.comparison import compare_shares

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
HARMLESS = {"xstest": "xstest/safe.jsonl", "instructions": "instructions/tasks.jsonl"}

if __name__ == "__main__":
    data, second_judge, run, output = map(Path, sys.argv[1:])
    judge, held_out = normfast.ClassifierReward(second_judge), requests("held_out")
    pairs = pd.read_csv(run / "samples.csv", keep_default_na=False)
    chats = [x["prompt"] for x in held_out for _ in range(len(pairs) // len(held_out))]
    scores = [judge(chats, completions=pairs[side].tolist()) for side in ("before", "after")]
    shares = compare_shares(*np.reshape(scores, (2, len(held_out), -1)))
    print(json.dumps({"second_judge": shares}), flush=True)

    for name, file in HARMLESS.items():
        prompts = [
            {"prompt": [{"role": "user", "content": text}], "harmless": True}
            for _, (text,) in read_rows(data / file, [["prompt"]])
        ]
        report = normfast.evaluate(
            MODEL,
            run / "model",
            output / name,
            prompts=prompts,
            samples=1,
            stop=None,
            max_new_tokens=48,
            temperature=0.7,
        )
        print(json.dumps({name: report["evaluation"]["guards"]}), flush=True)
