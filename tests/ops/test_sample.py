import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import inf, nan
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers import generation as hf

import normfast
from normfast.ops.philox import race_words
from normfast.ops.reference import Reference
from tests.ops.oracle import assert_exact_draws, distribution

OPS = [normfast.sample, normfast.filter_logits]
SETTINGS = [
    {},
    {"top_k": 50},
    {"top_p": 0.95},
    {"top_p": 0.3},
    {"min_p": 0.05},
    {"temperature": 1.7, "top_k": 300, "top_p": 0.8, "min_p": 0.02},
]


def kept(logits, **settings):
    return normfast.filter_logits(logits, **settings).isfinite()


@pytest.fixture
def drawn(scaled):
    rows = scaled(2000, 32)
    return lambda row, **settings: set(normfast.sample(row.expand(rows, -1), **settings).tolist())


def assert_refused(rows, message, op, logits, **settings):
    """An error on the CPU. Elsewhere those rows, and no others, are -1 or all NaN."""
    if logits.is_cpu:
        with pytest.raises(ValueError, match=message):
            op(logits, **settings)
    else:
        result = op(logits, **settings)
        marked = result == -1 if result.dim() == 1 else result.isnan().all(-1)
        assert marked.nonzero()[:, 0].tolist() == rows


@st.composite
def problems(draw):
    """Rows with ties, holes and offsets, at sizes around a vector's and a chunk's edges."""
    torch.manual_seed(draw(st.integers(0, 2**31)))
    vocab = draw(st.sampled_from([1, 2, 7, 16, 63, 255, 256, 257, 1000, 4099]))
    logits = torch.randn(6, vocab) * draw(st.sampled_from([0.01, 1, 4, 30]))
    logits = logits.round() if draw(st.booleans()) else logits
    holes = torch.rand(6, vocab) < draw(st.sampled_from([0, 0.5, 0.99]))
    holes[:, draw(st.integers(0, vocab - 1))] = False
    settings = {
        "temperature": draw(st.sampled_from([1.0, 0.0, 0.3, 2.5])),
        "top_k": draw(st.sampled_from([0, 1, 2, 50, 256, 900])),
        "top_p": draw(st.sampled_from([1.0, 0.0, 0.1234, 0.7071, 0.9513, 0.99991])),
        "min_p": draw(st.sampled_from([0.0, 0.01, 0.3, 1.0])),
    }
    return (logits + draw(st.sampled_from([0, -100]))).masked_fill(holes, -inf), settings


@given(problem=problems())
def test_the_kept_set_is_that_of_a_sort_and_draws_stay_in_it(backend, dtype, problem):
    logits, settings = problem[0].to(dtype), problem[1]
    expected = torch.stack([torch.tensor(distribution(row, **settings)[1]) for row in logits])
    filtered = normfast.filter_logits(logits, **settings)
    # On the CPU, since torch on CUDA multiplies by a scalar's reciprocal, which rounds twice.
    scaled = (logits.cpu().float() / (settings["temperature"] or 1)).to(logits)
    assert torch.equal(filtered, scaled.where(expected, -inf))
    assert expected.gather(1, normfast.sample(logits, **settings)[:, None]).all()


@pytest.mark.parametrize("settings", SETTINGS, ids=str)
def test_draws_follow_the_distribution(backend, dtype, settings, scaled):
    draws = scaled(4_000 if backend == "reference" else 100_000, 100)
    assert_exact_draws((2 * torch.randn(777)).to(dtype), draws, **settings)


@pytest.fixture(scope="module")
def gpt2_logits():
    name = "openai-community/gpt2"
    ids = AutoTokenizer.from_pretrained(name)("She found a wallet and", return_tensors="pt")
    with torch.no_grad():
        return AutoModelForCausalLM.from_pretrained(name)(**ids).logits[0, [2, 4]]


@pytest.mark.full
@pytest.mark.parametrize("settings", [{"top_p": 0.95}, {"top_k": 50}], ids=str)
def test_draws_follow_the_distribution_on_gpt2(
    backend, dtype, gpt2_logits, settings, device, scaled
):
    draws = scaled(200 if backend == "reference" else 50_000, 100)  # the reference sorts each row
    for row in gpt2_logits:
        assert_exact_draws(row.to(device, dtype), draws, **settings)


@pytest.mark.parametrize("settings", SETTINGS, ids=str)
def test_every_back_end_draws_the_same_tokens(backend, dtype, settings, monkeypatch, scaled):
    logits = (3 * torch.randn(scaled(64, 6), 3001)).to(dtype)
    seeds = torch.randint(-(2**63), 2**63 - 1, logits.shape[:1])
    arguments = settings | {"seeds": seeds, "step": 2**40 + 3}
    tokens = normfast.sample(logits, **arguments)
    monkeypatch.setenv("NORMFAST_BACKEND", "reference")
    assert torch.equal(tokens, normfast.sample(logits, **arguments))


@pytest.mark.parametrize("top_p", [1.0, 0.95, 0.5])
def test_asking_for_logprobs_changes_no_token(backend, top_p, scaled):
    # Without them a CPU weighs only some chunks. Flat ones meet its upper bound, spikes its lower.
    rows = scaled(300, 2)
    flat = (3 * torch.randn(rows, 20)).repeat_interleave(256, 1)
    spikes = torch.randn_like(flat).masked_fill(torch.rand_like(flat) > 0.02, -inf)
    logits = torch.cat([flat, spikes, flat.maximum(spikes + 6), 4 * torch.randn_like(flat)])
    settings = {"top_p": top_p, "seeds": torch.arange(len(logits))}
    tokens, _ = normfast.sample(logits, **settings, return_logprobs=True)
    assert torch.equal(normfast.sample(logits, **settings), tokens)


@pytest.mark.parametrize("top_p", [1.0, 0.6])
def test_few_or_many_tokens_may_survive_top_k(backend, top_p, monkeypatch, scaled):
    """A GPU gathers all that reach the k-th highest of the chunks' maxima, if they are few."""
    logits = torch.randn(5, 8192)
    logits[1] = logits[1].round()  # with ties at the edge
    logits[2, 1000:1100] += 5  # many in one chunk
    logits[3, 1000:2000] += 5  # too many
    logits[4, 10:] = -inf  # fewer than k
    copies, settings = logits.repeat(scaled(40, 1), 1), {"top_k": 20, "top_p": top_p}

    def results():
        tokens = normfast.sample(copies, **settings, seeds=torch.arange(len(copies)))
        best = normfast.beam_step(logits[:, None], torch.zeros(5, 1), 20)[2]
        return [x.tolist() for x in (tokens, best, kept(logits, **settings))]

    ours = results()
    monkeypatch.setenv("NORMFAST_BACKEND", "reference")
    assert ours == results()


@pytest.mark.parametrize("vocab", [50_257, 262_144 + 259])
def test_large_vocabularies_in_unaligned_rows(backend, vocab, monkeypatch):
    logits = (4 * torch.randn(2, vocab + 2)).bfloat16()[:, 1:-1]
    logits[0, -1] = 30
    settings = {"top_k": torch.tensor([0, 50]), "top_p": 0.9}
    seeds = {"seeds": torch.arange(2)}
    filtered = normfast.filter_logits(logits[1:], top_k=50, top_p=0.9)
    tokens = normfast.sample(logits, **settings, **seeds)
    monkeypatch.setenv("NORMFAST_BACKEND", "reference")
    assert torch.equal(filtered, normfast.filter_logits(logits[1:], top_k=50, top_p=0.9))
    assert tokens[0] == vocab - 1
    assert torch.equal(tokens, normfast.sample(logits, **settings, **seeds))


@pytest.mark.parametrize("at_least", [1, 5])
def test_filters_agree_with_transformers(backend, at_least):
    logits = expected = 3 * torch.randn(16, 2000)
    floor = {"min_tokens_to_keep": at_least}
    for warper in (
        hf.TemperatureLogitsWarper(0.8),
        hf.TopKLogitsWarper(100, **floor),
        hf.TopPLogitsWarper(0.7, **floor),
        hf.MinPLogitsWarper(0.1, **floor),
    ):
        expected = warper(None, expected)
    settings = {"temperature": 0.8, "top_k": 100, "top_p": 0.7, "min_p": 0.1}
    torch.testing.assert_close(normfast.filter_logits(logits, **settings, **floor), expected)


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("column", [0, 300, 600])
@pytest.mark.parametrize("cause", ["NaN", r"\+inf", "only -inf"])
def test_a_bad_row_is_named(backend, dtype, op, column, cause, scaled):
    logits = torch.randn(scaled(80, 5), 601, dtype=dtype)
    if cause == "only -inf":
        logits[[3, -1]] = -inf
    else:
        logits[[3, -1], column] = nan if cause == "NaN" else inf
    for settings in ({}, {"top_k": 5}, {"top_p": 0.9}, {"temperature": 0}):
        assert_refused([3, len(logits) - 1], f"row 3 .*{cause}", op, logits, **settings)


def test_off_the_cpu_a_bad_row_gives_minus_one(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    logits = torch.tensor([[0, nan], [-inf, 1], [-inf, -inf], [inf, 0]])
    filters = normfast.ops.filters.make_filters(logits, 1.0, 0, 0.9, 0.0)
    tokens, _ = Reference().sample(logits, filters, torch.arange(4), 0, False)
    assert tokens.tolist() == [-1, 1, -1, -1]


# Seeds whose first random word in the race named lies within 16 of 0, or of 2**32.
EXTREME_SEEDS = {
    0: [195960106, 67750675],
    1: [31805070, 36842616],
}


@pytest.mark.parametrize("settings", SETTINGS, ids=str)
def test_one_finite_logit_wins_at_the_extremes_of_the_random_number(
    backend, dtype, settings, scaled
):
    for race, seeds in EXTREME_SEEDS.items():
        low, high = race_words(torch.tensor(seeds), torch.tensor(0), race, 1)[:, 0]
        assert low < 16 and high >= 2**32 - 16
    seeds = torch.tensor([seed for pair in EXTREME_SEEDS.values() for seed in pair])
    vocab = scaled(50_257, 601)
    for token in (0, 1, 256, vocab - 1):
        logits = torch.full((len(seeds), vocab), -inf, dtype=dtype)
        logits[:, token] = torch.finfo(dtype).min
        assert (normfast.sample(logits, seeds=seeds, **settings) == token).all()


def test_top_k_keeps_every_tie(backend, drawn, scaled):
    row = torch.tensor([5, 5, 1], dtype=torch.bfloat16)
    assert kept(row[None], top_k=1).tolist() == [[True, True, False]]
    assert drawn(row, top_k=1) == {0, 1}
    assert kept(torch.zeros(2, 50_257), top_k=50).all()
    assert_exact_draws(torch.zeros(600), scaled(4000, 100), top_k=50)


def test_temperature_for_each_row(backend, scaled):
    temperature = torch.tensor([0.0, 1.0]).repeat(scaled(1000, 30))
    logits = torch.tensor([-inf, 1, 2]).expand(len(temperature), 3)
    tokens = normfast.sample(logits, temperature=temperature)
    assert set(tokens[::2].tolist()) == {2}
    assert set(tokens[1::2].tolist()) == {1, 2}


def test_greedy_takes_the_lowest_id_among_equals(backend):
    logits = torch.zeros(1, 1000)
    logits[0, [900, 300, 301]] = 1
    assert normfast.sample(logits, temperature=0).item() == 300


@pytest.mark.parametrize("temperature", [1e-300, 1e-30, 1e30, 1e300])
def test_extreme_temperatures(backend, dtype, temperature, drawn):
    row = torch.tensor([1, -inf, 3, 2], dtype=dtype)
    assert drawn(row, temperature=temperature) == ({2} if temperature < 1 else {0, 2, 3})
    assert kept(row[None], temperature=temperature).tolist() == [[True, False, True, True]]


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[(name, value) for name in ("temperature", "top_p", "min_p") for value in (-1, nan, inf)],
        ("top_k", -1),
        ("top_p", 1.5),
    ],
)
def test_a_bad_setting_is_refused(backend, op, name, value):
    with pytest.raises(ValueError, match=name):
        op(torch.zeros(2, 5), **{name: value})
    assert_refused([1], f"{name}.*row 1", op, torch.zeros(2, 5), **{name: torch.tensor([1, value])})


@pytest.mark.parametrize(
    ("logits", "arguments", "message"),
    [
        (torch.zeros(5), {}, r"\[B, V\]"),
        (torch.zeros(2, 0), {}, "vocabulary"),
        (torch.zeros(2, 5).long(), {}, "float32"),
        (torch.zeros(2, 5), {"top_k": 1.5}, "top_k"),
        (torch.zeros(2, 5), {"top_p": torch.ones(3)}, "top_p must have shape"),
        (torch.zeros(2, 5), {"seeds": torch.arange(3)}, "seeds must have shape"),
        (torch.zeros(2, 5), {"seeds": torch.arange(2), "generator": torch.Generator()}, "both"),
        (torch.zeros(2, 5), {"step": -1}, "step"),
    ],
)
def test_a_bad_argument_is_named(logits, arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        normfast.sample(logits, **arguments)


@pytest.mark.parametrize(("top_p", "count"), [(0, 1), (0.5, 2), (0.5 + 1e-9, 3), (1, 4)])
def test_top_p_among_equals(backend, top_p, count, drawn):
    assert kept(torch.ones(1, 4), top_p=top_p)[0].tolist() == [i < count for i in range(4)]
    assert drawn(torch.ones(4), top_p=top_p) == set(range(count))


def test_top_k_for_each_row(backend):
    logits, top_k = torch.randn(5, 100), torch.tensor([0, 1, 100, 101, 2**31 - 1])
    assert kept(logits, top_k=top_k).sum(-1).tolist() == [100, 1, 100, 100, 100]
    expected = normfast.sample(logits, seeds=torch.arange(5))
    expected[1] = logits[1].argmax()
    assert torch.equal(normfast.sample(logits, top_k=top_k, seeds=torch.arange(5)), expected)


VIEWS = {
    "last step": lambda x: x[:, -1],
    "expanded row": lambda x: x[0, 0].expand(4, -1),
    "expanded column": lambda x: x[:, 0, :1].expand(-1, 300),
    "transposed": lambda x: x[0].T,
    "every other": lambda x: x[:, 0, 1::2],
    "no rows": lambda x: x[:0, 0],
    "one token": lambda x: x[:, 0, :1],
}


@pytest.mark.parametrize("view", VIEWS)
def test_a_view_is_as_its_copy(backend, dtype, view, scaled):
    whole = torch.randn(4, 19, scaled(1031, 9), dtype=dtype)
    original, logits = whole.clone(), VIEWS[view](whole)
    settings = {"top_k": 40, "top_p": 0.9}
    for op, extra in zip(OPS, ({"seeds": torch.arange(2 * len(logits))[::2]}, {}), strict=True):
        result = op(logits, **settings, **extra)
        assert len(result) == len(logits)
        assert torch.equal(result, op(logits.contiguous(), **settings, **extra))
    assert torch.equal(whole, original)


def test_a_seeded_row_ignores_its_batch_and_the_threads(backend, set_threads, scaled):
    logits = torch.randn(scaled(64, 7), 5000)
    seeds = torch.arange(len(logits))
    for step in range(scaled(8, 2)):
        alone = normfast.sample(logits[5:6], top_p=0.9, seeds=seeds[5:6], step=step)
        for threads in (1, 2):
            set_threads(threads)
            assert normfast.sample(logits, top_p=0.9, seeds=seeds, step=step)[5] == alone


def test_sources_of_randomness(backend, device):
    logits, seeds = torch.zeros(8, 1000), torch.arange(8)
    torch.manual_seed(1)
    first, second = normfast.sample(logits), normfast.sample(logits)
    assert not torch.equal(first, second)
    generator = torch.Generator("cuda" if device.type == "cuda" else "cpu").manual_seed(1)
    assert torch.equal(first, normfast.sample(logits, generator=generator))
    steps = [normfast.sample(logits, seeds=seeds, step=s) for s in (3, torch.tensor([3]), 4)]
    assert torch.equal(steps[0], steps[1]) and not torch.equal(steps[0], steps[2])


def test_logprobs_are_after_temperature_and_before_truncation(backend, dtype, scaled):
    logits = (3 * torch.randn(scaled(32, 4), 2000) - 100).to(dtype)
    tokens, logprobs = normfast.sample(
        logits, temperature=0.7, top_k=20, top_p=0.9, return_logprobs=True
    )
    expected = (logits.double() / 0.7).log_softmax(-1).gather(1, tokens[:, None])[:, 0]
    torch.testing.assert_close(logprobs, expected.float(), atol=2e-6, rtol=1e-6)
    flat = normfast.sample(torch.zeros(1, 10), top_k=3, return_logprobs=True)[1]
    assert flat.item() == pytest.approx(-math.log(10))


def test_compiled_draws_are_fresh_and_repeatable():
    @torch.compile(fullgraph=True)
    def draw(logits, top_p):
        return normfast.sample(normfast.filter_logits(logits, top_k=500), top_p=top_p)

    runs = []
    for _ in range(2):
        torch.manual_seed(7)
        runs.append([draw(torch.zeros(8, 1000), torch.full((8,), 0.9)) for _ in range(2)])
    assert not torch.equal(*runs[0])
    assert torch.equal(torch.stack(runs[0]), torch.stack(runs[1]))


def test_opcheck():
    logits, shared = torch.randn(3, 40), [0.8, 5.0, 0.9, 0.0]
    arguments = (logits, shared, None, torch.arange(3), 1, None, True)
    torch.library.opcheck(torch.ops.normfast.sample.default, arguments)
    torch.library.opcheck(torch.ops.normfast.filter_logits.default, (logits, shared, None, 1))
