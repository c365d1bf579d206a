"""A setting is declared once, and reaches its function, its docstring and its command."""

import inspect
import json
import pydoc
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import typer

import normfast
from normfast import cli
from normfast.cli.options import flags_of
from normfast.settings import Config, configured_by, setting

RELEASED = json.loads((Path(__file__).parent / "released_interface.json").read_text())
# The defaults that docs/upgrading.md lists as changed.
CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
RELEASED["functions"]["bench"]["defaults"]["model"] = repr(CHAT_MODEL)
RELEASED["commands"]["bench"]["--model"][0] = CHAT_MODEL
RELEASED["commands"]["generate"]["--max-new-tokens"][0] = None
for name in ("train", "evaluate"):
    RELEASED["functions"][name]["defaults"] |= {"max_new_tokens": "None", "stop": "'auto'"}
    RELEASED["commands"][name]["--max-new-tokens"][0] = None
    RELEASED["commands"][name]["--stop"][0] = "auto"


class Example(Config):
    title = "Example"

    name: str = setting("What it is called.", kw_only=False)
    count: int = setting("How many there are.", default=3, minimum=1)


@configured_by(Example)
def example(config: Example) -> dict:
    """Do something.

    Returns:
        Its settings.
    """
    return config.values()


def test_a_field_is_a_keyword_a_line_of_help_a_check_and_a_flag():
    assert json.dumps(example("a", count=np.int64(2))) == '{"name": "a", "count": 2}'
    assert str(inspect.signature(example)) == "(name: str, *, count: int = 3) -> dict"
    assert "    count: How many there are.\n\nReturns:" in example.__doc__
    with pytest.raises(ValueError, match="count must be an integer of at least 1, got 0"):
        example("a", count=0)
    app, seen = typer.Typer(), []
    app.command()(flags_of(Example)(lambda arguments: seen.append(example(**arguments))))
    app(["--name", "b", "--count", "5"], standalone_mode=False)
    assert seen == [{"name": "b", "count": 5}]


@pytest.mark.parametrize("name", RELEASED["functions"])
def test_released_arguments_keep_their_places_and_defaults(name):
    parameters = inspect.signature(getattr(normfast, name)).parameters
    positional = [x.name for x in parameters.values() if x.kind is x.POSITIONAL_OR_KEYWORD]
    released = RELEASED["functions"][name]
    assert positional[: len(released["positional"])] == released["positional"]
    assert {x: repr(parameters[x].default) for x in released["defaults"]} == released["defaults"]


@pytest.mark.parametrize("name", RELEASED["commands"])
def test_released_flags_keep_their_names_and_defaults(name):
    command = typer.main.get_command(cli.app)
    for word in name.split():
        command = command.commands[word]
    flags = {flag: x for x in command.params for flag in (*x.opts, *x.secondary_opts)}
    for flag, (default, is_required, repeats) in RELEASED["commands"][name].items():
        assert is_required or not flags[flag].required, flag  # to become optional breaks nothing
        assert flags[flag].multiple == repeats, flag
        assert default is None or flags[flag].default == default, flag


def test_help_on_train_opens_with_the_function():
    text = pydoc.plain(pydoc.render_doc(normfast.train))
    assert "normfast.train - Teach a language model" in text[:120]
    assert text.index("kl_weight: ") < text.index("PACKAGE CONTENTS")


def test_the_commands_load_without_transformers():
    code = "import sys, normfast.cli; sys.exit('transformers' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
