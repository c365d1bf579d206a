"""Noticing that the steps of a run have nothing to learn from."""

from normfast.evaluation.guards import History
from normfast.train.config import Settings

_STEPS = 3  # in a row, since one step's rewards may tie by chance


def stall_warning(history: History, settings: Settings) -> str | None:
    """Return why the latest steps gave no signal, or None if they gave one."""

    def lasts(name: str, value: float) -> bool:
        return [record.get(name) for record in history[-_STEPS:]] == [value] * _STEPS

    if settings.mask_truncated_completions and history[-1]["frac_truncated"] == 1:
        return (
            f"a step gave no signal: every completion was cut off at max_new_tokens="
            f"{settings.max_new_tokens}, and mask_truncated_completions left them all out of the "
            "loss. Raise max_new_tokens, or turn the masking off"
        )
    if settings.objective in ("rloo", "grpo") and lasts("frac_reward_zero_std", 1):
        return (
            f"the last {_STEPS} steps gave no signal: all the samples of each prompt got the same "
            "reward, or None. Read the completions that the reward is given, and check that they "
            "are not cut short by stop or max_new_tokens"
        )
    if lasts("gradient_norm", 0):
        return (
            f"the last {_STEPS} steps gave no signal: the objective's gradient was 0, so no "
            "weight moved"
        )
    return None
