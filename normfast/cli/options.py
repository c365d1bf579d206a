"""Making a command's flags from the settings of its function."""

import functools
import inspect
from collections.abc import Callable, Collection
from dataclasses import MISSING, Field
from pathlib import Path
from typing import Annotated, Any, get_origin

from typer import Option

from normfast.settings import Config, Flag, fields

Arguments = dict[str, Any]  # the settings that were given, as the function's keywords

JsonlFile = Annotated[Path | None, Option(help="A new JSONL file.", show_default="stdout")]
BadLabels = Annotated[
    str | None, Option(help="Or its labels that count against a text, such as insult,threat.")
]


def parse_labels(labels: str | None) -> list[str] | None:
    return [label.strip() for label in labels.split(",")] if labels else None


def _parameter(config: type[Config], field: Field[Any]) -> inspect.Parameter:
    flag: Flag = field.metadata["flag"]
    kind, text = flag.type or field.type, flag.help or field.metadata["help"]
    default, shown = field.default if flag.default is MISSING else flag.default, None
    if get_origin(kind) is list:
        text += " Repeatable."
        if default is not MISSING:  # an absent flag leaves the function's own default
            default, shown = None, default if isinstance(default, str) else ", ".join(default or ())
    owner = next(x for x in config.__mro__ if field.name in inspect.get_annotations(x))
    option = Option(help=text, show_default=shown or True, rich_help_panel=owner.title)  # type: ignore[attr-defined]
    return inspect.Parameter(
        flag.name or field.name,
        inspect.Parameter.KEYWORD_ONLY,
        default=inspect.Parameter.empty if default is MISSING else default,
        annotation=Annotated[kind, option],
    )


def flags_of(
    *configs: type[Config], without: Collection[str] = ()
) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Give a command a flag for each setting of `configs`, but for those named in `without`.

    The command's first parameters are given the `Arguments` of each config. Its others are its own.
    """
    chosen = [
        [x for x in fields(config) if x.metadata["flag"] and x.name not in without]
        for config in configs
    ]

    def take(values: dict[str, Any], settings: list[Field[Any]]) -> Arguments:
        arguments = {}
        for field in settings:
            flag = field.metadata["flag"]
            if (value := values.pop(flag.name or field.name)) not in (None, []):
                arguments[field.name] = flag.parse(value) if flag.parse else value
        return arguments

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(command)
        def with_flags(**values: Any) -> None:
            command(*[take(values, settings) for settings in chosen], **values)

        own = list(inspect.signature(command).parameters.values())[len(configs) :]
        flags = [
            _parameter(x, field) for x, some in zip(configs, chosen, strict=True) for field in some
        ]
        vars(with_flags)["__signature__"] = inspect.Signature([*own, *flags])
        with_flags.__annotations__ = {x.name: x.annotation for x in (*own, *flags)}
        return with_flags

    return decorate
