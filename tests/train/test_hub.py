"""Pushing a run, to a stand-in for the hub on this machine."""

import base64
import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import transformers
from huggingface_hub import constants

import normfast
from tests import tiny


class StandIn(BaseHTTPRequestHandler):
    def reply(self, body, status=200):
        self.send_response(status)
        self.send_header("Content-Length", str(len(data := json.dumps(body).encode())))
        self.end_headers()
        self.wfile.write(data)

    def do_GET(self):
        files = [{"type": "file", "path": x, "size": 1, "oid": "0"} for x in self.server.files]
        self.reply(*[files] if "/tree/" in self.path else ({}, 404))

    def do_POST(self):
        body, hub = self.rfile.read(int(self.headers["Content-Length"])), self.server
        if self.headers["Authorization"] != "Bearer secret":
            return self.reply({"error": "Invalid credentials"}, 401)
        if self.path.endswith("/repos/create"):
            hub.created = json.loads(body)
            return self.reply({"url": f"{constants.ENDPOINT}/me/mine"})
        if "/preupload/" in self.path:
            regular = {"uploadMode": "regular", "shouldIgnore": False}
            return self.reply({"files": [x | regular for x in json.loads(body)["files"]]})
        if "/commit/" in self.path:
            lines = (json.loads(line) for line in body.splitlines())
            files = [line["value"] for line in lines if line["key"] == "file"]
            hub.files |= {x["path"]: base64.b64decode(x["content"]) for x in files}
        return self.reply({"commitUrl": f"{constants.ENDPOINT}/me/mine/commit/1", "commitOid": "1"})

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(monkeypatch):
    with HTTPServer(("127.0.0.1", 0), StandIn) as server:
        server.files = {}
        monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("HF_TOKEN", "secret")
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(scope="module")
def result(tmp_path_factory):
    return tiny.train(tmp_path_factory.mktemp("run"), trainable="lora", eval_samples=1)


def test_what_arrives_is_the_trained_model_and_none_of_the_prompts(hub, result, tmp_path):
    assert result.push_to_hub("me/mine", private=True).endswith("/me/mine/commit/1")
    assert hub.created["name"] == "mine" and "private" in str(hub.created)
    for name, data in hub.files.items():
        (tmp_path / name).write_bytes(data)
        assert b"Di sees a dog" not in data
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
