import pytest
import torch
from torch.testing import assert_close

import normfast
from normfast import token_logprobs
from normfast.ops.linear_cross_entropy import Distribution, head_loss

N, H, V = 7, 24, 1301


def inputs(dtype=torch.float32):
    tensors = torch.randn(N, H), torch.randn(V, H) / 2, torch.randn(V)
    return [x.to(dtype).requires_grad_() for x in tensors], torch.randint(V, (N,))


def exact(hidden, head, bias, targets, temperature=1.0, softcap=None, kept=None):
    logits = hidden.double() @ head.double().T + bias.double()
    logits = softcap * (logits / softcap).tanh() if softcap else logits
    logits = logits if kept is None else logits.where(kept, -torch.inf)
    logprobs, live = (logits / temperature).log_softmax(-1), targets >= 0
    entropy = -(logprobs.exp() * logprobs.clamp(min=-1e9)).sum(-1)
    return logprobs.gather(1, targets[:, None].clamp(min=0))[:, 0].where(live, 0), entropy * live


def assert_near(ours, expected, tolerance):
    for a, b in zip(ours, expected, strict=True):
        assert (a.double() - b.double()).norm() <= tolerance * b.double().norm()


@pytest.mark.parametrize("softcap", [None, 3.0])
@pytest.mark.parametrize("used", ["logprobs", "entropy", "both"])
def test_values_and_gradients_are_those_of_fp64_autograd(backend, dtype, softcap, used):
    (hidden, head, bias), targets = leaves, _ = inputs(dtype)
    targets[2] = -100
    options = {"temperature": 0.8, "softcap": softcap}
    ours = token_logprobs(hidden, head, targets, bias=bias, entropy=True, **options)
    expected = exact(*leaves, targets, **options)
    tolerance = 2e-5 if dtype == torch.float32 else 4e-2
    assert ours[0].dtype == ours[1].dtype == torch.float32
    assert_near(ours, expected, tolerance)
    weights = torch.randn(2, N)
    weights[0, 4] = 0

    def gradients(results):
        terms = [(x.exp() * w).sum() + (x * w).sum() for x, w in zip(results, weights, strict=True)]
        loss = sum(terms) if used == "both" else terms[used == "entropy"]
        return torch.autograd.grad(loss, leaves)

    assert_near(gradients(ours), gradients(expected), 5 * tolerance)


@pytest.mark.parametrize("softcap", [None, 30.0])
def test_without_entropy_on_a_batch_and_a_frozen_head(backend, softcap):
    (hidden, head, bias), targets = inputs()
    ours = token_logprobs(hidden[None], head.detach(), targets[None], softcap=softcap)
    expected = exact(hidden, head, 0 * bias, targets, softcap=softcap)[0]
    assert ours.shape == (1, N)
    assert_near(ours, [expected], 2e-5)
    assert_near(*(torch.autograd.grad((x.exp()).sum(), hidden) for x in (ours, expected)), 1e-4)


@pytest.mark.parametrize("softcap", [None, 3.0])
def test_a_banned_token_adds_nothing_and_an_ignored_row_may_hold_anything(backend, softcap):
    (hidden, head, bias), targets = inputs()
    kept = (torch.arange(V) % 3 > 0).index_fill(0, targets, True)
    targets[0] = -100
    spoiled = hidden.where(targets[:, None] >= 0, torch.nan)
    banned = bias.where(kept, -torch.inf)
    ours = token_logprobs(spoiled, head, targets, bias=banned, softcap=softcap, entropy=True)
    expected = exact(hidden, head, bias, targets, softcap=softcap, kept=kept)
    assert_near(ours, expected, 2e-5)
    grads = (torch.autograd.grad(sum(x).sum(), (hidden, head)) for x in (ours, expected))
    assert_near(*grads, 1e-4)


@pytest.mark.parametrize("softcap", [0.0, 3.0])
def test_a_truncated_distribution_is_the_samplers_and_keeps_its_target(backend, softcap):
    (hidden, head, bias), targets = inputs()
    logits = (hidden @ head.T + bias).detach()
    logits = softcap * (logits / softcap).tanh() if softcap else logits
    kept = normfast.filter_logits(logits, temperature=0.7, top_k=40, top_p=0.9).isfinite()
    kept.scatter_(1, targets[:, None], True)
    distribution = Distribution(softcap, 0.7, 40, 0.9)
    ours = -head_loss(hidden, head, bias, targets, torch.ones(N), distribution, reduction="none")[0]
    expected = exact(hidden, head, bias, targets, 0.7, softcap, kept)[0]
    assert_near([ours], [expected], 2e-5)
    assert_near(*(torch.autograd.grad(x.sum(), (hidden, head)) for x in (ours, expected)), 1e-4)


def test_no_rows_and_bad_arguments():
    (hidden, head, _), targets = inputs()
    logprobs, entropy = token_logprobs(hidden[:0], head, targets[:0], entropy=True)
    assert not torch.autograd.grad(logprobs.sum() + entropy.sum(), head)[0].any()
    for bad, message in (({"softcap": 0}, "softcap"), ({"temperature": 0}, "temperature")):
        with pytest.raises(ValueError, match=message):
            token_logprobs(hidden, head, targets, **bad)
    with pytest.raises(ValueError, match="outside the vocabulary"):
        token_logprobs(hidden, head, targets + V)


def test_it_never_holds_all_the_logits():
    from tests.decoding.test_memory import peak

    hidden, head = torch.randn(1500, 8, requires_grad=True), torch.randn(100_000, 8)

    def both_passes():
        results = token_logprobs(hidden, head, torch.zeros(1500).long(), entropy=True)
        sum(results).sum().backward()

    assert peak(both_passes) < 1500 * 100_000 * 4 / 5


def test_it_compiles_and_follows_autocast():
    (hidden, head, bias), targets = inputs()

    def loss(hidden):
        return sum(token_logprobs(hidden, head, targets, bias=bias, softcap=5, entropy=True)).sum()

    compiled = torch.compile(loss, fullgraph=True, backend="aot_eager")
    assert_close(*(torch.autograd.grad(f(hidden), (hidden, head)) for f in (compiled, loss)))
    with torch.autocast("cpu"):
        halved = loss(hidden)
    assert_close(halved, loss(hidden), atol=0, rtol=2e-2)
