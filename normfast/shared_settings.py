"""The settings that most of the public functions have."""

import os
from pathlib import Path
from typing import Any

from normfast.devices import Device
from normfast.settings import Config, Flag, setting

Folder = str | os.PathLike[str]
FILES = "TXT, CSV, TSV, JSONL, JSON or Parquet"
NEW_FOLDER = "A new or empty folder."
A_PATH = Flag(Path)
PATHS = Flag(list[Path])
MODEL_FLAG = Flag(str, help="A hub name or a folder.")


class Environment(Config):
    title = "General"

    device: Device = setting(
        "Where to run, such as cpu or cuda:1. By default a loaded model stays where it is, and "
        "one that is loaded by name goes to a CUDA GPU if there is one.",
        default=None,
        flag=Flag(str, help="Such as cpu or cuda:1. By default a CUDA GPU, or else the CPU."),
    )
    encoding: str | None = setting(
        "The encoding of the text files, such as cp1252. By default UTF-8.",
        default=None,
    )


class ModelEnvironment(Environment):
    tokenizer: Any = setting(
        "A tokenizer, or its name or folder, in place of the model's own. A loaded model needs it.",
        default=None,
        flag=Flag(str, help="A hub name or a folder, in place of the model's own tokenizer."),
    )
    progress: bool = setting("Show progress.", default=True)
