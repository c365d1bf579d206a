"""Giving one model a `generate` of its own that behaves as a method does.

A bound method among a model's attributes would be a reference cycle, so that `del model` would not
free the weights, and a weak reference would not keep alive a model whose method is still in use. So
the model stores an unbound function, and a descriptor on its class binds that at each access.
"""

import inspect
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from types import MethodType
from typing import Any

PATCH = "normfast_generate"  # the attribute in which a model stores its function


class _Generate:
    """On the class itself, and on any model with no function, it is the `generate` that it was."""

    def __init__(self, kind: type) -> None:
        self._kind, self._own = kind, vars(kind).get("generate")

    def __get__(self, model: Any, owner: type) -> Any:
        function = None if model is None else vars(model).get(PATCH)
        # A subclass's `super().generate` must not lead back to the function that called it.
        if function is not None and inspect.getattr_static(owner, "generate") is self:
            return MethodType(function, model)
        if self._own is None:
            inherited: Any = super(self._kind, owner if model is None else model)
            return inherited.generate
        return self._own.__get__(model, owner)


def bind_on_access(kind: Any) -> None:
    """Make `generate` the function in `PATCH`, for each model of this class that has one."""
    if not isinstance(vars(kind).get("generate"), _Generate):
        kind.generate = _Generate(kind)


def _held(wrapper: Any) -> list[Any]:
    """Return what a callable refers to, and so may call."""
    if inspect.ismethod(wrapper):
        return [wrapper.__func__]
    if isinstance(wrapper, partial):
        return [wrapper.func, *wrapper.args, *wrapper.keywords.values()]
    held = list(getattr(wrapper, "__dict__", {}).values())
    if inspect.isfunction(wrapper):
        held += [*(wrapper.__defaults__ or ()), *(wrapper.__kwdefaults__ or {}).values()]
        held += map(wrapper.__globals__.get, wrapper.__code__.co_names)
        for cell in wrapper.__closure__ or ():
            with suppress(ValueError):  # a variable that has no value yet
                held.append(cell.cell_contents)
    return held


def decorated_methods(decorator: Any, model: Any) -> Iterator[Any]:
    """Yield the function of each method of `model` that a decorator holds, through any others."""
    found, seen = [decorator], {id(model)}
    for wrapper in found:
        if callable(wrapper) and not inspect.isclass(wrapper) and id(wrapper) not in seen:
            seen.add(id(wrapper))
            if inspect.ismethod(wrapper) and wrapper.__self__ is model:
                yield wrapper.__func__
            found += _held(wrapper)
