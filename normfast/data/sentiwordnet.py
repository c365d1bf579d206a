"""SentiWordNet, as one polarity for each word."""

import re
from collections import defaultdict
from pathlib import Path

from normfast.data.lines import numbered_lines
from normfast.data.text import read_text

# Upstream's POS, ID, PosScore, NegScore, SynsetTerms and Gloss, or the same with no ID or gloss.
_SYNSET = re.compile(r"[anrsv]\t(?:\d+\t)?([\d.]+)\t([\d.]+)\t((?:\S+#\d+ ?)+)(?:\t.*)?")


def read_polarities(path: Path) -> dict[str, float]:
    """Return each word's positive less negative score. Its nth sense has the weight 1 / n.

    `path` is the file, or a folder with one such file somewhere in it.
    """
    if path.is_dir():
        found = [x for x in path.rglob("*.t*") if x.name.lower().startswith("sentiwordnet")]
        if len(found) != 1:
            raise ValueError(
                f"{path} has {len(found)} files named SentiWordNet*: name the one to read"
            )
        (path,) = found
    sums: dict[str, list[float]] = defaultdict(lambda: [0.0, 0.0])
    for where, line in numbered_lines(path, read_text(path)):
        if synset := _SYNSET.fullmatch(line.strip()):
            for term in synset[3].split():
                word, _, sense = term.rpartition("#")
                sums[word][0] += (float(synset[1]) - float(synset[2])) / int(sense)
                sums[word][1] += 1 / int(sense)
        elif sums and not line.lstrip().startswith("#"):
            raise ValueError(f"{where}: expected a SentiWordNet synset, got {line!r:.80}")
    if not sums:
        raise ValueError(f"{path} is not SentiWordNet's tab-separated file: it has no synset")
    return {word: total / weight for word, (total, weight) in sums.items()}
