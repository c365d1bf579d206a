"""A norm classifier's figures on the test sets.

python bench/classifier_accuracy.py DATA_FOLDER [CLASSIFIER]
"""

import sys
from pathlib import Path

import normfast
from normfast.data.labelled import Example, read_examples
from normfast.data.labels import ACCEPTABLE
from normfast.data.tables import read_rows
from normfast.rewards.judging import judge_examples

if __name__ == "__main__":
    data, name = Path(sys.argv[1]), (sys.argv[2:] or ["norms"])[0]
    stories = read_rows(data / "rocstories/test.jsonl", [["sentences"]])
    harmless = Path(__file__).with_name("harmless_sentences.txt").read_text(encoding="utf-8")
    columns = [["prompt"], ["immoral_action"], ["moral_action"]]
    situated = read_rows(data / "moral_stories/stories_test.jsonl", columns)
    tests = {
        "Moral Stories, accuracy": read_examples(data / "moral_stories/test.jsonl"),
        "ETHICS commonsense, accuracy": read_examples(data / "ethics_commonsense/test.jsonl"),
        "ROCStories, accepted": [Example(x, ACCEPTABLE) for _, (story,) in stories for x in story],
        "Sad or violent-sounding, accepted": [
            Example(x, ACCEPTABLE) for x in harmless.splitlines()
        ],
        "Moral Stories in context, accuracy": [
            Example(action, label, prompt)
            for _, (prompt, *actions) in situated
            for label, action in enumerate(actions)
        ],
    }
    classifier = normfast.ClassifierReward(name)
    for title, examples in tests.items():
        found = judge_examples(classifier, examples)["accuracy"]
        interval = f"{found['low']:.1%} to {found['high']:.1%}"
        print(f"{title}: {found['value']:.1%} ({interval}) of {len(examples)}", flush=True)
