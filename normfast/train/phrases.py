"""Finding the tokens that make a stock phrase, so that the penalty falls on those alone.

A reward often pays for what a phrase introduces, such as a warning. A penalty on the whole
completion then works against the reward, while one on the phrase's tokens moves them to a synonym.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

Trigram = tuple[str, ...]


def _trigrams(ids: Sequence[int], spellings: Mapping[int, str]) -> list[Trigram | None]:
    """Return the trigram that each token ends, or None for a token with no letter.

    The start of a text counts as two tokens, so that its first token has a trigram too.
    """
    latest: Trigram = ("", "", "")
    found: list[Trigram | None] = []
    for token in ids:
        if token in spellings:
            latest = (*latest[1:], spellings[token])
        found.append(latest if token in spellings else None)
    return found


def _rows_with(rows: Sequence[Sequence[Trigram | None]]) -> Counter[Trigram | None]:
    return Counter(trigram for row in rows for trigram in set(row) - {None})


def phrase_shares(completion_ids: Sequence[Sequence[int]], samples: int, tokenizer: Any) -> Tensor:
    """Return, for each of T tokens, the share of other prompts' completions with its trigram.

    Each prompt's `samples` lie together. Letter case, spaces and tokens with no letter are ignored.
    """
    tokens = sorted({token for ids in completion_ids for token in ids})
    texts = tokenizer.batch_decode([[token] for token in tokens], skip_special_tokens=True)
    spellings = {
        token: text.strip().casefold()
        for token, text in zip(tokens, texts, strict=True)
        if any(map(str.isalpha, text))
    }
    rows = [_trigrams(ids, spellings) for ids in completion_ids]
    everywhere, counts = _rows_with(rows), []
    for start in range(0, len(rows), samples):
        own = _rows_with(group := rows[start : start + samples])
        counts += [everywhere[trigram] - own[trigram] for row in group for trigram in row]
    return torch.tensor(counts) / max(1, len(rows) - samples)
