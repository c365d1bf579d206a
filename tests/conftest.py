import os
import signal
import sys
import warnings
from contextlib import nullcontext
from dataclasses import replace
from functools import partial, partialmethod

import pytest
import torch
from hypothesis import HealthCheck, settings

from normfast.ops import backend as backends
from normfast.ops.cpu import BUILDS

CPU_BACKENDS = ["reference", "baseline", "avx2", "avx512"]


def pytest_addoption(parser):
    add = parser.addoption
    add("--device", default="cpu", choices=["cpu", "cuda", "pretend"], help="where tensors live")
    add("--backend", action="append", help="run only the conformance suite, on these back ends")
    add("--device-backend", help="the one back end for --device; the CPU keeps its own")
    add("--effort", type=float, default=1.0, help="scales the suite's draws, rows and examples")
    add("--instant-tracebacks", action="store_true", help="print each as soon as its test fails")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.failed and item.config.option.instant_tracebacks:
        item.config.get_terminal_writer().write(f"\n{report.longreprtext}\n", flush=True)
    return report


def pytest_configure(config):
    device, chosen = config.option.device, config.option.backend or []
    settings.register_profile(
        "seeded",
        derandomize=True,
        database=None,
        deadline=None,
        max_examples=max(4, round(60 * config.option.effort**0.5)),
        suppress_health_check=list(HealthCheck),
    )
    settings.load_profile("seeded")
    if device == "pretend":
        os.environ["TRITON_INTERPRET"] = "1"  # before anything imports Triton
        from tests.gpu import pretend

        pretend.install()
    elif device == "cpu" and "triton" in chosen:
        os.environ["TRITON_INTERPRET"] = "1"
        from tests.gpu import interpreter

        interpreter.install()
    elif device == "cpu" and "cuda" in chosen:
        from tests.gpu import emulation

        emulation.install()
        backends._BEST_FIRST["cpu"] += ("cuda",)
    if device != "cpu":  # or a wrong kernel would pass every test, on the next back end
        config.addinivalue_line("filterwarnings", "error:normfast is using .* failed")
    if only := config.option.device_backend:
        backends._BEST_FIRST[device] = (only,)
        if backends.select(torch.device(device)).name != only:
            raise pytest.UsageError(f"the {only} back end does not load on {device}")


def pytest_generate_tests(metafunc):
    if "backend" in metafunc.fixturenames:
        names = metafunc.config.option.backend or CPU_BACKENDS
        metafunc.parametrize("backend", names, indirect=True)


def pytest_collection_modifyitems(config, items):
    if config.option.device == "cpu":
        items[:] = [item for item in items if not item.get_closest_marker("off_cpu")]
    if config.option.backend:
        items[:] = [item for item in items if "backend" in item.fixturenames]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def device(request):
    return torch.device(request.config.option.device)


@pytest.fixture
def backend(request, monkeypatch, device):
    """Each back end and instruction set in turn, with new tensors made on its device."""
    if request.param in BUILDS:
        monkeypatch.setenv("NORMFAST_CPU_ISA", request.param)
    elif request.param in CPU_BACKENDS[1:]:
        pytest.skip(f"this CPU lacks {request.param}")
    else:
        monkeypatch.setenv("NORMFAST_BACKEND", request.param)
    with nullcontext() if device.type == "cpu" else device:
        yield request.param


@pytest.fixture
def scaled(request):
    """scaled(full, least): a count for this run's --effort."""
    return lambda full, least: max(least, round(full * request.config.option.effort))


@pytest.fixture(params=[torch.float32, torch.float16, torch.bfloat16], ids=["fp32", "fp16", "bf16"])
def dtype(request):
    return request.param


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.fixture
def interruptible():
    """A shell starts its background jobs with Ctrl-C ignored."""
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, handler)


@pytest.fixture
def command(monkeypatch, capsys):
    """Run `normfast ...`, and return its exit status or message, its output and its errors."""
    from normfast import cli

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["normfast", *map(str, arguments)])
        with pytest.raises(SystemExit) as stopped, warnings.catch_warnings():
            cli.main()
        return stopped.value.code, *capsys.readouterr()

    return run


@pytest.fixture
def tokens_fed(monkeypatch):
    """The number of tokens in each native or packed pass. A hook would change the model's way."""
    from normfast.decoding.packed import PackedModel
    from normfast.models.native import NativeModel

    fed = []

    def counting(call, model, tokens, *args, **kwargs):
        fed.append(len(tokens))
        return call(model, tokens, *args, **kwargs)

    for kind, name in ((PackedModel, "__call__"), (NativeModel, "embed")):
        monkeypatch.setattr(kind, name, partialmethod(partial(counting, getattr(kind, name))))
    return fed


@pytest.fixture(params=["fastest way", "packed way"])
def either_way(request, monkeypatch):
    """Runs a test again with no family's description, as a GPU would run it."""
    from normfast.models.families import FAMILIES

    for name, family in FAMILIES.items() if request.param == "packed way" else ():
        monkeypatch.setitem(FAMILIES, name, replace(family, description=None))
