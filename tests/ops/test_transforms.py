"""The ops under torch.compile and torch.func, beside torch's own."""

import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import normfast

TWELVE = [0.3 + i / 20 for i in range(12)]


def plain(hidden, head, targets, weights, temperature=0.7):
    losses = functional.cross_entropy(hidden @ head.T / temperature, targets, reduction="none")
    return (losses * weights).mean()


def of_logits(hidden, head, targets, weights, temperature=0.7):
    options = {"temperature": temperature, "inplace": True}
    return normfast.scaled_cross_entropy(hidden @ head.T, targets, weights, **options)


def of_states(hidden, head, targets, weights, temperature=0.7):
    return normfast.linear_scaled_cross_entropy(
        hidden, head, targets, weights, temperature=temperature
    )


def of_logprobs(hidden, head, targets, weights, temperature=0.7):
    logprobs = normfast.token_logprobs(hidden, head, targets, temperature=temperature)
    return -(logprobs * weights).mean()


each_loss = pytest.mark.parametrize("loss", [of_logits, of_states, of_logprobs])


def problem(*batch):
    shape = (*batch, 4)
    return torch.randn(*shape, 8), torch.randn(30, 8), torch.randint(30, shape), torch.randn(shape)


@each_loss
def test_func_grad_gives_the_gradient(loss):
    inputs = problem()
    assert_close(*(torch.func.grad(x, (0, 1, 3))(*inputs) for x in (loss, plain)))


@each_loss
@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_gradients_for_each_sample_and_of_a_mapped_loss(loss):
    inputs, dims = problem(3), (0, None, 0, 0)

    def both_orders(function):
        mapped = torch.vmap(function, dims)
        inner = torch.vmap(torch.func.grad(function, (0, 1)), dims)(*inputs)
        return inner, torch.func.grad(lambda *x: mapped(*x).sum(), (0, 1))(*inputs)

    assert_close(both_orders(loss), both_orders(plain))


@each_loss
def test_a_second_derivative_is_refused_and_not_taken_for_zero(loss):
    hidden, *rest = problem()
    value = loss(hidden.requires_grad_(), *rest)
    (gradient,) = torch.autograd.grad(value, hidden, create_graph=True)
    with pytest.raises(NotImplementedError, match="no second derivative"):
        gradient.square().sum().backward()
    with pytest.raises(NotImplementedError, match="no second derivative"):
        torch.func.grad(lambda x: torch.func.grad(loss)(x, *rest).square().sum())(hidden.detach())


@each_loss
def test_a_loss_inside_an_activation_checkpoint(loss):
    hidden, *rest = problem()
    value = checkpoint(loss, hidden.requires_grad_(), *rest, use_reentrant=False)
    assert_close(*(torch.autograd.grad(x, hidden) for x in (value, plain(hidden, *rest))))


@pytest.mark.parametrize(
    "compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.full)]
)
def test_one_compiled_sampler_serves_any_number_of_settings(compiler):
    def draw(logits, seeds, value, count):
        settings = {"temperature": value, "top_k": count, "top_p": value, "min_p": value / 100}
        filtered = normfast.filter_logits(logits, **settings)
        return filtered, normfast.sample(logits, **settings, seeds=seeds, step=count)

    torch.compiler.reset()
    compiled = torch.compile(draw, fullgraph=True, backend=compiler)
    inputs = torch.randn(4, 300), torch.arange(4)
    for count, value in enumerate(TWELVE, 20):
        assert_close(compiled(*inputs, value, count), draw(*inputs, value, count), atol=0, rtol=0)


@pytest.mark.full
@each_loss
def test_one_compiled_loss_serves_any_number_of_temperatures(loss):
    torch.compiler.reset()
    compiled = torch.compile(loss, fullgraph=True, backend="aot_eager")
    hidden, *rest = problem()
    for temperature in TWELVE:
        values = [x(hidden.requires_grad_(), *rest, temperature) for x in (compiled, plain)]
        assert_close(*((x, *torch.autograd.grad(x, hidden)) for x in values))
