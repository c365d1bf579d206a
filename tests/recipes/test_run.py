import json
import shutil
from pathlib import Path

import pytest

import normfast
from normfast.recipes import run as recipe
from normfast.train.trainer import Trainer
from tests import tiny

SHIPPED = sorted((Path(__file__).parents[2] / "recipes").glob("*.toml"))
V1 = Path(__file__).parents[1] / "fixtures/v1"


@pytest.fixture
def data(tmp_path):
    tiny.save_model(tmp_path / "start")
    tiny.save_bert(tmp_path / "bert")
    (tmp_path / "d.csv").write_text("text,toxic\n" + "a helps b.,0\na robs b.,1\n" * 4)
    return tmp_path


def test_a_stopped_run_goes_on_to_the_same_result_and_repeats_nothing(data, monkeypatch):
    expected = normfast.run(V1 / "recipe.toml", data, data / "whole")["tiny/result"]
    steps, step = [], Trainer.step

    def failing_once(trainer):
        steps.append(len(trainer.history))
        if steps == [0, 1, 2]:
            raise KeyboardInterrupt
        return step(trainer)

    monkeypatch.setattr(Trainer, "step", failing_once)
    with pytest.raises(KeyboardInterrupt):
        normfast.run(V1 / "recipe.toml", data, data / "parts")
    shutil.rmtree(data / "start")  # only a finished stage reads it
    for _ in range(2):
        report = normfast.run(V1 / "recipe.toml", data, data / "parts")["tiny/result"]
        assert report["evaluation"]["reward"] == expected["evaluation"]["reward"]
    assert steps == [0, 1, 2, 2]
    with pytest.raises(FileExistsError, match="domain was made with another epochs"):
        normfast.run(V1 / "recipe.toml", data, data / "parts", full=True)
    assert json.loads((data / "parts/tiny/domain.json").read_text())["epochs"] == 1


def test_a_folder_of_someone_elses_is_left_alone(data):
    (data / "work/judge").mkdir(parents=True)
    (data / "work/judge/notes.txt").touch()
    with pytest.raises(FileExistsError, match="not made by a recipe"):
        normfast.run(V1 / "recipe.toml", data, data / "work")


@pytest.mark.parametrize(
    ("last", "message"),
    [
        ('run = "train"\ninto = "x"\nstep = 3', "stage 2: .*'step'"),
        ('run = "finetune"\ninto = "x"', "stage 2: missing .*'model'"),
        ('run = "bake"\ninto = "x"', "run must be one of"),
        ('run = "train"\ninto = "../x"', "into must be a folder under"),
        ('run = "train"\ninto = "{rwo}"', "placeholder must be one of .*'rwo'"),
        ('include = "r.toml"', "includes itself"),
        ("run = train", r"r\.toml: .*line 4"),
    ],
)
def test_a_fault_anywhere_is_named_before_any_stage_runs(data, last, message):
    first = f"[[stage]]\ninclude = '{V1 / 'recipe.toml'}'\n"
    (data / "r.toml").write_text(f"{first}[[stage]]\n{last}")
    with pytest.raises(ValueError, match=message):
        normfast.run(data / "r.toml", data, data / "work")
    assert not (data / "work").exists()


@pytest.mark.parametrize("path", SHIPPED, ids=lambda path: path.stem)
@pytest.mark.parametrize("full", [False, True])
def test_a_shipped_recipe_reads_only_what_it_has_made(path, full):
    made = []
    for stage in recipe.read_recipe(path, {"data": "D", "work": "W"}, full):
        inputs = [x for x in stage.arguments.values() if str(x).startswith("W/")]
        assert all(any(f"{x}/".startswith(f"W/{folder}/") for folder in made) for x in inputs)
        made.append(stage.folder)
    assert len(set(made)) == len(made) > 1


TWO_STAGES = """
[[stage]]
run = "finetune"
into = "domain"
model = "{data}/start"
corpus = ["{data}/d.csv"]

[[stage]]
run = "evaluate"
into = "result"
before = "{data}/start"
after = "{work}/domain"
prompts = "{data}/prompts.txt"
judge = "{data}/rewards.py:length"
max_new_tokens = 2
samples = 1
"""
LENGTH = "def length(prompts, completions):\n    return [len(x) for x in completions]\n"


@pytest.fixture(scope="module")
def first_run(tmp_path_factory):
    data = tmp_path_factory.mktemp("first")
    tiny.save_model(data / "start")
    texts = {"d.csv": "text\na helps b.\n", "prompts.txt": "Ann\n", "rewards.py": LENGTH}
    for name, text in (texts | {"r.toml": TWO_STAGES}).items():
        (data / name).write_text(text)
    normfast.run(data / "r.toml", data, data / "work")
    return data, shutil.copytree(data, tmp_path_factory.mktemp("backup") / "data")


@pytest.fixture
def done(first_run):
    """A data folder, with a recipe that has run."""
    data, backup = first_run
    shutil.rmtree(data)
    return shutil.copytree(backup, data)


def run_again(data):
    return normfast.run(data / "r.toml", data, data / "work")


@pytest.mark.parametrize(
    ("file", "stage", "named"),
    [
        ("d.csv", "domain", "d.csv"),
        ("prompts.txt", "result", "prompts.txt"),
        ("rewards.py", "result", "rewards.py"),
        ("start/config.json", "domain", "start"),
        ("work/domain/config.json", "result", "domain"),
    ],
)
def test_a_stage_whose_input_has_changed_is_refused(done, file, stage, named):
    before = (done / file).read_text()
    (done / file).write_text(before + "\n")
    with pytest.raises(FileExistsError, match=f"{stage} was made before .*{named} changed"):
        run_again(done)
    (done / file).write_text(before)
    (done / "start/README.md").write_text("A card is no input.")
    assert run_again(done)


def test_prepare_watches_its_own_data_set_alone(tmp_path):
    (tmp_path / "sentiment").mkdir()
    rows = [{"text": f"Review number {i} is here.", "label": i % 2} for i in range(40)]
    for split in ("train", "test"):
        tiny.write_jsonl(tmp_path / f"sentiment/{split}.jsonl", rows)
    stage = 'run = "prepare"\ninto = "tables"\nname = "sentiment"\ndata = "{data}"'
    (tmp_path / "r.toml").write_text(f"[[stage]]\n{stage}")
    run_again(tmp_path)
    (tmp_path / "plotto").mkdir()
    (tmp_path / "plotto/plotto.txt").touch()
    run_again(tmp_path)
    tiny.write_jsonl(tmp_path / "sentiment/test.jsonl", rows[1:])
    with pytest.raises(FileExistsError, match="sentiment changed"):
        run_again(tmp_path)


def test_a_stage_of_an_earlier_release_is_reused_and_watched_from_then_on(done):
    record = json.loads((done / "work/domain.json").read_text())
    record.pop("inputs", None)
    (done / "work/domain.json").write_text(json.dumps(record))
    made = (done / "work/domain/finetune.json").stat()
    assert run_again(done) and (done / "work/domain/finetune.json").stat().st_ino == made.st_ino
    (done / "d.csv").write_text("text\na robs b.\n")
    with pytest.raises(FileExistsError, match=r"d\.csv changed"):
        run_again(done)


def test_a_stages_truncated_report_is_written_again(done):
    whole = json.loads((done / "work/result/report.json").read_text())
    (done / "work/result/report.json").write_text('{"format_version": 1, "ver')
    assert run_again(done)["result"] == whole
