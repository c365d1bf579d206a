"""The workloads of greedy generation: a chat's turn, a long read, a batch and a long context."""

from functools import partial
from typing import NamedTuple

from torch import Tensor

from normfast.benchmarks import llama, machine, peers
from normfast.benchmarks.generation import logprobs, new_tokens
from normfast.benchmarks.subject import Subject
from normfast.benchmarks.timing import Entry, Workload, Workloads
from normfast.generation.generate import generate
from normfast.models.structure import context_length


class Size(NamedTuple):
    prompts: int
    length: int
    new: int


SIZES = {
    "chat": Size(1, 32, 64),
    "read": Size(1, 1024, 1),
    "batch": Size(16, 32, 32),
    "long": Size(1, 2048, 64),
}
# By how many nats the fp32 model may prefer its own choice to a precision's, on average.
_SLACK = {"float32": 0.01, "bfloat16": 0.1, "float16": 0.1, "int8": 0.3, "int4": 1.5}
_GREEDY, _CHECKED = {"do_sample": False}, 4  # rows


def _workload(
    subject: Subject, size: Size, dtype: str, llama_cpp: llama.LlamaCpp, other: peers.CTranslate2
) -> Workload:
    prompts, model = subject.prompts(size.prompts, size.length), subject.in_dtype(dtype)
    call = partial(new_tokens, ids=prompts, count=size.new, settings=_GREEDY)
    runs, installed = {"normfast": partial(call, generate, model)}, peers.installed()
    if "float" in dtype:
        runs["transformers"] = partial(call, type(model).generate, model)
    if "llama.cpp" in installed and llama.can_convert(model.config):
        name, run = (
            f"llama.cpp {llama.FILE_TYPES[dtype]}",
            partial(llama_cpp.generate, prompts, size.new),
        )
        # Which of its two attentions is the faster depends on the workload.
        runs |= {name: partial(run, False), f"{name}, flash attention": partial(run, True)}
    entries = {name: Entry(run) for name, run in runs.items()}
    if dtype in ("float32", "int8") and other.can_run:
        entries["CTranslate2"] = other.entry(prompts, size.new, _GREEDY)

    def is_right(new: Tensor) -> bool:
        if new.shape != (size.prompts, size.new):
            return False
        exact = logprobs(subject, prompts[:_CHECKED], new[:_CHECKED])
        regret = exact.amax(-1, keepdim=True) - exact.gather(-1, new[:_CHECKED, :, None])
        return bool(regret.mean() <= _SLACK[dtype])

    return Workload(entries, is_right, costs=machine.generation_costs(model, *size))


def workloads(subject: Subject) -> Workloads:
    room = context_length(subject.own)
    for dtype in dict.fromkeys([subject.dtype, "float32", "int8", "int4"]):
        others = llama.LlamaCpp(subject, llama.FILE_TYPES[dtype]), peers.CTranslate2(subject, dtype)
        for name, size in SIZES.items():
            if room is None or size.length + size.new - 1 <= room:
                title = "{} in {}, {} × {:,} + {}".format(name, dtype, *size)
                yield title, partial(_workload, subject, size, dtype, *others)
