"""The workloads of a model's output layer: its product, and the weighted loss in both passes."""

from collections.abc import Callable, Mapping
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from normfast.benchmarks.subject import Subject
from normfast.benchmarks.timing import Cost, Entry, Workload, Workloads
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
    products = [Cost(weight.nbytes, {"fp32": 2 * len(hidden) * weight.numel()})] * (2 + trained)
    return _compared(ours, _eager_linear, lambda: leaves, targets)._replace(costs=products)


def _product(subject: Subject, rows: int, dtype: str) -> Workload:
    hidden, weight = (x.to(getattr(torch, dtype)) for x in subject.head[:2])
    exact, is_half = hidden[:rows].float() @ weight.float().T, dtype != "float32"
    products = {"normfast": linear, "torch": functional.linear}
    return Workload(
        {name: Entry(partial(x, hidden[:rows], weight, None)) for name, x in products.items()},
        lambda out: torch.allclose(out.float(), exact, rtol=1e-2 if is_half else 1e-4, atol=1e-3),
        {"a bare read": Entry(weight.sum)},
        costs=[Cost(weight.nbytes, {"half" if is_half else "fp32": 2 * rows * weight.numel()})],
    )


def workloads(subject: Subject) -> Workloads:
    yield "loss, 1,024 rows", partial(_loss, subject)
    yield "loss with a frozen head, 1,024 rows", partial(_linear_loss, subject, False)
    yield "loss with a trained head, 1,024 rows", partial(_linear_loss, subject, True)
    for dtype in dict.fromkeys(["float32", subject.dtype]):
        suffix = "" if dtype == "float32" else f", in {dtype}"
        for rows in (1, 8, 64, 1024):
            name = f"head's product, {rows:,} {'row' if rows == 1 else 'rows'}{suffix}"
            yield name, partial(_product, subject, rows, dtype)
