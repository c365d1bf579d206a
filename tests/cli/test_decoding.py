import json

from tests import tiny

STORY = "Al ran {0}x. Bo sat. Cy hid. Di won."


def stories(folder):
    (folder / "stories.txt").write_text("\n".join(map(STORY.format, range(8))))
    return folder / "stories.txt"


def test_study_prints_its_table_and_the_tuned_settings(command, tmp_path):
    code, out, _ = command(
        *("study", "--model", tiny.save_model(tmp_path / "model"), "--human", stories(tmp_path)),
        *("--output-dir", tmp_path / "study", "--method", "Top-K = 5", "--tune"),
        *("--prompt-tokens", 3, "--new-tokens", 3, "--sweep-texts", 2),
    )
    assert not code
    starts = ["Method", "human", "top_k=5", "top_p=", "top_k=", "temperature=", "Report:"]
    assert all(x.startswith(y) for x, y in zip(out.splitlines(), starts, strict=True))
    code, out, _ = command("ratings", "export", tmp_path / "study", "--output-dir", tmp_path / "r")
    assert not code and "from 1" in out


def test_a_trained_committee_steers_generate(command, tmp_path):
    model, folder = ("--model", tiny.save_model(tmp_path / "model")), tmp_path / "critics"
    code, out, _ = command(
        *("critics", "train", *model, "--corpus", stories(tmp_path), "--output-dir", folder),
        *("--critic", "style", "--updates", 1, "--num-beams", 2),
    )
    assert not code and out.startswith("style: weight")
    steer = ("generate", "Al ran.", *model, "--max-new-tokens", 5, "--seed", 1, "--critics", folder)
    results = [
        command(*steer, *extra)[:2]
        for extra in (
            ["--critic-weight", "style=0"],
            ["--critic-weight", "style=99"],
            ["--best-of", 4],
        )
    ]
    assert len({out for code, out in results if not code}) == 3
    assert not command(*steer, "--greedy", "--top-k", 3)[0]
    assert "such as norms=4" in command(*steer, "--critic-weight", "style")[0]


def test_summarize_takes_a_document_or_a_table(command, tmp_path):
    model, flow = tiny.save_model(tmp_path / "model", architecture="bart"), tmp_path / "flow"
    train = ("--corpus", stories(tmp_path), "--encoder", tiny.save_bert(tmp_path / "encoder"))
    assert "held-out pairs" in command("critics", "flow", *train, "--output-dir", flow)[1]
    shared = ("summarize", "--model", model, "--flow", flow, "--nli-model", "none")
    shared += ("--max-new-tokens", 4, "--candidates", 2)
    code, out, _ = command(*shared, "--documents", stories(tmp_path))
    rows = list(map(json.loads, out.splitlines()))
    assert not code and len(rows) == 8 and "flow" in rows[0]["candidates"][0]
    (tmp_path / "one.txt").write_text(STORY.format(0), encoding="utf-16")
    assert not command(*shared, tmp_path / "one.txt", "--output", tmp_path / "out.jsonl")[0]
    assert json.loads((tmp_path / "out.jsonl").read_text()) == rows[0]
