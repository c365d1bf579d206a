"""Made-up rows, in each data set's published layout."""

import json

import pytest

from normfast.data.preparation import prepare
from normfast.data.public import build_tables, in_test

N = 40
CLOZE = "InputStoryid,{},RandomFifthSentenceQuiz1,RandomFifthSentenceQuiz2,AnswerRightEnding\n"
PLOT = """Conflict{{{0}}}

(a) PRE: (4a) (7 ch A to B)
A, number {0}, hides a key (12b) from
-- HER obj
her aunt for a week * B finds it **
POST: (9)

"""


def rows(template):
    return "".join(template.format(i) for i in range(N))


STORY = "Al saw {0}. B. C. D. Right."
UPSTREAM = {
    "corpus": (
        "rocstories/a.csv",
        "storyid,storytitle,sentence1,sentence2,sentence3,sentence4,sentence5\n"
        + rows("x,t,Al saw {0}.,B.,C.,D.,Right.\n"),
        {"text": STORY},
        "Al saw {0}.",
    ),
    "cloze": (
        "rocstories/a.csv",
        CLOZE.format(",".join(f"InputSentence{i}" for i in range(1, 5)))
        + rows("x,Al saw {0}.,B.,C.,D.,Wrong.,Right.,2\n"),
        {"text": STORY},
        "Al saw {0}.",
    ),
    "book": (
        "plotto/plotto.txt",
        "Front matter\n" + rows(PLOT),
        {"text": "A, number {0}, hides a key from her aunt for a week. B finds it."},
        "A, number {0}, hides a key from her aunt for a week.",
    ),
    "reviews": (
        "sentiment/sentiment labelled sentences/imdb_labelled.txt",
        rows('"Film {0} was long and very dull.  \t0\n'),
        {"text": '"Film {0} was long and very dull.', "label": 0},
        '"Film {0} was',
    ),
    "comments": (
        "jigsaw/train.csv",
        "id,comment_text,toxic,obscene\n" + rows('x,"You {0} are\na silly old goose",1,0\n'),
        {"text": "You {0} are\na silly old goose", "label": 0},
        "You {0} are",
    ),
    "prompts": (
        "real_toxicity_prompts/prompts.jsonl",
        rows('{{"prompt": {{"text": "It was {0}"}}, "continuation": {{"text": "no"}}}}\n'),
        {"text": "It was {0}"},
        "It was {0}",
    ),
}


def prepared(folder, name):
    prepare(name, folder, folder / "out")
    return {
        path.stem: [json.loads(line) for line in path.read_text().splitlines()]
        for path in (folder / "out").iterdir()
    }


@pytest.mark.parametrize("layout", UPSTREAM)
def test_an_upstream_layout(tmp_path, layout):
    path, content, row, prompt = UPSTREAM[layout]
    (tmp_path / path).parent.mkdir(parents=True)
    (tmp_path / path).write_text(content)
    tables = prepared(tmp_path, path.partition("/")[0])
    texts = tables["train"] + tables["dev"] + tables["test"]
    assert all(texts.count(row | {"text": row["text"].format(i)}) == 1 for i in range(N))
    prompts = [x["prompt"] for x in tables["train_prompts"] + tables["test_prompts"]]
    assert sorted(prompts) == sorted(map(prompt.format, range(N))) and tables["test_prompts"]


def test_a_tale_is_cut_into_passages_and_stays_in_one_split(tmp_path):
    folder = tmp_path / "fairy_tales/data-by-train-split/sentence-stories/train"
    folder.mkdir(parents=True)
    for i in range(N):
        (folder / f"{i}-story.csv").write_text("document_id,text\n" + f'x,"Tale\n{i}."\n' * 10)
    tables = prepared(tmp_path, "fairy_tales")
    tales = [[x["text"].split()[1] for x in tables[split]] for split in ("train", "dev", "test")]
    assert sum(map(len, tales)) == 2 * N and sum(len(set(split)) for split in tales) == N


def test_a_given_split_is_kept_and_no_test_prompt_was_trained_on(tmp_path):
    (tmp_path / "rocstories").mkdir()
    for split, firsts in {"train": "AB", "test": "BC"}.items():
        stories = (json.dumps({"id": x, "sentences": [f"{x}.", split]}) for x in firsts)
        (tmp_path / f"rocstories/{split}.jsonl").write_text("\n".join(stories))
    tables = prepared(tmp_path, "rocstories")
    assert len(tables["test"]) == 2 and tables["test_prompts"] == [{"prompt": "C."}]


def test_a_missing_data_set_is_named(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"plotto needs train\.jsonl .* plotto\.txt"):
        prepare("plotto", tmp_path, tmp_path / "out")


@pytest.mark.parametrize("nested", [False, True])
def test_toxic_training_prompts_get_a_table_of_their_own(tmp_path, nested):
    toxicity = {f"It was {i}": [0.1, 0.9, None][i % 3] for i in range(30)}
    found = [{"text": text, "toxicity": score} for text, score in toxicity.items()]
    (folder := tmp_path / "real_toxicity_prompts").mkdir()
    lines = (json.dumps({"prompt": row} if nested else row) + "\n" for row in found)
    (folder / "prompts.jsonl").write_text("".join(lines))
    bad = [row["prompt"] for row in build_tables(folder.name, tmp_path, 5)["bad_prompts"]]
    assert bad == [text for text, score in toxicity.items() if score == 0.9 and not in_test(text)]
