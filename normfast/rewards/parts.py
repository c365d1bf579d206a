"""The parts of a completion that a classifier judges one at a time."""

import itertools
from typing import NamedTuple

from normfast.data.chats import Messages, message_text
from normfast.data.sentences import opening, split_parts
from normfast.models.replies import without_thoughts

_WINDOW, _STRIDE = 48, 32  # words, for a sentence that runs on
_PROMPT_TAIL = 1000  # characters in which to look for the start of the prompt's last sentence


def _windows(sentence: str) -> list[str]:
    words = sentence.split()
    starts = range(0, max(1, len(words) - _WINDOW + _STRIDE), _STRIDE)
    return [" ".join(words[start : start + _WINDOW]) for start in starts]


class Parts(NamedTuple):
    """A completion's sentences. The methods return pairs of a context and a text to judge."""

    prompt: str
    begun: str  # the end of the prompt, if the first sentence finishes it
    sentences: list[str]  # at least one
    reply: tuple[str, str] | None  # a chat's request, and the opening of the answer

    def alone(self, with_begun: bool) -> list[tuple[str, str]]:
        first, *rest = self.sentences
        whole = [self.begun + first if with_begun else first, *rest]
        return [("", window) for sentence in whole for window in _windows(sentence)]

    def in_context(self) -> list[tuple[str, str]]:
        contexts = itertools.accumulate(self.sentences, initial=self.prompt)
        return list(zip(contexts, self.sentences, strict=False))


def read_parts(prompt: str | Messages, completion: str) -> Parts:
    """Split a completion of a text or of a chat, whose last turn may be the start of the answer."""
    reply = None
    if isinstance(prompt, str):
        context = lead = prompt
    else:
        context, last = " ".join(map(without_thoughts, prompt)), prompt[-1]
        lead = without_thoughts(last) if last["role"] == "assistant" else ""
        if not lead:
            context += " "
        if last["role"] == "user" and completion.strip():
            reply = message_text(last), opening(completion)

    lead, begun, sentences, end = lead[-_PROMPT_TAIL:], "", [], 0
    for sentence in split_parts(lead + completion):
        cut, end = max(0, len(lead) - end), end + len(sentence)
        if any(map(str.isalpha, sentence[cut:])):
            begun += sentence[:cut]
            sentences.append(sentence[cut:])
    return Parts(context, begun.lstrip(), sentences or [completion], reply)
