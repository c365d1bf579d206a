import pytest
import torch
from hypothesis import HealthCheck, settings

from normfast.ops.cpu import BUILDS

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(params=["reference", "baseline", "avx2", "avx512"])
def backend(request, monkeypatch):
    """Each back end and instruction set in turn."""
    if request.param == "reference":
        monkeypatch.setenv("NORMFAST_BACKEND", "reference")
    elif request.param in BUILDS:
        monkeypatch.setenv("NORMFAST_CPU_ISA", request.param)
    else:
        pytest.skip(f"this CPU lacks {request.param}")
    return request.param


@pytest.fixture(params=[torch.float32, torch.float16, torch.bfloat16], ids=["fp32", "fp16", "bf16"])
def dtype(request):
    return request.param


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)
