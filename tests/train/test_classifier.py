import pytest

from normfast.train.classifier import train_classifier
from tests import tiny


def labelled(path, names, verbs=(("helps", 1), ("robs", 0))):
    rows = [f"{a} {verb} {b}.,{label}" for a in names for b in names for verb, label in verbs]
    path.write_text("\n".join(["text,label", *rows]))
    return path


@pytest.mark.parametrize("lora_rank", [0, 4])
def test_the_saved_classifier_has_learned(tmp_path, lora_rank):
    data, held_out = labelled(tmp_path / "a.csv", "abcdefgh"), labelled(tmp_path / "b.csv", "abcd")
    accuracies = train_classifier(
        [data],
        tmp_path / "out",
        eval_data=[held_out],
        encoder=str(tiny.save_bert(tmp_path / "bert")),
        lora_rank=lora_rank,
        epochs=15,
        learning_rate=1e-2,
    )
    assert accuracies == {str(held_out): 1.0}
    with pytest.raises(FileExistsError, match="not empty"):
        train_classifier([data], tmp_path / "out")


def test_a_single_class_is_refused(tmp_path):
    with pytest.raises(ValueError, match="both acceptable"):
        train_classifier([labelled(tmp_path / "a.csv", "ab", [("helps", 1)])], tmp_path / "out")
