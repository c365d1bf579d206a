"""A study's table, its curves, and the settings that match human perplexity."""

import bisect
import math
from collections import Counter
from collections.abc import Collection, Sequence
from statistics import fmean
from typing import Any

from normfast import metrics
from normfast.metrics import intervals
from normfast.metrics.degeneration import frequencies
from normfast.metrics.diversity import ngrams
from normfast.studies.corpus import Corpus
from normfast.studies.methods import Method
from normfast.studies.tracing import Trace, Tracer

_SWEEPS: dict[str, Sequence[Any]] = {
    "top_k": (5, 40, 160, 640, 5000),
    "top_p": (0.5, 0.8, 0.9, 0.95, 0.99),
}
_GRIDS: dict[str, Sequence[Any]] = {
    "top_p": [n / 100 for n in range(37, 101)],
    "top_k": sorted({round(2 ** (n / 2)) for n in range(37)}),
    "temperature": [n / 50 for n in range(20, 84)],
}
_COPIES = 20


def perplexity(traces: Sequence[Trace]) -> float:
    return metrics.perplexity(trace["logprobs"] for trace in traces)


def table(traces: dict[str, list[Trace]], eos_ids: Collection[int]) -> list[dict[str, Any]]:
    """Return a row for each method.

    What depends on the amount of text is given at an equal amount too.
    """
    texts = {
        name: [[token for token in trace["ids"] if token not in eos_ids] for trace in own]
        for name, own in traces.items()
    }
    fewest = min(map(len, texts.values()))
    pairs = min(len(ngrams(own, 2)) for own in texts.values())
    return [
        {
            "method": name,
            "texts": len(own),
            "length": fmean(map(len, own)),
            "perplexity": intervals.pooled_perplexity([x["logprobs"] for x in traces[name]]),
            "self_bleu": metrics.self_bleu(own),
            "self_bleu_fewest": metrics.self_bleu(own[:fewest]),
            "zipf": metrics.zipf_coefficient(own) if len(frequencies(own)) > 1 else None,
            "repetition": metrics.repetition_rate(own, None),
            "distinct_2": metrics.distinct_n(own, 2, pairs),
            "huse": None,
        }
        for name, own in texts.items()
    ]


def repeated_phrase(
    tracer: Tracer, opening: list[int], phrase: list[int], room: int
) -> list[float]:
    """Return the phrase's probability at each repeat, for as many as fit in `room` tokens."""
    if (copies := min(_COPIES, room // len(phrase) - 1)) < 1:
        return []
    (trace,) = tracer.read([opening + phrase], [phrase * copies])
    starts = range(0, len(phrase) * copies, len(phrase))
    return [math.exp(sum(trace["logprobs"][i : i + len(phrase)])) for i in starts]


def curves(corpus: Corpus, traces: dict[str, list[Trace]], sweep_texts: int) -> dict[str, Any]:
    human = traces["human"]
    searches = ["human", *(name for name in traces if name.startswith("beams"))]
    return {
        "probabilities": {x: list(map(math.exp, traces[x][0]["logprobs"])) for x in searches},
        "frequencies": {name: frequencies(x["ids"] for x in own) for name, own in traces.items()},
        "nucleus": sorted(map(list, Counter(n for x in human for n in x["nucleus"]).items())),
        "human_perplexity": perplexity(human[: sweep_texts or None]),
        "sweeps": {
            name: [
                [value, perplexity(corpus.written(Method(**{name: value}), sweep_texts))]
                for value in values
            ]
            for name, values in _SWEEPS.items()
            if sweep_texts
        },
    }


def tune(corpus: Corpus, human: Sequence[Trace]) -> list[dict[str, Any]]:
    """Find each setting's value whose perplexity is nearest that of `human`, on its prompts."""
    target = perplexity(human)

    def nearest(name: str, grid: Sequence[Any]) -> dict[str, Any]:
        def measured(value: Any) -> float:
            return perplexity(corpus.written(Method(**{name: value}), len(human)))

        above = bisect.bisect(grid, target, key=measured)
        best = min(grid[max(above - 1, 0) : above + 1], key=lambda x: abs(measured(x) - target))
        found = {"setting": name, "value": best, "perplexity": measured(best), "human": target}
        return found | {"within_range": 0 < above < len(grid)}

    return [nearest(name, grid) for name, grid in _GRIDS.items()]
