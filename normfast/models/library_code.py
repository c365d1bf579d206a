"""Whether the code that a forward pass reaches is still its library's, or has been monkeypatched.

A patch may be older than normfast's import, and `functools.wraps` gives it the name and the module
of what it replaces. So a function is judged by its globals and its file, against what the library's
source defines. A clean result is cached with the attributes that it rests on, and a later call only
reads those again.
"""

import functools
import inspect
import re
import sys
from collections.abc import Iterator
from itertools import repeat
from types import CodeType, FunctionType
from typing import Any

from torch import Tensor, nn
from torch.nn import functional

LIBRARIES = ("transformers.", "peft.", "bitsandbytes.", "torchao.", "normfast.")
_FUNCTIONS = (*LIBRARIES, "torch.", "kernels.")
_DECORATORS = (*_FUNCTIONS, "functools.", "contextlib.")
_FOLLOWED = ("transformers.", "peft.")
_TENSOR_METHODS = frozenset(dir(Tensor))  # in a forward, `to` is a tensor's and not the module's


def home(value: Any) -> str:
    """Return the module in which a function, a class or an object's class was written."""
    value = value.__func__ if inspect.ismethod(value) else value
    if isinstance(value, FunctionType):
        is_from_file = value.__code__.co_filename == value.__globals__.get("__file__")
        return str(value.__globals__.get("__name__")) if is_from_file else ""
    named = value if inspect.isclass(value) or inspect.isbuiltin(value) else type(value)
    return named.__module__ or ""


def _layers(value: Any) -> Iterator[Any]:
    """Yield a function's decorators from the outermost in, and then the function itself."""
    while value is not None:
        yield (value := value.__func__ if inspect.ismethod(value) else value)
        if isinstance(value, nn.Module):  # the `kernels` package makes a module of a function
            value = inspect.getclosurevars(type(value).forward).nonlocals.get("func")
        else:
            value = getattr(value, "__wrapped__", None)


def is_from_a_library(value: Any) -> bool:
    """Whether a callable and all of its decorators were written in libraries that we know."""
    *decorators, inner = (f"{home(x)}." for x in _layers(value))
    return inner.startswith(_FUNCTIONS) and all(x.startswith(_DECORATORS) for x in decorators)


@functools.cache
def _declared(module: str) -> dict[str, tuple[str, bool]]:
    """Return the original name of all that a module defines or imports from its own package, and
    whether it defines it. The package's `utils` compute nothing, and are left out.
    """
    source, names = inspect.getsource(sys.modules[module]), {}
    for path, listed in re.findall(r"^from (\.[\w.]*) import (\([^)]*|.*)", source, re.MULTILINE):
        if "utils" not in path.split("."):
            for name, alias in re.findall(r"(\w+)(?: as (\w+))?", listed):
                names[alias or name] = name, False
    defined = re.findall(r"^(?:def|class) (\w+)", source, re.MULTILINE)
    return names | {name: (name, True) for name in defined}


def _names(code: CodeType) -> set[str]:
    """Return the globals and attributes that a function mentions, in its inner functions too."""
    return set(code.co_names).union(*(_names(x) for x in code.co_consts if isinstance(x, CodeType)))


class _Replaced(Exception):
    """Ends a search, with the name of what has been replaced."""


class ReachedCode:
    """The functions that some methods of a class, or one function, can call.

    Attributes:
        replaced: the name of one that is no longer its library's, or None.
        names: all that the methods mention, of which an instance may have its own.
    """

    def __init__(self, root: Any, methods: tuple[str, ...]) -> None:
        self.replaced: str | None = None
        self.names: set[str] = set()
        self._owners: list[Any] = []
        self._attributes: list[str] = []
        self._values: list[Any] = []
        self._seen: set[Any] = set()
        try:
            if not methods:
                self._follow(self._function(root, getattr(root, "__name__", repr(root))))
            for name in methods:
                self._method(root, name)
        except _Replaced as error:
            self.replaced = str(error)

    def is_current(self) -> bool:
        return list(map(getattr, self._owners, self._attributes, repeat(None))) == self._values

    def _read(self, owner: Any, attribute: str) -> Any:
        self._owners.append(owner)
        self._attributes.append(attribute)
        self._values.append(value := getattr(owner, attribute, None))
        return value

    def _function(self, value: Any, label: str) -> Any:
        """Return what is under the decorators of `value`, which must all be a library's."""
        if value is None or not is_from_a_library(value):
            raise _Replaced(label)
        *_, inner = layers = list(_layers(value))
        for layer in layers:
            if isinstance(layer, FunctionType):
                self._read(layer, "__code__")
        return inner

    def _method(self, kind: type, name: str) -> None:
        if name in self.names or name in _TENSOR_METHODS:
            return
        self.names.add(name)
        owners = [x for x in kind.__mro__ if name in vars(x) and callable(getattr(x, name, None))]
        if owners and owners[0] is not kind:
            self._read(kind, name)
        for owner in owners:  # all of them, since `super()` reaches the later ones
            label = f"{owner.__name__}.{name}"
            function = self._function(self._read(owner, name), label)
            if not isinstance(function, FunctionType):
                continue
            written_in = function.__code__.co_qualname.rpartition(".")[0]
            if written_in.isidentifier() and written_in != owner.__name__:
                raise _Replaced(label)
            if name != "__call__":  # which only runs hooks and checkpointing around `forward`
                self._follow(function)
                for mentioned in sorted(_names(function.__code__)):
                    self._method(kind, mentioned)

    def _follow(self, function: Any) -> None:
        """Check the globals that a function calls, and those that they call."""
        if not isinstance(function, FunctionType) or function in self._seen:
            return
        self._seen.add(function)
        module, names = home(function), sorted(_names(function.__code__))
        if "functional" in names or any(function.__globals__.get(x) is functional for x in names):
            for name in (x for x in names if callable(getattr(functional, x, None))):
                self._function(self._read(functional, name), f"torch.nn.functional.{name}")
        declared = _declared(module) if module.startswith(_FOLLOWED) else {}
        for name in (x for x in names if x in declared and callable(function.__globals__.get(x))):
            label, (original, is_own) = f"{module.rpartition('.')[2]}.{name}", declared[name]
            inner = self._function(self._read(sys.modules[module], name), label)
            # Another of the library's functions, such as another family's rotation, is a patch too.
            if isinstance(inner, FunctionType) and "<locals>" not in inner.__code__.co_qualname:
                if inner.__code__.co_name != original or (is_own and home(inner) != module):
                    raise _Replaced(label)
                self._follow(inner)


_clean: dict[tuple[Any, tuple[str, ...]], ReachedCode] = {}


def reached_code(root: Any, *methods: str) -> ReachedCode:
    """Return the code that these methods of the class `root` reach, or that a function does."""
    code = _clean.get((root, methods))
    if code is None or not code.is_current():
        code = ReachedCode(root, methods)
        if code.replaced is None:  # a patch may hold a model, and so is never stored
            _clean[root, methods] = code
    return code
