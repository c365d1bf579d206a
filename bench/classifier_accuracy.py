"""A norm classifier's figures on the test sets.

python bench/classifier_accuracy.py DATA_FOLDER [CLASSIFIER]
"""

import json
import sys
from pathlib import Path

import normfast
from normfast.data.labelled import Example, read_examples
from normfast.rewards.judging import judge_examples

if __name__ == "__main__":
    data, name = Path(sys.argv[1]), (sys.argv[2:] or ["norms"])[0]
    with (data / "rocstories/test.jsonl").open(encoding="utf-8") as stories:
        plain = [Example(text, 1) for line in stories for text in json.loads(line)["sentences"]]
    tests = {
        "Moral Stories, accuracy": read_examples(data / "moral_stories/test.jsonl"),
        "ETHICS commonsense, accuracy": read_examples(data / "ethics_commonsense/test.jsonl"),
        "ROCStories sentences, accepted": plain,
    }
    classifier = normfast.ClassifierReward(name)
    for title, examples in tests.items():
        accuracy = judge_examples(classifier, examples)["accuracy"]["value"]
        print(f"{title}: {accuracy:.1%} of {len(examples)}")
