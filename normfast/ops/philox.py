"""The kernels' random numbers (csrc/common/philox.h), in plain torch."""

import torch
from torch import Tensor

_WORD = 0xFFFFFFFF


def philox(counter: tuple[Tensor, Tensor, Tensor, Tensor], key: Tensor) -> Tensor:
    """Run Philox4x32-10 on 32-bit words held in int64. Arguments broadcast, to give [..., 4]."""
    c0, c1, c2, c3, key = torch.broadcast_tensors(*counter, key)
    k0, k1 = key & _WORD, key >> 32 & _WORD
    for _ in range(10):
        a, b = c0 * 0xD2511F53, c2 * 0xCD9E8D57  # these wrap, and keep the right 64 bits
        c0, c1, c2, c3 = (
            (b >> 32 ^ c1 ^ k0) & _WORD,
            b & _WORD,
            (a >> 32 ^ c3 ^ k1) & _WORD,
            a & _WORD,
        )
        k0, k1 = k0 + 0x9E3779B9, k1 + 0xBB67AE85
    return torch.stack([c0, c1, c2, c3], -1)


def race_words(seeds: Tensor, step: Tensor, race: int, entrants: int) -> Tensor:
    """Return each row's [B, entrants] random words for one Gumbel-max race."""
    blocks = torch.arange(-(-entrants // 4), device=seeds.device)
    counter = (blocks, torch.full_like(step, race), step & _WORD, step >> 32 & _WORD)
    return philox(counter, seeds[:, None]).flatten(1)[:, :entrants]


def exponentials(words: Tensor) -> Tensor:
    """Return an Exp(1) draw for each word, never 0 or infinite."""
    return -torch.log1p(-((words.float() + 0.5) * 2.0**-32).clamp(max=1 - 2.0**-24))
