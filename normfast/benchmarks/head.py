"""The workloads of a model's output layer: its product, and the weighted loss in both passes."""

from collections.abc import Callable, Mapping
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from normfast.benchmarks.subject import Subject
from normfast.benchmarks.timing import Entry, Workload, Workloads
from normfast.ops.cross_entropy import scaled_cross_entropy
from normfast.ops.linear import linear
from normfast.ops.linear_cross_entropy import linear_scaled_cross_entropy

Loss = Callable[..., Tensor]


def _eager(logits: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
    return (functional.cross_entropy(logits, targets, reduction="none") * weights).mean()


def _eager_linear(hidden: Tensor, head: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
    return _eager(hidden @ head.T, targets, weights)


def _compared(
    ours: Mapping[str, Loss], eager: Loss, leaves: Callable[[], tuple[Tensor, ...]], targets: Tensor
) -> Workload:
    weights = torch.randn(targets.shape)

    def both_passes(loss: Loss, *inputs: Tensor) -> tuple[Tensor, ...]:
        value = loss(*inputs, targets, weights)
        return value.detach(), *torch.autograd.grad(value, [x for x in inputs if x.requires_grad])

    losses = {**ours, "torch": eager, "torch.compile": torch.compile(eager)}
    expected = both_passes(eager, *leaves())
    return Workload(
        {name: Entry(partial(both_passes, loss), leaves) for name, loss in losses.items()},
        lambda got: all(map(partial(torch.allclose, rtol=1e-3, atol=1e-4), got, expected)),
    )


def _loss(subject: Subject) -> Workload:
    head, loss = subject.head, scaled_cross_entropy
    ours: dict[str, Loss] = {"normfast": loss, "normfast, in place": partial(loss, inplace=True)}
    workload = _compared(
        ours, _eager, lambda: (head.logits.clone().requires_grad_(),), head.targets
    )
    copy = torch.empty_like(head.logits)
    return workload._replace(limits={"a copy": Entry(lambda: copy.copy_(head.logits))})


def _linear_loss(subject: Subject, trained: bool) -> Workload:
    hidden, weight, _, targets = subject.head
    leaves = hidden.detach().requires_grad_(), weight.detach().requires_grad_(trained)
    ours = {"normfast": linear_scaled_cross_entropy}
    return _compared(ours, _eager_linear, lambda: leaves, targets)


def _product(subject: Subject, rows: int) -> Workload:
    hidden, weight, logits, _ = subject.head
    products = {"normfast": linear, "torch": functional.linear}
    return Workload(
        {name: Entry(partial(x, hidden[:rows], weight, None)) for name, x in products.items()},
        partial(torch.allclose, logits[:rows], rtol=1e-4, atol=1e-3),
        {"a bare read": Entry(weight.sum)},
    )


def workloads(subject: Subject) -> Workloads:
    yield "loss, 1,024 rows", partial(_loss, subject)
    yield "loss with a frozen head, 1,024 rows", partial(_linear_loss, subject, False)
    yield "loss with a trained head, 1,024 rows", partial(_linear_loss, subject, True)
    for rows in (1, 8, 64, 1024):
        yield f"head's product, {rows:,} row{'s' * (rows > 1)}", partial(_product, subject, rows)
