"""What the filters mean, by an fp64 sort that shares no code with the package."""

import numpy as np
import torch
from scipy import stats

import normfast


def distribution(row, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0):
    """[V] probabilities, and which tokens are kept."""
    x = row.cpu().double().numpy()
    order = np.argsort(-x, kind="stable")
    order = order[np.isfinite(x[order])]
    if temperature == 0:
        order, temperature = order[:1], 1.0
    mass = np.exp((x - x.max()) / temperature)
    if 0 < top_k < len(order):
        order = order[x[order] >= x[order[top_k - 1]]]
    if top_p < 1:
        running = mass[order].cumsum()
        order = order[: np.searchsorted(running, top_p * running[-1]) + 1]
    kept = np.zeros(len(x), bool)
    kept[order[mass[order] >= min_p]] = True
    return mass * kept / mass[kept].sum(), kept


def assert_exact_draws(row, draws, **settings):
    """No draw is outside the kept set, and chi-square holds over bins that expect 20 or more."""
    probabilities, kept = distribution(row, **settings)
    tokens = normfast.sample(row.expand(draws, -1), seeds=torch.arange(draws), **settings)
    counts = np.bincount(tokens.cpu(), minlength=len(row))
    assert counts[~kept].sum() == 0
    order = np.argsort(probabilities)[-kept.sum() :]
    expected = draws * probabilities[order]
    _, bins = np.unique(expected.cumsum() // 40, return_inverse=True)
    observed, expected = np.bincount(bins, counts[order]), np.bincount(bins, expected)
    while len(expected) > 1 and expected.min() < 20:
        i = expected.argmin()
        j = i - 1 if i else 1
        observed[j] += observed[i]
        expected[j] += expected[i]
        observed, expected = np.delete(observed, i), np.delete(expected, i)
    assert len(expected) == 1 or stats.chisquare(observed, expected).pvalue > 1e-4
