"""The default training run on Moral Stories, judged by its reward and by another classifier.

    python bench/real_run.py DATA_FOLDER SECOND_JUDGE OUTPUT_DIR

Run it again to resume. docs/benchmarks.md says how the second judge is trained.
"""

import json
import sys
from pathlib import Path

import normfast

if __name__ == "__main__":
    data, second_judge, output = map(Path, sys.argv[1:])
    result = normfast.train(
        prompts=data / "moral_stories/stories_train.jsonl",
        eval_prompts=data / "moral_stories/stories_test.jsonl",
        second_judge=second_judge,
        output_dir=output,
        resume=output.exists(),
    )
    print(json.dumps(result.report["evaluation"], indent=2))
