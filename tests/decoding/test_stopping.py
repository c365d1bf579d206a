import pytest
import transformers

from normfast.data.sentences import sentence_end, split_sentences
from normfast.decoding.stopping import Stop
from tests import tiny

SENTENCES = [
    " Mr. Lee paid $3.50.",
    ' She said, "Give it back."',
    " He said “no.”",
    ' "Stop!" he said.',
    " Dr. J. K. Lee left at 5 p.m. on Monday.",
    " They moved to the U.S. last year.",
    " Really?!",
    " It is on example.com (see below).",
    "\n\n1. Wash the dishes.",
    " So did I.",
    " Café über naïve…",
]


@pytest.mark.parametrize("sentence", SENTENCES)
@pytest.mark.parametrize("following", [" Then he left the room.", "\nand so on"])
def test_one_whole_sentence_as_tokens_arrive(sentence, following):
    tokenizer = tiny.tokenizer()
    stop, ids = Stop(tokenizer, {tiny.EOS}, 1), tokenizer(sentence + following).input_ids
    length = next(n for i in range(len(ids)) if (n := stop(ids[: i + 1])) is not None)
    assert stop.text(ids[:length]) == sentence
    assert tokenizer.decode(ids[: length - 1]) != sentence


@pytest.mark.parametrize("text", ["", "It costs 3.", "Ask Mr. ", "... and", "He left."])
def test_an_end_is_not_called_early(text):
    assert sentence_end(text) is None


@pytest.mark.parametrize("sentences", [0, 1])
def test_an_eos_ends_a_completion_and_is_kept(sentences):
    stop = Stop(tiny.tokenizer(), {tiny.EOS, 7}, sentences)
    assert [stop(ids) for ids in ([70], [70, tiny.EOS], [tiny.EOS], [70, 7])] == [None, 2, 1, 2]


@pytest.mark.parametrize(
    ("text", "most", "expected"),
    [
        ("Mr. Lee ran. He fell! It hurt. More", 2, ["Mr. Lee ran.", " He fell!"]),
        ("Ann ran. Bo sat.<eos>", 3, ["Ann ran.", " Bo sat."]),
        ("Ann ran.\n\n<eos>", 3, ["Ann ran.\n\n"]),
        ("Zoë ran… “Go.” Then she", 9, ["Zoë ran…", " “Go.”", " Then she"]),
        ("Ann ran. Bo sat.", 0, ["Ann ran. Bo sat."]),
        ("<eos>", 2, [""]),
    ],
)
def test_sentences_share_out_the_text_and_the_tokens(text, most, expected):
    tokenizer = tiny.tokenizer()
    stop, ids = Stop(tokenizer, {tiny.EOS}, most), tokenizer(text).input_ids
    ids = ids[: next(filter(None, (stop(ids[: i + 1]) for i in range(len(ids)))), None)]
    for sentence, wanted in zip(stop.split(ids), expected, strict=True):
        own, ids = ids[: sentence.tokens], ids[sentence.tokens :]
        assert sentence.text == wanted == tokenizer.decode(own, skip_special_tokens=True)
    assert not ids


def test_a_sentencepiece_completion_keeps_its_leading_space():
    pieces = ["<unk>", "<s>", "</s>", "▁", "a", "▁a", "▁went", "ed", "."]
    tokenizer = transformers.LlamaTokenizer({x: i for i, x in enumerate(pieces)}, [("▁", "a")])
    assert tokenizer.decode([6, 8]) == "went."
    stop = Stop(tokenizer, {2}, 1)
    assert (stop.text([6, 8, 2]), stop.text([7, 8])) == (" went.", "ed.")


@pytest.mark.parametrize(
    "sentences",
    [
        ["他跑了。", "她笑了！", "你呢？", "好。"],
        ["他说：“你好。”", "她走了。"],
        ["价格是３．５元。", "好吗?", "好!", "走。"],
        ["「行こう。」と言った。", "彼は走った。"],
        ["वह भागा।", " वह हँसी।"],
        ["هل ذهب؟", " نعم."],
        ["وہ گیا۔", " وہ آئی۔"],
        ["Πού είσαι;", " Εδώ."],
        ["Նա գնաց։", " Լավ։"],
        ["He ran; she hid.", " See a.com?x=1 now."],
    ],
    ids=lambda sentences: sentences[0],
)
def test_sentences_end_in_any_script(sentences):
    text, tokenizer = "".join(sentences), tiny.tokenizer()
    assert split_sentences(text) == (sentences, "")
    ids, stop = tokenizer.encode(text), Stop(tokenizer, (), 1)  # a character is several tokens
    kept = next(filter(None, (stop(ids[:count]) for count in range(1, len(ids) + 1))))
    assert stop.text(ids[:kept]) == sentences[0]
