"""How far raters agree."""

from normfast.metrics.intervals import Scores


def krippendorff_alpha(yes: Scores, no: Scores) -> float | None:
    """Return the agreement from each item's counts of votes: 1 is full, and 0 is chance.

    Unlike Fleiss' kappa it allows missing ratings. None if no two votes could have differed.
    """
    yes, no = yes[yes + no > 1], no[yes + no > 1]
    if not yes.sum() or not no.sum():
        return None
    observed = (yes * no / (yes + no - 1)).sum()
    return float(1 - observed * (yes.sum() + no.sum() - 1) / (yes.sum() * no.sum()))
