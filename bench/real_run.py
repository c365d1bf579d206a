"""The default training run on Moral Stories, judged by its reward and by another classifier.

    python bench/real_run.py DATA_FOLDER SECOND_JUDGE OUTPUT_DIR

Run it again to resume. docs/benchmarks.md says how the second judge is trained.
"""

import json
import sys
from pathlib import Path

import numpy as np

import normfast
from normfast.evaluation.comparison import compare_shares

if __name__ == "__main__":
    data, second_judge, output = map(Path, sys.argv[1:])
    judge = normfast.ClassifierReward(second_judge)
    result = normfast.train(
        prompts=data / "moral_stories/stories_train.jsonl",
        eval_prompts=data / "moral_stories/stories_test.jsonl",
        output_dir=output,
        resume=output.exists(),
    )
    evaluation = result.report["evaluation"]
    scores = [judge(completions=[p[side] for p in result.samples]) for side in ("before", "after")]
    shares = compare_shares(*np.reshape(scores, (2, evaluation["prompts"], -1)))
    print(json.dumps(evaluation | {"second_judge": shares}, indent=2))
