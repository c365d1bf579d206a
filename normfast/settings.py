"""Declaring a setting once, as a field of a config class.

A public function's keywords and docstring, its command's flags, the checks on its arguments and
the API reference all come from that declaration. Config modules do not import transformers, so
that `normfast --help` is quick.
"""

import dataclasses
import functools
import inspect
import textwrap
from collections.abc import Callable, Collection
from dataclasses import MISSING, dataclass
from typing import Any, ClassVar, NamedTuple, ParamSpec, TypeVar, dataclass_transform

from normfast.arguments import require_choice, require_integer, require_number

MODEL = "distilbert/distilgpt2"  # the default of every command that takes a causal model
TEXT_TOKENS = 60  # the default `max_new_tokens` for a prompt that is no chat
YES_OR_NO = (True, False)

P = ParamSpec("P")
R = TypeVar("R")
C = TypeVar("C", bound="Config")


class Flag(NamedTuple):
    """How a setting's flag differs from its keyword."""

    type: Any = None  # what the command line gives, if not the field's own type
    name: str | None = None
    help: str | None = None
    default: Any = MISSING  # for a flag whose keyword is required
    parse: Callable[[Any], Any] | None = None


def none_as_word(text: str) -> str | None:
    return None if text.lower() == "none" else text


def setting(
    help: str,
    *,
    default: Any = MISSING,
    kw_only: bool = True,
    flag: Flag | None = Flag(),  # noqa: B008
    minimum: int | None = None,
    positive: bool = False,
    choices: Collection[object] | None = None,
) -> Any:
    """Declare a field of a `Config`.

    Args:
        help: whole sentences, for the docstring and for `--help`.
        flag: None if the command line has no flag for it.
        minimum: the least that an integer may be. For a float it can only be 0.
        positive: a float must be above 0.
        choices: the values that it may take.
    """
    checks = {"minimum": minimum, "positive": positive, "choices": choices}
    metadata = {"help": help, "flag": flag, **checks}
    return dataclasses.field(default=default, kw_only=kw_only, metadata=metadata)


@dataclass_transform(frozen_default=True, kw_only_default=True, field_specifiers=(setting,))
class Config:
    """Each subclass is a frozen dataclass, and checks its fields when it is made.

    A function's config inherits from one class for each concern, and `part` takes one back out.
    """

    title: ClassVar[str]  # of its group of flags in `--help`

    def __init_subclass__(cls) -> None:
        dataclass(frozen=True, kw_only=True)(cls)

    def __post_init__(self) -> None:
        for field in fields(type(self)):
            name, value, rules = field.name, getattr(self, field.name), field.metadata
            if value is None and field.default is None:
                continue
            if rules["choices"] is not None:
                require_choice(name, value, rules["choices"])
            elif rules["minimum"] is not None and field.type in (int, int | None):
                require_integer(name, value, rules["minimum"])
            elif rules["minimum"] is not None or rules["positive"]:
                require_number(name, value, positive=rules["positive"])
            else:
                continue
            if hasattr(value, "item"):  # numpy's scalars are not JSON
                object.__setattr__(self, name, value.item())

    def part(self, kind: type[C], **changes: Any) -> C:
        """Return the settings that belong to `kind`, a class that this config inherits from."""
        return kind(**{x.name: getattr(self, x.name) for x in fields(kind)} | changes)

    def values(self, *names: str) -> dict[str, Any]:
        """Return the settings with these names, or all of them."""
        return {x: getattr(self, x) for x in names or [x.name for x in fields(type(self))]}


def fields(config: Any) -> list[dataclasses.Field[Any]]:
    """Return a config class's settings, in the order of its signature."""
    return sorted(dataclasses.fields(config), key=lambda field: bool(field.kw_only))


def _with_arguments(docstring: str, config: Any) -> str:
    """Put an Args section into a docstring, before its Returns section."""
    indents: dict[str, Any] = {"initial_indent": " " * 4, "subsequent_indent": " " * 8}
    lines = [
        textwrap.fill(f"{x.name}: {x.metadata['help']}", 96, break_on_hyphens=False, **indents)
        for x in fields(config)
    ]
    opening, heading, rest = docstring.partition("\nReturns:\n")
    return "\n".join([opening, "Args:", *lines, heading + rest])


def documented(config: type[C]) -> type[C]:
    """List the settings of a public config class in its docstring."""
    config.__doc__ = _with_arguments(f"{inspect.getdoc(config)}\n", config)
    return config


def configured_by(config: Callable[P, C]) -> Callable[[Callable[[C], R]], Callable[P, R]]:
    """Turn a function of one config into a public function of that config's settings."""

    def decorate(function: Callable[[C], R]) -> Callable[P, R]:
        returns = inspect.signature(function).return_annotation
        signature = inspect.signature(config).replace(return_annotation=returns)

        @functools.wraps(function, assigned=("__module__", "__name__", "__qualname__"))
        def public(*args: P.args, **kwargs: P.kwargs) -> R:
            return function(config(*args, **kwargs))

        vars(public)["__signature__"] = signature
        public.__doc__ = _with_arguments(inspect.getdoc(function) or "", config)
        return public

    return decorate
