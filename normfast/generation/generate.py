"""`normfast.generate`."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial, update_wrapper
from typing import Any

import torch
from torch import Tensor

from normfast.decoding.beam_loop import BeamStrategy
from normfast.decoding.frozen import Frozen
from normfast.hf.generate import POSITIONAL, CustomLoop, generate_on_custom_loop
from normfast.hf.per_row import PerRow
from normfast.hf.support import Unsupported
from normfast.models.binding import PATCH, bind_on_access, decorated_methods
from normfast.models.internals import uncompiled
from normfast.notices import warn

STEERING = ("critics", "critic_weights", "best_of", "sentences")


class FallbackWarning(UserWarning):
    """A call of `generate` went to transformers' own loop. The message says why."""


class _PerRowUnsupported(ValueError):
    """A call with values for each row would have gone there. Nothing has been generated."""


class FastGenerate:
    """A model's `generate` on normfast's loops.

    Args:
        replaced: a `generate` that was set on the model itself, to which every call is handed.
    """

    def __init__(
        self, model: Any, replaced: Callable[..., Any] | None, frozen: Frozen | None = None
    ) -> None:
        self.model, self.replaced, self.frozen = model, replaced, frozen

    @classmethod
    def of(cls, model: Any) -> "FastGenerate":
        """Return what `model.generate` comes to once it is patched, under any decorators."""
        model = uncompiled(model)
        if (patch := Patch.of(model)) is not None:
            return cls(model, patch.replaced, patch.frozen)
        return cls(model, vars(model).get("generate"))

    @property
    def _own(self) -> Callable[..., Any]:
        return self.replaced or partial(type(self.model).generate, self.model)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if isinstance(kwargs.get("custom_generate"), CustomLoop):  # from a wrapper of this model
            return self._own(*args, **kwargs)
        if not kwargs.keys() & STEERING:
            return self._generate(None, *args, **kwargs)
        from normfast.generation.steering import steer  # most callers never need the critics

        return steer(
            self._generate, self.model, dict(**dict(zip(POSITIONAL, args, strict=False)), **kwargs)
        )

    def on_custom_loop(self, arguments: dict[str, Any], per_row: PerRow, **options: Any) -> Any:
        """Call `generate_on_custom_loop`, which may raise `Unsupported`."""
        if self.replaced is not None:
            raise Unsupported("the model has a generate function of its own")
        if (assistant := arguments.get("assistant_model")) is not None:
            options["frozen_assistant"] = FastGenerate.of(assistant).frozen
        return generate_on_custom_loop(
            self.model, self._own, arguments, per_row, frozen=self.frozen, **options
        )

    def _generate(self, strategy: BeamStrategy | None, /, *args: Any, **kwargs: Any) -> Any:
        arguments = dict(zip(POSITIONAL, args, strict=False)) | kwargs
        is_well_formed = len(arguments) == len(args) + len(kwargs)
        per_row = PerRow.take(arguments)
        try:
            if not is_well_formed:
                raise Unsupported("an argument is spare, or given twice")
            return self.on_custom_loop(arguments, per_row, strategy=strategy)
        except Unsupported as unsupported:
            cause = str(unsupported)
        if strategy is not None:
            raise ValueError(f"a search with critics needs normfast's loop, but {cause}")
        if per_row.values:
            raise _PerRowUnsupported(
                f"{' and '.join(per_row.values)} for each row needs normfast's loop, but {cause}"
            )
        warn(f"normfast is using transformers' loop: {cause}", FallbackWarning)
        kwargs.pop("seeds", None)
        return self._own(*args, **kwargs)


class Patch:
    """What `patch` stores on a model: the function behind its `generate`, and its frozen state.

    It has no reference to the model, and is copied with it.
    """

    def __init__(
        self, kind: Any, replaced: Callable[..., Any] | None, frozen: Frozen | None = None
    ) -> None:
        update_wrapper(self, kind.generate, updated=())
        self._kind, self.replaced, self.frozen = kind, replaced, frozen
        bind_on_access(kind)

    def __reduce__(self) -> tuple[Any, ...]:
        return Patch, (self._kind, self.replaced, self.frozen)

    def __call__(self, model: Any, /, *args: Any, **kwargs: Any) -> Any:
        if vars(model).get(PATCH) is self:
            return FastGenerate(model, self.replaced, self.frozen)(*args, **kwargs)
        # The model has been unpatched under a decorator, which still calls this.
        return (self.replaced or partial(type(model).generate, model))(*args, **kwargs)

    @staticmethod
    def of(model: Any) -> "Patch | None":
        """Return the patch that `model.generate` leads to, if it is in force."""
        patch: Patch | None = vars(model).get(PATCH)
        own = vars(model).get("generate")
        return (
            patch
            if patch is None or own is None or patch in decorated_methods(own, model)
            else None
        )


def generate(model: Any, *args: Any, **kwargs: Any) -> Any:
    """Generate as `model.generate(*args, **kwargs)` does, on normfast's faster loop.

    Greedy and beam results are transformers'. Sampling has the same distribution, from another
    stream of random numbers. `explain` says how a call will run.

    Args:
        model: a transformers model, which may be inside peft's or `torch.compile`'s wrapper.
        *args: those of `model.generate`.
        **kwargs: those of `model.generate`, and a few more. With `do_sample=True`, each of
            `temperature`, `top_k`, `top_p` and `min_p` may have a value for each prompt, or for
            each returned sample. So may `seeds`, which makes a row's tokens independent of the
            rest of its batch. `sentences=n` ends each row after that many. `critics` and
            `critic_weights` make a `Committee`, which steers Learning to Write's search or, with
            `best_of=n`, chooses among n samples.

    Returns:
        What `model.generate` returns.

    Warns:
        FallbackWarning: the call went to transformers' own loop.

    Example:
        ```python
        inputs = tokenizer("She found a wallet", return_tensors="pt")
        ids = normfast.generate(model, **inputs, do_sample=True, top_p=0.9, max_new_tokens=30)
        ```
    """
    model = uncompiled(model)
    is_decorated = "generate" in vars(model) and Patch.of(model) is not None
    return (model.generate if is_decorated else FastGenerate.of(model))(*args, **kwargs)


def generate_seeded(model: Any, seed: int, first: int, input_ids: Tensor, **kwargs: Any) -> Any:
    """Return repeatable samples for the prompts from number `first` on, whichever loop runs.

    normfast's loop samples a prompt alike in any batch. transformers' has one stream for the batch.
    """
    seeds = [(seed % 2**31 << 32) + first + row for row in range(len(input_ids))]
    with suppress(_PerRowUnsupported):
        return generate(model, input_ids=input_ids, seeds=seeds, **kwargs)
    with torch.random.fork_rng(devices=[model.device] if model.device.type == "cuda" else []):
        torch.manual_seed(hash((seed, first)))
        return generate(model, input_ids=input_ids, **kwargs)
