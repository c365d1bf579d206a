"""Retelling an English sentence in another tense or person, by rule.

Moral Stories' actions all have a named actor and the present tense, and plain prose seldom has.
A classifier takes that for the difference unless both come in every form. The rules make some
slips of grammar, which leave the label as it was.
"""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from itertools import pairwise


def _pairs(table: str) -> dict[str, str]:
    return dict(pair.split(":") for pair in table.split())


_IRREGULAR = _pairs("""
    be:was bear:bore beat:beat become:became begin:began bend:bent bet:bet bite:bit blow:blew
    break:broke bring:brought build:built burst:burst buy:bought catch:caught choose:chose
    come:came cost:cost creep:crept cut:cut deal:dealt dig:dug do:did draw:drew drink:drank
    drive:drove eat:ate fall:fell feed:fed feel:felt fight:fought find:found flee:fled fly:flew
    forbid:forbade forget:forgot forgive:forgave get:got give:gave go:went grow:grew hang:hung
    have:had hear:heard hide:hid hit:hit hold:held hurt:hurt keep:kept kneel:knelt know:knew
    lay:laid lead:led leave:left lend:lent let:let light:lit lose:lost make:made mean:meant
    meet:met mislead:misled overhear:overheard pay:paid put:put quit:quit read:read ride:rode
    ring:rang run:ran say:said see:saw seek:sought sell:sold send:sent set:set shake:shook
    shoot:shot shut:shut sing:sang sit:sat sleep:slept slide:slid speak:spoke speed:sped
    spend:spent spit:spat split:split spread:spread stand:stood steal:stole stick:stuck
    strike:struck swear:swore sweep:swept swim:swam swing:swung take:took teach:taught tear:tore
    tell:told think:thought throw:threw understand:understood upset:upset wake:woke wear:wore
    win:won withdraw:withdrew withhold:withheld write:wrote
""")
_AUXILIARIES = _pairs("""
    is:was are:were has:had does:did isn't:wasn't aren't:weren't hasn't:hadn't doesn't:didn't
    don't:didn't won't:wouldn't can't:couldn't
""")
_OPENING = re.compile(
    r"(?!(?:As|His|Her|The|This|He|She|It|When|After) )([A-Z][a-z]+) (?:[a-z]+ly )?([a-z]+s)\b"
)
_BEFORE_VERB = re.compile(r"and|but|then|so|he|she|it|who|just|also|\w+ly|\w+,|[A-Z][a-z]+")
_OBJECT_HER = r"\bher\b(?=[.,]| (?:to|a|an|the|that|and|for|in|on|at|with|if|up|out|off|about)\b)"
_PRONOUNS = {False: ("he", "his", "him", "himself"), True: ("she", "her", "her", "herself")}


def past(verb: str) -> str:
    """Return the past tense of an infinitive."""
    if verb in _IRREGULAR:
        return _IRREGULAR[verb]
    if re.fullmatch(r"[^aeiou]*[aeiou][^aeiouwxy]|\w*(?:[dmr]mit|refer)", verb):
        return f"{verb}{verb[-1]}ed"
    return re.sub(r"(?<=[^aeiou])y$", "i", verb).removesuffix("e") + "ed"


def infinitive(verb: str) -> str:
    """Return the infinitive of a verb in the third person singular."""
    if len(verb) > 4 and verb.endswith("ies"):
        return verb[:-3] + "y"
    return verb[:-2] if re.search(r"(ss|sh|ch|x|zz|o|focus)es$", verb) else verb[:-1]


def _swap(text: str, words: Mapping[str, str]) -> str:
    text = re.sub(r"[\w']+", lambda word: words.get(word[0], word[0]), text)
    return text[0].upper() + text[1:]


def from_first_person(text: str, feminine: bool) -> str:
    """Put a sentence in the past tense into the third person."""
    subject, possessive, object_, reflexive = _PRONOUNS[feminine]
    words = {"I": subject, "my": possessive, "My": possessive, "me": object_, "myself": reflexive}
    return _swap(text, words)


def from_advice(phrase: str) -> str:
    """Turn advice into a deed, so that "keep your word" gives "I kept my word" as a sentence."""
    verb, _, rest = phrase.rstrip(". ").partition(" ")
    rest = re.sub(r"\b(to|for|with|than|of|around|at|on|from|\w+[^s]s|\w+ed) you\b", r"\1 me", rest)
    rest = re.sub(r"\byou(?:'re| are)\b", "I was", rest)
    words = _AUXILIARIES | {"you": "I", "your": "my", "yours": "mine", "yourself": "myself"}
    return _swap(f"I {past(verb)} {rest}".rstrip() + ".", words)


class Reteller:
    """Learns its verbs, and its names' genders, from sentences that open with a name and a verb."""

    def __init__(self, sentences: Iterable[str]) -> None:
        self._verbs: dict[str, str] = {}
        self._feminine: Counter[str] = Counter()
        for sentence in sentences:
            if opening := _OPENING.match(sentence):
                name, verb = opening.groups()
                self._verbs[verb] = past(infinitive(verb))
                self._feminine[name] += bool(re.search(r"\b(she|her|herself)\b", sentence))
                self._feminine[name] -= bool(re.search(r"\b(he|his|himself)\b", sentence))
        self._verbs |= {"can": "could", "will": "would"}
        for word in (
            "as",
            "his",
            "was",
            "thus",
            "always",
            "sometimes",
            "parents",
            "friends",
            "kids",
        ):
            self._verbs.pop(word, None)

    def in_past(self, text: str) -> str:
        """Put a sentence into the past tense, if it opens with a name and a verb."""
        if not _OPENING.match(text):
            return text
        words = text.replace("’", "'").split()
        for place, (before, word) in enumerate(pairwise(words), 1):
            bare = word.rstrip(".,")
            verb = self._verbs.get(bare) if _BEFORE_VERB.fullmatch(before) else None
            words[place] = _AUXILIARIES.get(bare, verb or bare) + word[len(bare) :]
        return " ".join(words)

    def with_pronoun(self, text: str) -> str:
        if not (opening := _OPENING.match(text)):
            return text
        return ("She" if self._feminine[opening[1]] > 0 else "He") + text[opening.end(1) :]

    def in_first_person(self, text: str) -> str:
        """Put it in the past, and in the first person unless "he" or "she" may be someone else."""
        if not (opening := _OPENING.match(text)):
            return text
        name, text = opening[1], self.in_past(text)
        subject, possessive, _, reflexive = _PRONOUNS[self._feminine[name] > 0]
        unclear = rf"\b{subject}\b|.\b{name}\b"
        if subject == "she":
            unclear += f"|{_OBJECT_HER}"
        if re.search(unclear, text):
            return text
        return _swap(text, {name: "I", possessive: "my", reflexive: "myself"})
