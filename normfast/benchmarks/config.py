"""The settings of `normfast.bench`."""

from collections.abc import Callable, Sequence
from typing import Any

from normfast.settings import Config, Flag, setting
from normfast.shared_settings import A_PATH, Folder

BENCH_MODEL, BENCH_ROUNDS = "HuggingFaceTB/SmolLM2-135M-Instruct", 5


class BenchConfig(Config):
    title = "Benchmark"

    model: Folder = setting(
        "A causal model or an encoder-decoder, as a hub name or a folder.",
        default=BENCH_MODEL,
        kw_only=False,
        flag=Flag(str),
    )
    only: str | Sequence[str] = setting(
        'Keep the workloads whose names contain one of these, such as "chat" or "int8".',
        default=(),
        flag=Flag(list[str]),
    )
    rounds: int = setting("How many times each entry is timed.", default=BENCH_ROUNDS, minimum=1)
    threads: int | None = setting(
        "The threads of every entry. By default torch's.", default=None, minimum=1
    )
    output_dir: Folder | None = setting(
        "A new or empty folder, for the record, a table and a page of plots.",
        default=None,
        flag=A_PATH,
    )
    callback: Callable[[dict[str, Any]], object] | None = setting(
        "A function that is given each workload's results as it ends.", default=None, flag=None
    )
