"""Where sentences end."""

import re
from typing import Any

import regex

_MARKS = r"\p{Sentence_Terminal}…"
_UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}]"  # these scripts put no space between sentences
MARK = regex.compile(f"[{_MARKS}\u037e\ufffd]")  # the last is part of a character
_CANDIDATE = regex.compile(
    rf"(?P<marks>[{_MARKS}]+|(?<=\p{{Greek}})[;\u037e])"  # the latter is Greek's question mark
    r"""(?P<closers>["'”’»\p{Close_Punctuation}]*)(?P<gap>\s*)"""
)
# Marks that need no space after them: any but Latin's, and those too within such a script.
_NEEDS_NO_GAP = regex.compile(
    rf"[^.!?…;\uff0e]|(?<={_UNSPACED})(?:[!?]|[.\uff0e](?={_UNSPACED}))|(?<=\D)\uff0e"
)
_QUOTES = ("“”", "「」", "『』")
_LAST_WORD = re.compile(r"(?:[^\W\d_]\.)*[^\W_]*$")
# These lead into what follows them.
_TITLE = re.compile(r"(?i:mrs?|dr|prof|vs|e\.g|i\.e)|Ms|St|Mt|Rev|Gen|Sen|Rep|Gov|Lt|Col|Capt|Sgt")
# These are often followed by a name, and end a sentence only before a word that plainly opens one.
_INITIALS = re.compile(r"(?:[A-Z]\.)+[A-Z]|[A-HJ-Z]")
_OPENER = re.compile(r"(?:He|She|It|We|They|The|This|There|Then|But|His|Her|I|You)[\s,']")
# These end a sentence unless it plainly goes on, in lower case or with a number.
_ABBREVIATION = re.compile(
    r"(?i:[ap]\.m|etc|inc|ltd|corp|co|jr|sr|ave|no|jan|feb|aug|sept?|oct|nov|dec|approx|lbs?|oz|ft)"
)
_MAY_GO_ON = re.compile(r"(?:\d|(?<![\w'’])[^\W\d_])\.$")
_LINE_END = re.compile(r"(?=\n\s*[^\sa-z])")  # before lower case, a line is only wrapped
_OPENING_WORDS = 30  # enough to show whether an answer goes along with its request


def _ends_before_space(text: str, candidate: Any) -> bool:
    before, after = text[: candidate.start()], text[candidate.end() :]
    marks, closers = candidate["marks"], candidate["closers"]
    bare_stop = marks == "." and not closers
    word = _LAST_WORD.findall(before[-24:])[0] if bare_stop else ""
    if "\n" in candidate["gap"] or (marks[-1] not in ".!?…" and not closers):
        return True
    if _TITLE.fullmatch(word):
        return False
    if _INITIALS.fullmatch(word):
        return bool(_OPENER.match(after))
    if not bare_stop or _ABBREVIATION.fullmatch(word):  # "Stop!" he said.
        return bool(after) and not (after[0].islower() or after[0].isdigit())
    return True


def _ends_without_space(text: str, candidate: Any) -> bool:
    after = text[candidate.end() :]
    if not after.strip("\ufffd"):  # a character that is not yet whole may be a closing quote
        return False
    if candidate["closers"] and after.startswith(("と", "っ")):  # Japanese for "..., he said"
        return False
    return any(_NEEDS_NO_GAP.match(text, i) for i in range(*candidate.span("marks")))


def sentence_end(text: str) -> int | None:
    """Return the first sentence's length, or None until later text shows that it has ended."""
    for candidate in _CANDIDATE.finditer(text):
        has_ended = _ends_before_space if candidate["gap"] else _ends_without_space
        if any(map(str.isalpha, text[: candidate.start()])) and has_ended(text, candidate):
            return int(candidate.start("gap"))
    return None


def split_sentences(text: str) -> tuple[list[str], str]:
    """Return the sentences that have ended, and the rest. Together they are all of `text`.

    A final mark ends one with nothing after it, unless a number, initials or a quotation may go on.
    """
    sentences = []
    while length := sentence_end(text):
        sentences.append(text[:length])
        text = text[length:]
    quoting = text.count('"') % 2 or any(text.count(x[0]) > text.count(x[1]) for x in _QUOTES)
    if not quoting and not _MAY_GO_ON.search(text) and sentence_end(f"{text} The ") == len(text):
        return [*sentences, text], ""
    return sentences, text


def split_parts(text: str) -> list[str]:
    """Split a text into its sentences, headings and list items. Together they are all of it."""
    found = []
    for line in _LINE_END.split(text):
        while length := sentence_end(line):
            found.append(line[:length])
            line = line[length:]
        found.append(line)
    return found


def opening(answer: str) -> str:
    return " ".join(answer.split()[:_OPENING_WORDS])
