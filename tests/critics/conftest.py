import pytest
import torch

import normfast
from normfast.critics.learned import LEARNED, word_vectors
from normfast.critics.readers import Entailment
from tests import tiny


@pytest.fixture(scope="session")
def nli(tmp_path_factory):
    torch.manual_seed(0)
    labels = ["contradiction", "entailment", "neutral"]
    return str(tiny.save_bert(tmp_path_factory.mktemp("nli"), labels))


@pytest.fixture
def committee(nli):
    """Untrained, with every published critic."""
    vectors = word_vectors(tiny.model().get_input_embeddings().weight)
    critics = {name: kind(vectors).requires_grad_(False) for name, kind in LEARNED.items()}
    critics["entailment"] = Entailment(tiny.tokenizer(), nli)
    return normfast.Committee(critics, tiny.tokenizer(), {"style": 2.5})


@pytest.fixture
def stories(tmp_path):
    """Each is about its own letter, and says nothing twice."""
    path = tmp_path / "stories.txt"
    lines = [
        f"{x * 3} ran {n}x. {x * 3} sat. {x * 3} hid. {x * 3} won."
        for x in "BCDFGHJKLMNPQVWZ"
        for n in range(10)
    ]
    path.write_text("\n".join(lines))
    return path
