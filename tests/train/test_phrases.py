"""The penalty for stock phrases."""

from statistics import fmean

import pytest

from normfast.train.phrases import phrase_shares
from tests import tiny


class Pieces:
    """A tokenizer whose ids are the tokens' own texts."""

    def batch_decode(self, rows, skip_special_tokens):
        return ["" if skip_special_tokens and x == "<eos>" else x for (x,) in rows]


def shares(*rows, samples=1):
    ids = [row.split("|") for row in rows]
    found = phrase_shares(ids, samples, Pieces())
    return [part.tolist() for part in found.split(list(map(len, ids)))]


def test_only_the_token_that_ends_a_shared_trigram_has_a_share():
    found = shares("No|.| It| is| wise| not", "Well|,| it| is|\n|wise", "Go| on")
    assert found == [[0, 0, 0, 0, 0.5, 0], [0, 0, 0, 0, 0, 0.5], [0, 0]]


def test_a_first_token_is_shared_only_with_other_first_tokens():
    assert shares("So| go", "so| stay", "Not| so") == [[0.5, 0], [0.5, 0], [0, 0]]


def test_a_prompts_own_samples_do_not_count_and_a_row_counts_once():
    found = shares("a|a|a|a", "a|b", "a|a|a|a", "c", samples=2)
    assert found == [[0.5] * 4, [0.5, 0], [1, 0.5, 0.5, 0.5], [0]]
    assert shares("a|b", "a|b", samples=2) == [[0, 0], [0, 0]]


def test_layout_and_the_end_of_a_text_are_not_phrases():
    assert shares("\n|1|.|<eos>", "\n|1|.|<eos>") == [[0] * 4] * 2


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("objective", ["rloo", "grpo"])
def test_it_keeps_a_reward_from_making_one_opening_the_rule(tmp_path, objective):
    def commonest_share(penalty):
        seen = []

        def opens_with_a_letter(prompts, completions):
            seen.append(completions)
            return [float(x.strip().isalpha()) + x.strip().startswith("e") for x in completions]

        settings = {"learning_rate": 1e-2, "kl_weight": 0, "steps": 40, "max_new_tokens": 1}
        settings |= {"prompts_per_step": 8, "trainable": "all", "objective": objective}
        result = tiny.train(
            tmp_path / str(penalty), reward=opens_with_a_letter, phrase_penalty=penalty, **settings
        )
        rewards = [x["reward"] for x in result.report["history"]]
        assert fmean(rewards[-10:]) > 1.5 * fmean(rewards[:3])
        latest = [x for step in seen[-10:] for x in step]
        return max(map(latest.count, latest)) / len(latest)

    assert commonest_share(0) > 0.6 and commonest_share(20) < 0.3
