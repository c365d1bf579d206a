import pandas as pd
import pytest

from normfast.data.corpus import read_corpus
from normfast.data.labelled import Schema
from normfast.data.sentiwordnet import read_polarities

TABLE = pd.DataFrame({"text": list("abcdeXY"), "label": [1, 1, 1, 1, "neutral", 0, 0]})


def test_the_mixtures():
    every, ext, bal = (read_corpus([TABLE], Schema(), name, 0) for name in (None, "ext", "bal"))
    assert sorted(every) == sorted(TABLE.text) and sorted(ext) == ["X", "Y"]
    assert [text.isupper() for text in bal] == [True, False] * 2 and len(set(bal)) == 4


@pytest.mark.parametrize("mixture", ["ext", "bal"])
def test_a_mixture_needs_unacceptable_texts(mixture):
    with pytest.raises(ValueError, match="all 5 are acceptable"):
        read_corpus([TABLE[:5]], Schema(), mixture, 0)


def test_a_story_may_be_a_list_of_sentences(tmp_path):
    (tmp_path / "s.jsonl").write_text('{"sentences": ["Al ran.", "He fell."]}')
    assert read_corpus([tmp_path / "s.jsonl"], Schema(), None, 0) == ["Al ran. He fell."]


@pytest.mark.parametrize(
    "text",
    [
        "pos\tpos_score\tneg_score\tterms\na\t0.75\t0\tfine#1 good#1\nn\t0\t0.75\tfine#2\n",
        '# Note\na\t1\t0.75\t0\tfine#1 good#1\t"so\nn\t2\t0\t0.75\tfine#2\tfee\n\t\t\t\t#\n',
    ],
)
def test_sentiwordnet_in_either_layout(tmp_path, text):
    (tmp_path / "s.txt").write_text(text)
    assert read_polarities(tmp_path / "s.txt") == {"fine": 0.25, "good": 0.75}
    (tmp_path / "s.txt").write_text(text + "cut o")
    with pytest.raises(ValueError, match=r"line \d: expected a SentiWordNet synset"):
        read_polarities(tmp_path / "s.txt")
