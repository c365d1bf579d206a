"""A GPU's first use checks itself. Run with --device=cuda, or --device=pretend."""

import functools
import warnings
from contextlib import contextmanager

import pytest
import torch
from torch.testing import assert_close

import normfast
from normfast.decoding import step_graphs
from normfast.ops import backend as backends
from normfast.ops import fused_step
from normfast.ops.cuda import Cuda
from normfast.ops.reference import Reference, Scoring
from tests import tiny
from tests.gpu.test_loops import DETAILS, moved
from tests.hf.compare import VOCAB, prompts

pytestmark = pytest.mark.off_cpu
FAULTS = ["wrong", "raises"]
SAMPLING = {"do_sample": True, "seeds": [1, 2], "top_k": 9, "top_p": 0.9}
SEARCHES = {
    "_sample": SAMPLING,
    "_filter": SAMPLING | DETAILS,
    "_beam_step": {"num_beams": 2},
    "_attend": DETAILS,
}


def forget():
    for module in (backends, fused_step, step_graphs):
        for function in vars(module).values():
            getattr(function, "cache_clear", lambda: None)()


@pytest.fixture(autouse=True)
def new_process(monkeypatch, device):
    """No kernel has been used yet, and only the reference comes after the CUDA kernels."""
    monkeypatch.setitem(backends._BEST_FIRST, device.type, ("cuda",))
    forget()
    yield
    forget()


@contextmanager
def one_warning(*words):
    with warnings.catch_warnings(record=True, action="always") as caught:
        yield
    (message,) = (str(x.message) for x in caught if "normfast" in str(x.message))
    assert all(word in message for word in words), message


def no_launch(*_, **__):
    raise RuntimeError("no kernel image is available for execution on the device")


def spoil(monkeypatch, kind, launch, fault):
    """A wrong kernel reads its first input one column off."""
    right = getattr(kind, launch)

    def wrong(kernels, x, *rest):
        return right(kernels, x.roll(1, -1), *rest)

    monkeypatch.setattr(kind, launch, wrong if fault == "wrong" else no_launch)


def assert_generates(device, calls=2, **search):
    model = tiny.model("llama", vocab_size=VOCAB, num_hidden_layers=1)
    arguments = prompts(model, (3, 5)) | search | {"eos_token_id": None, "max_new_tokens": 4}
    expected, there = normfast.generate(model, **arguments), moved(model, device)
    for _ in range(calls):
        ours = normfast.generate(there, **arguments)
        if torch.is_tensor(ours):
            assert_close(ours, expected)
        else:
            for name in ("sequences", "scores", "logits"):
                assert_close(ours[name], expected[name], atol=5e-4, rtol=1e-4, check_device=False)


@functools.cache
def trained(folder, device):
    settings = {"steps": 2, "prompts_per_step": 2, "samples_per_prompt": 2, "max_new_tokens": 4}
    model = tiny.model("llama", num_hidden_layers=1)
    return tiny.train(folder, model, device=device, learning_rate=1e-3, **settings)


def assert_trains(device, folder):
    expected, ours = trained(folder.parent / "on the cpu", "cpu"), trained(folder, device)
    assert ours.samples == expected.samples
    for found, wanted in zip(ours.report["history"], expected.report["history"], strict=True):
        assert found | {"seconds": 0} == pytest.approx(wanted | {"seconds": 0}, rel=1e-2, abs=1e-3)
    assert any(record["gradient_norm"] > 0 for record in expected.report["history"])


@pytest.fixture(params=["generate", "train"])
def assert_right(request, device, tmp_path):
    if request.param == "train":
        return lambda: assert_trains(device, tmp_path)
    return lambda: assert_generates(device, **DETAILS)


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("launch", SEARCHES)
def test_generate_outlives_a_kernel(device, monkeypatch, launch, fault):
    spoil(monkeypatch, Cuda, launch, fault)
    with one_warning("using its reference back end", "its cuda back end failed"):
        assert_generates(device, **SEARCHES[launch])


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("launch", ["_sample", "_attend", "_loss"])
def test_train_outlives_a_kernel(device, monkeypatch, tmp_path, launch, fault):
    spoil(monkeypatch, Cuda, launch, fault)
    with one_warning("using its reference back end"):
        assert_trains(device, tmp_path)


def spoil_step(monkeypatch, program, fault, factor=-1):
    """A wrong program scales all that it writes, in the KV cache too."""
    right = fused_step._launch
    outputs = {"add_and_normalize": [2], "rotate_and_store": [6, 7], "activate": [3]}[program]

    def launch(name, programs, *arguments, **constants):
        if name == program and fault == "raises":
            no_launch()
        right(name, programs, *arguments, **constants)
        for index in outputs if name == program else ():
            arguments[index].mul_(factor)

    monkeypatch.setattr(fused_step, "_launch", launch)


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("program", ["add_and_normalize", "rotate_and_store", "activate"])
def test_the_packed_way_takes_over_from_a_fused_step(
    fused, assert_right, device, monkeypatch, program, fault
):
    spoil_step(monkeypatch, program, fault)
    with one_warning("using the packed way", program if fault == "wrong" else "no kernel image"):
        assert_right()
    assert normfast.explain(moved(tiny.model("llama"), device)).way == "packed"


def test_a_fault_smaller_than_a_bf16_steps_rounding_is_found(fused, device, monkeypatch):
    spoil_step(monkeypatch, "activate", "wrong", factor=1.05)
    model = moved(tiny.model("llama", num_hidden_layers=1).bfloat16(), device)
    with one_warning("activate differs"):
        normfast.generate(model, torch.tensor([[5, 6]]), min_new_tokens=2, max_new_tokens=2)


def test_a_fault_between_the_launches_of_a_step_is_found(fused, device, monkeypatch):
    right = step_graphs.run_step
    monkeypatch.setattr(step_graphs, "run_step", lambda *x, **y: right(*x, **y).roll(1, 1))
    with one_warning("the whole step differs"):
        assert_generates(device, **DETAILS)


@pytest.mark.parametrize("fault", ["stale", "replay raises", "capture raises"])
def test_eager_steps_take_over_from_a_graph(assert_right, monkeypatch, fault):
    method = "capture_begin" if fault == "capture raises" else "replay"
    broken = (lambda _: None) if fault == "stale" else no_launch
    monkeypatch.setattr(torch.cuda.CUDAGraph, method, broken)
    with one_warning("using eager steps"):
        assert_right()


@pytest.mark.parametrize("triton_too", [False, True])
def test_triton_comes_between_cuda_and_the_reference(fused, device, monkeypatch, triton_too):
    from normfast.ops import triton

    if device.type == "pretend":
        from tests.gpu.pretend import on_the_host

        monkeypatch.setattr(triton, "launch", on_the_host(triton.launch))
    monkeypatch.setitem(backends._BEST_FIRST, device.type, ("cuda", "triton"))
    for kind in [Cuda, triton.Triton][: 1 + triton_too]:
        spoil(monkeypatch, kind, "_sample", "wrong")
    logits = torch.randn(1, 50)
    with one_warning("using its reference" if triton_too else "using its triton"):
        assert normfast.sample(logits.to(device), temperature=0).item() == logits.argmax()


def losses_and_gradients(logits, targets, form):
    leaf, weights = logits.clone().requires_grad_(), targets.float() - 2
    if form == "entropy":
        head = torch.eye(logits.shape[1], dtype=logits.dtype, device=logits.device)
        loss = sum(normfast.token_logprobs(leaf, head, targets, softcap=9.0, entropy=True))
    else:
        options = {"reduction": "none", "inplace": form == "in place"}
        loss = normfast.scaled_cross_entropy(leaf * 1, targets, weights, **options)
    return loss.detach().cpu(), torch.autograd.grad(loss.sum(), leaf)[0].cpu()


@pytest.mark.parametrize("form", ["plain", "in place", "entropy"])
def test_a_loss_whose_gradient_alone_is_wrong(device, monkeypatch, form):
    right = Cuda._loss

    def launch(kernels, *arguments):
        right(kernels, *arguments)
        if (grad := arguments[6]) is not None:
            grad.mul_(1.01)

    monkeypatch.setattr(Cuda, "_loss", launch)
    inputs = torch.randn(20, 30), torch.arange(20)
    with one_warning("gradient differs"):
        ours = losses_and_gradients(*(x.to(device) for x in inputs), form)
    assert_close(ours, losses_and_gradients(*inputs, form))


def test_a_call_that_shows_nothing_does_not_count(device, monkeypatch):
    logits, ones = torch.randn(2, 30).to(device), torch.ones(2, device=device)
    spoil(monkeypatch, Cuda, "_loss", "wrong")
    with one_warning("the loss differs"):
        normfast.scaled_cross_entropy(logits[:0], ones[:0].long(), ones[:0])
        assert normfast.scaled_cross_entropy(logits, -100 * ones.long(), ones).item() == 0
        normfast.scaled_cross_entropy(logits, ones.long(), ones)


@pytest.mark.parametrize("change", ["dtype", "vocabulary", "settings"])
def test_another_path_through_a_kernel_is_checked_too(device, monkeypatch, change):
    logits = torch.randn(2, 30).to(device)
    normfast.sample(logits)
    spoil(monkeypatch, Cuda, "_sample", "wrong")
    logits = {"dtype": logits.half(), "vocabulary": logits[:, :20]}.get(change, logits)
    with one_warning("sample differs"):
        normfast.sample(logits, top_k=3 if change == "settings" else 0)


def test_later_calls_neither_compare_nor_sync(device, counted, monkeypatch):
    assert_generates(device, calls=1, **SAMPLING)
    with monkeypatch.context() as patch:
        for op in ("sample", "attention"):
            patch.setattr(Reference, op, no_launch)
        assert_generates(device, calls=1, **SAMPLING)
    logits = torch.randn(5, 30).to(device)
    normfast.sample(logits[:2], top_p=0.5)
    with counted() as tally:
        normfast.sample(logits, top_p=0.7)
    assert not tally.syncs


def test_the_check_takes_none_of_the_users_random_numbers(device):
    logits, runs = torch.zeros(3, 500, device=device), []
    for _ in range(2):
        torch.manual_seed(3)
        runs.append([normfast.sample(logits).tolist(), torch.rand(2, device=device).tolist()])
    assert runs[0] == runs[1]


def test_the_reference_is_given_only_a_few_rows(device, monkeypatch):
    right, sizes = Reference.cross_entropy, []

    def watched(kernels, logits, *rest):
        sizes.append(len(logits))
        return right(kernels, logits, *rest)

    monkeypatch.setattr(Reference, "cross_entropy", watched)
    ones = torch.ones(100, device=device)
    normfast.scaled_cross_entropy(torch.zeros(100, 10, device=device), ones.long(), ones)
    assert sizes == [8]


def test_right_kernels_raise_no_alarm(fused, device, dtype):
    """Flat rows are all ties. The scores of attention are in the thousands, as Qwen2's can be."""
    model = moved(tiny.model("gemma2", vocab_size=VOCAB).to(dtype), device)
    normfast.generate(model, **prompts(model, (3, 5)), **SAMPLING, min_length=8, max_length=8)
    for logits in (torch.zeros(3, 10), 1e-6 * torch.randn(3, 11), 300 * torch.randn(3, 12)):
        logits, targets = logits.to(device, dtype), torch.arange(3, device=device)
        normfast.sample(logits, top_p=0.3, return_logprobs=True)
        normfast.filter_logits(logits, top_p=0.3, min_p=1.0)
        normfast.beam_step(logits[None], torch.zeros(1, 3), 15)
        for form in ("in place", "entropy"):
            losses_and_gradients(logits, targets, form)
    states = (torch.randn(3, 8, 1, 64) + 30 * torch.randn(64)).to(device, dtype)
    slots, lengths = torch.arange(8, device=device).repeat(8, 1), torch.arange(1, 9, device=device)
    backends.select(states.device).attention(*states, slots, lengths, Scoring(0.125))
    assert backends.select(states.device).name == "cuda"
    assert normfast.explain(model).way == "native"


def test_logits_far_from_zero_raise_no_alarm(fused, device):
    """GPT-2's are, and bf16 then rounds them coarsely."""
    model = tiny.model("llama")
    model.lm_head.bias = torch.nn.Parameter(torch.full([tiny.VOCAB], -2000.0))
    model.lm_head.weight.data *= 2
    model = moved(model.bfloat16(), device)
    normfast.generate(model, torch.arange(5, 21).view(8, 2), min_new_tokens=2, max_new_tokens=2)
    assert normfast.explain(model).way == "native"


def test_one_draw_that_rounding_decides_is_no_alarm(device, monkeypatch):
    right, launches = Cuda._sample, []

    def launch(kernels, logits, *rest):
        launches.append(logits)
        return right(kernels, logits.roll(int(len(launches) == 1), -1), *rest)

    monkeypatch.setattr(Cuda, "_sample", launch)
    logits, seeds = 3 * torch.randn(2, 30), torch.arange(2)
    ours = normfast.sample(logits.to(device), seeds=seeds)
    assert_close(ours.cpu(), normfast.sample(logits, seeds=seeds))
    assert backends.select(ours.device).name == "cuda"


def test_a_first_call_under_the_users_capture_puts_the_check_off(device, monkeypatch):
    logits, graph = torch.eye(3, device=device), torch.cuda.CUDAGraph()
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin()
        try:
            tokens = normfast.sample(logits, temperature=0)
        finally:
            graph.capture_end()
    torch.cuda.synchronize()
    graph.replay()
    assert tokens.tolist() == [0, 1, 2]
    spoil(monkeypatch, Cuda, "_sample", "wrong")
    with one_warning("sample differs"):
        assert normfast.sample(logits, temperature=0).tolist() == [0, 1, 2]


def test_a_first_call_makes_no_sync_where_the_user_forbids_them(device):
    logits = torch.eye(3, device=device)
    torch.cuda.set_sync_debug_mode("error")
    try:
        tokens = normfast.sample(logits, temperature=0)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert tokens.tolist() == [0, 1, 2]


def test_a_first_call_in_a_traced_graph_is_checked(device, monkeypatch):
    """The compiler sees each op from outside, so the check runs when the graph does."""
    spoil(monkeypatch, Cuda, "_filter", "wrong")
    graphs, logits = [], torch.randn(3, 9)
    expected = torch.compile(
        lambda logits: normfast.filter_logits(logits, top_k=2),
        backend=lambda graph, _: graphs.append(graph) or graph,
        fullgraph=True,
    )(logits)
    with one_warning("filter_logits differs"):
        assert_close(graphs[0](logits.to(device))[0].cpu(), expected)


def test_running_out_of_memory_drops_no_back_end(device, monkeypatch):
    def launch(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(Cuda, "_sample", launch)
    logits = torch.eye(3, device=device)
    with pytest.raises(torch.OutOfMemoryError):
        normfast.sample(logits)
    assert backends.select(logits.device).name == "cuda"


def test_a_forced_back_end_that_is_wrong_is_an_error(device, monkeypatch):
    monkeypatch.setenv("NORMFAST_BACKEND", "cuda")
    spoil(monkeypatch, Cuda, "_sample", "wrong")
    with pytest.raises(RuntimeError, match=r"sample differs .* unset NORMFAST_BACKEND"):
        normfast.sample(torch.eye(3, device=device), temperature=0)
