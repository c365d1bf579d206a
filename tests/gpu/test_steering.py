"""Critics and the study off the CPU. Run with --device=cuda, or --device=pretend."""

import pytest
import torch

import normfast
from normfast.critics.learned import LEARNED, word_vectors
from tests import tiny
from tests.gpu.test_loops import assert_as_on_cpu, moved
from tests.studies.test_run import study

pytestmark = pytest.mark.off_cpu


@torch.library.impl("aten::_thnn_fused_gru_cell", "CPU")
def gru_cell(inputs, hiddens, state, input_bias, hidden_bias):
    """The pretend device runs on the CPU's kernels, and torch has this one only for a GPU."""
    x, h = (inputs + input_bias).chunk(3, 1), (hiddens + hidden_bias).chunk(3, 1)
    reset, update = ((x[i] + h[i]).sigmoid() for i in (0, 1))
    return (x[2] + reset * h[2]).tanh().lerp(state, update), state.new_empty(0)


@pytest.mark.parametrize("how", [{"num_beams": 3}, {"best_of": 3}], ids=["search", "best_of"])
def test_critics_choose_as_on_a_cpu(device, how):
    model, tokenizer = tiny.model(), tiny.tokenizer()
    vectors = word_vectors(model.get_input_embeddings().weight)
    critics = [*(kind(vectors) for kind in LEARNED.values()), tiny.likes_e]
    ids = torch.tensor([[5, 6, 7], [8, 9, 10]])
    arguments = {"input_ids": ids, "tokenizer": tokenizer, "seeds": [1, 2], "max_new_tokens": 5}
    assert_as_on_cpu(model, device, normfast.generate, critics=critics, **arguments, **how)


def test_a_study_is_as_on_a_cpu(device, tmp_path):
    sizes = {"texts": 2, "sweep_texts": 0, "new_tokens": 4}
    here = study(tmp_path / "here", **sizes)["table"]
    there = study(tmp_path / "there", moved(tiny.model(), device), **sizes)["table"]
    for ours, expected in zip(there, here, strict=True):
        assert ours["perplexity"] == pytest.approx(expected["perplexity"], rel=1e-3)
