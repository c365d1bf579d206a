"""Pushing a run, to a stand-in for the hub on this machine."""

import base64
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import torch
import transformers
from huggingface_hub import constants

import normfast
from tests import tiny

pytestmark = pytest.mark.filterwarnings("ignore:the adapter's base model is not on the hub")


class StandIn(BaseHTTPRequestHandler):
    def reply(self, body, status=200):
        self.send_response(status)
        self.send_header("Content-Length", str(len(data := json.dumps(body).encode())))
        self.end_headers()
        self.wfile.write(data)

    def do_GET(self):
        files = [{"type": "file", "path": x, "size": 1, "oid": "0"} for x in self.server.files]
        self.reply(files if "/tree/" in self.path else {"id": "me/mine", **self.server.settings})

    def do_POST(self):
        body, hub = self.rfile.read(int(self.headers["Content-Length"])), self.server
        if self.headers["Authorization"] != "Bearer secret":
            return self.reply({"error": "Invalid credentials"}, 401)
        if self.path.endswith("/repos/create"):
            hub.created = json.loads(body)
            hub.settings = hub.settings or {"private": "private" in str(hub.created)}
            return self.reply({"url": f"{constants.ENDPOINT}/me/mine"})
        if "/preupload/" in self.path:
            regular = {"uploadMode": "regular", "shouldIgnore": False}
            return self.reply({"files": [x | regular for x in json.loads(body)["files"]]})
        if "/commit/" in self.path:
            lines = [json.loads(line) for line in body.splitlines()]
            for line in lines:
                if line["key"] == "deletedFile":
                    del hub.files[line["value"]["path"]]
            files = [line["value"] for line in lines if line["key"] == "file"]
            hub.files |= {x["path"]: base64.b64decode(x["content"]) for x in files}
        return self.reply({"commitUrl": f"{constants.ENDPOINT}/me/mine/commit/1", "commitOid": "1"})

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(monkeypatch):
    with HTTPServer(("127.0.0.1", 0), StandIn) as server:
        server.files, server.settings = {}, {}
        monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("HF_TOKEN", "secret")
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(scope="module")
def result(tmp_path_factory):
    """A run whose starting model and judges are in folders."""
    home = tmp_path_factory.mktemp("Ann's secrets")
    judges = [tiny.save_bert(home / name, ["toxic", "safe"]) for name in ("judge", "second")]
    settings = {"reward": [judges[0], tiny.likes_e], "second_judge": judges[1]}
    settings |= {"trainable": "lora", "eval_samples": 1, "relevance_encoder": None}
    return tiny.train(home / "run", tiny.save_model(home / "start"), **settings)


def download(hub, folder):
    for name, data in hub.files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(data)
    return folder


def test_what_arrives_is_the_trained_model_and_none_of_the_prompts(hub, result, tmp_path):
    assert result.push_to_hub("me/mine", private=True).endswith("/me/mine/commit/1")
    assert hub.created["name"] == "mine" and "private" in str(hub.created)
    assert not any(b"Di sees a dog" in data for data in hub.files.values())
    download(hub, tmp_path)
    assert tiny.same_weights(transformers.GPT2LMHeadModel.from_pretrained(tmp_path), result.model)
    assert {"README.md", "tokenizer.json"} < hub.files.keys()


def test_the_command_pushes_an_adapter_and_overwrites_only_if_asked(hub, result, command):
    push = "push", result.output_dir, "me/mine", "--adapter"
    assert command(*push)[0] == 0 and "adapter_model.safetensors" in hub.files
    assert "already has a model" in command(*push)[0]
    assert command(*push, "--overwrite")[0] == 0


def test_errors_name_their_cause(hub, result, command, monkeypatch, tmp_path):
    with pytest.raises(FileNotFoundError, match="is not a run"):
        normfast.push_to_hub(tmp_path, "me/mine")
    monkeypatch.setenv("HF_TOKEN", "wrong")
    assert "401" in command("push", result.output_dir, "me/mine")[0] and not hub.files


def test_a_model_pushed_over_its_adapter_gives_its_own_logits(hub, result, tmp_path):
    result.push_to_hub("me/mine", adapter=True)
    result.push_to_hub("me/mine", overwrite=True)
    opened = transformers.AutoModelForCausalLM.from_pretrained(download(hub, tmp_path))
    ids = torch.tensor([[4, 5, 6]])
    torch.testing.assert_close(opened(ids).logits, result.model(ids).logits)


@pytest.mark.parametrize("part", ["model", "adapter"])
def test_nothing_of_the_old_model_outlasts_an_overwrite(hub, result, part):
    old = ["model-00001-of-00002.safetensors", "model.safetensors.index.json", "model.safetensors"]
    old += ["pytorch_model.bin", "onnx/model.onnx", "q4.gguf", "other/adapter_config.json"]
    old += ["config.json", "chat_template.jinja", "added_tokens.json", "tokenizer.model"]
    others = {".gitattributes", "LICENSE", "images/logo.png", "results.json"}
    hub.files = dict.fromkeys([*old, *others], b"old")
    result.push_to_hub("me/mine", adapter=part == "adapter", overwrite=True)
    assert {name for name, data in hub.files.items() if data == b"old"} == others


def test_weights_of_any_format_need_overwrite(hub, result):
    hub.files = {"q4.gguf": b"old"}
    with pytest.raises(FileExistsError, match="already has a model"):
        result.push_to_hub("me/mine")


def test_a_private_push_to_a_public_repository_is_refused(hub, result, command):
    hub.settings = {"private": False}
    assert "exists and is public" in str(command("push", result.output_dir, "me/mine", "--private"))
    assert not hub.files
    hub.settings = {"private": True}
    assert command("push", result.output_dir, "me/mine", "--private")[0] == 0


@pytest.mark.parametrize("adapter", [False, True])
def test_no_local_path_is_uploaded(hub, result, adapter):
    result.push_to_hub("me/mine", adapter=adapter)
    assert [name for name, data in hub.files.items() if b"secrets" in data] == []
    assert b"(local): safe + likes_e" in hub.files["README.md"]
    opened = transformers.AutoModelForCausalLM.from_pretrained(result.output_dir / "adapter")
    assert opened.peft_config  # the run's own folder still names its base


RELEASED_CARD = """---
library_name: peft
---

# `/home/ann/my models/start`, tuned with normfast 0.1.0

It was trained by reinforcement learning against the reward `0.5 × runs/judge: ok + org/judge: ok`.
My own note on `/think`.

| Setting | Value |
| --- | --- |
| model | `/home/ann/my models/start` |
| reward | `0.5 × runs/judge: ok + org/judge: ok` |
| objective | `Mine(table=PosixPath('../ann/table.csv'))` |
"""


def stored_run(result, folder, base):
    """Copy the run's adapter, with that base and a card in the words of the first release."""
    adapter = shutil.copytree(result.output_dir / "adapter", folder / "runs/mine/adapter")
    (folder / "runs/judge").mkdir()
    (adapter / "README.md").write_text(RELEASED_CARD)
    config = json.loads((adapter / "adapter_config.json").read_text())
    config["base_model_name_or_path"] = base
    (adapter / "adapter_config.json").write_text(json.dumps(config))
    (adapter / ".partial-x").mkdir()
    (adapter / ".partial-x/README.md").write_text(RELEASED_CARD)
    return adapter.parent


def test_no_local_path_is_uploaded_from_a_run_of_an_earlier_release(hub, result, tmp_path):
    run = stored_run(result, tmp_path, "/home/ann/my models/start")
    with pytest.warns(UserWarning, match="base model is not on the hub"):
        normfast.push_to_hub(run, "me/mine", adapter=True)
    assert [x for x, data in hub.files.items() if b"/ann/" in data or b"runs/" in data] == []
    card = hub.files["README.md"].decode()
    assert "`0.5 × (local): ok + org/judge: ok`" in card and "My own note on `/think`." in card
    assert (run / "adapter/README.md").read_text() == RELEASED_CARD


def test_a_base_model_in_the_hubs_cache_gets_its_hub_name(hub, result, tmp_path):
    run = stored_run(result, tmp_path, "/home/ann/hub/models--org--base-1.5/snapshots/0a1b")
    normfast.push_to_hub(run, "me/mine", adapter=True)
    assert json.loads(hub.files["adapter_config.json"])["base_model_name_or_path"] == "org/base-1.5"


def test_an_adapter_does_not_replace_its_own_base_model(hub, result, tmp_path):
    hub.files, run = {"model.safetensors": b"old"}, stored_run(result, tmp_path, "me/mine")
    with pytest.raises(ValueError, match="the model that the adapter needs"):
        normfast.push_to_hub(run, "me/mine", adapter=True, overwrite=True)
    assert hub.files == {"model.safetensors": b"old"}
