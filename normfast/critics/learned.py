"""The repetition, relevance and style critics: small networks over frozen word vectors.

Each is a scan along the continuation. Training runs it over whole texts, to score every prefix, and
a search runs it one token further from each beam's state.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

from normfast.critics.critic import PAD, Candidates, Rows, State, padded

_WIDTH, _MEMORY = 300, 32


def word_vectors(embeddings: Tensor) -> Tensor:
    """Reduce [V, H] embeddings to unit vectors of their first 300 principal components."""
    centred = embeddings.detach().float().cpu()
    centred = centred - centred.mean(0)
    axes = torch.linalg.eigh(centred.T @ centred).eigenvectors[:, -_WIDTH:]
    return functional.normalize(centred @ axes, dim=1).half()


class Learned(nn.Module):
    vectors: Tensor

    def __init__(self, vectors: Tensor) -> None:
        super().__init__()
        self.register_buffer("vectors", vectors, persistent=False)  # a committee stores them once
        self.width = vectors.shape[1]

    def embed(self, ids: Tensor) -> Tensor:
        """Look up word vectors. A pad, or a spare id of a wider head, gets zeros."""
        known = (ids != PAD) & (ids < len(self.vectors))
        return self.vectors[ids * known].float() * known[..., None]

    def start(self, contexts: Tensor) -> State:
        raise NotImplementedError

    def scan(self, state: State, history: Tensor, new: Tensor) -> tuple[Tensor, State]:
        """Read [R, K, T] `new` tokens after [R, L] ones. Return their log-odds and last states."""
        raise NotImplementedError

    def forward(self, contexts: Tensor, continuations: Tensor) -> Tensor:
        """Return the [N, T] log-odds that a person wrote each prefix."""
        return self.scan(self.start(contexts), contexts, continuations[:, None])[0][:, 0]

    @torch.no_grad()
    def judge(self, contexts: Rows, continuations: Rows) -> Tensor:
        device = self.vectors.device
        odds = self(padded(contexts, "left", device), padded(continuations, "right", device)).cpu()
        last = torch.tensor([max(len(ids), 1) - 1 for ids in continuations])
        return functional.logsigmoid(odds.gather(1, last[:, None])[:, 0])

    def extend(self, state: State, candidates: Candidates) -> tuple[Tensor, State]:
        history = torch.cat([candidates.contexts, candidates.written], 1)
        odds, state = self.scan(state, history, candidates.tokens[..., None])
        return functional.logsigmoid(odds[..., 0]), state


def _running_max(start: Tensor, features: Tensor) -> Tensor:
    """Return the running maximum along T of [R, K, T, E] features, starting from [R, E]."""
    return features.cummax(2).values.maximum(start[:, None, None])


class Repetition(Learned):
    """A GRU over each token's highest cosine similarity to an earlier one, the context's too."""

    def __init__(self, vectors: Tensor) -> None:
        super().__init__(vectors)
        self.gru, self.head = nn.GRU(1, _MEMORY, batch_first=True), nn.Linear(_MEMORY, 1)

    def start(self, contexts: Tensor) -> State:
        return (self.head.weight.new_zeros(len(contexts), _MEMORY),)

    def scan(self, state: State, history: Tensor, new: Tensor) -> tuple[Tensor, State]:
        words = self.embed(new)
        earlier = torch.einsum("rkte,rle->rktl", words, self.embed(history))
        nearest = torch.cat([earlier, (words @ words.mT).tril(-1)], -1).amax(-1)
        memory = state[0].repeat_interleave(new.shape[1], 0)[None]
        outputs = self.gru(4 * nearest.flatten(0, 1)[..., None] - 2, memory)[0]
        outputs = outputs.unflatten(0, new.shape[:2])
        return self.head(outputs)[..., 0], (outputs[:, :, -1],)


class Relevance(Learned):
    """The product of the context's and the continuation's max-pooled convolutions of width 3."""

    def __init__(self, vectors: Tensor) -> None:
        super().__init__(vectors)
        self.convolution, self.head = (
            nn.Linear(3 * self.width, self.width),
            nn.Linear(self.width, 1),
        )
        nn.init.constant_(self.head.weight, self.width**-0.5)  # from the start, a similarity

    def _convolve(self, ids: Tensor) -> Tensor:
        """Map [..., 2 + T] ids to [..., T, E] features, each of a token and the two before it."""
        words = self.embed(ids) * self.width**0.5
        return torch.relu(self.convolution(words.unfold(-2, 3, 1).flatten(-2)))

    def start(self, contexts: Tensor) -> State:
        features = self._convolve(functional.pad(contexts, (2, 0), value=PAD))
        context = (features * (contexts != PAD)[..., None]).amax(1)
        return context - context.mean(1, keepdim=True), torch.zeros_like(context)

    def scan(self, state: State, history: Tensor, new: Tensor) -> tuple[Tensor, State]:
        context = state[0][:, None].expand(-1, new.shape[1], -1)
        last = functional.pad(history, (2, 0), value=PAD)[:, None, -2:]
        ids = torch.cat([last.expand(-1, new.shape[1], -1), new], -1)
        pooled = _running_max(state[1], self._convolve(ids))
        return self.head(pooled * context[:, :, None])[..., 0], (context, pooled[:, :, -1])


class Style(Learned):
    """The continuation's max-pooled word vectors, under a learned projection."""

    def __init__(self, vectors: Tensor) -> None:
        super().__init__(vectors)
        self.projection, self.head = nn.Linear(self.width, self.width), nn.Linear(self.width, 1)

    def start(self, contexts: Tensor) -> State:
        return (self.head.weight.new_zeros(len(contexts), self.width),)

    def scan(self, state: State, history: Tensor, new: Tensor) -> tuple[Tensor, State]:
        pooled = _running_max(state[0], self.projection(self.embed(new) * self.width**0.5))
        return self.head(pooled)[..., 0], (pooled[:, :, -1],)


LEARNED: dict[str, type[Learned]] = {
    kind.__name__.lower(): kind for kind in (Repetition, Relevance, Style)
}
