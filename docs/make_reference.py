"""Write docs/reference.md from the public docstrings. `make docs` runs it, and a test checks it."""

import inspect
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Protocol

import griffe

import normfast
from normfast import metrics

PAGE = Path(__file__).with_name("reference.md")
_OPENING = """# API reference

This page is made from the docstrings by `make docs`. `help()` shows the same text, and each
command's `--help` lists the same settings as flags."""


def public_objects() -> dict[str, Any]:
    found = {name: getattr(normfast, name) for name in normfast.__all__ if name != "metrics"}
    found |= {f"metrics.{name}": getattr(metrics, name) for name in metrics.__all__}
    return dict(sorted(found.items(), key=lambda item: ("." in item[0], item[0].lower())))


def parameters(thing: Any) -> dict[str, inspect.Parameter]:
    is_abstract = isinstance(thing, type) and not {Warning, Protocol}.isdisjoint(thing.__mro__)
    return {} if is_abstract else dict(inspect.signature(thing).parameters)


def sections(thing: Any) -> list[Any]:
    options = {"returns_multiple_items": False, "returns_named_value": False, "warnings": False}
    return griffe.Docstring(inspect.getdoc(thing) or "").parse("google", **options)


def _line(text: str) -> str:
    return " ".join(text.split()).replace("|", "\\|")


def _default(parameter: inspect.Parameter | None) -> str:
    if parameter is None or parameter.default is parameter.empty or callable(parameter.default):
        return ""
    return f"`{parameter.default!r}`"


def _call(name: str, thing: Any) -> str:
    listed = parameters(thing).values()
    positional = [x.name for x in listed if x.kind is x.POSITIONAL_OR_KEYWORD]
    rest = ["..."] if len(positional) < len(listed) else []
    return f"`normfast.{name}({', '.join(positional + rest)})`"


def _entry(name: str, thing: Any) -> Iterator[str]:
    yield f"## {name}"
    if known := parameters(thing):
        yield _call(name, thing)
    for section in sections(thing):
        kind, value = section.kind.value, section.value
        if kind == "text":
            yield value
        elif kind == "admonition":
            yield f"Example:\n\n{value.description}"
        elif kind in ("parameters", "attributes"):
            rows = [f"| {kind.title()[:-1]} | Default | Description |", "| --- | --- | --- |"]
            for item in value:
                names = item.name.split(", ")
                defaults = filter(None, (_default(known.get(x)) for x in names))
                cells = ", ".join(f"`{x}`" for x in names), ", ".join(defaults), item.description
                rows.append(f"| {' | '.join(map(_line, cells))} |")
            yield "\n".join(rows)
        else:
            for item in value:
                label = "" if kind == "returns" else f" `{item.annotation}`"
                yield f"**{kind.title()}**{label}: {_line(item.description)}"


def render() -> str:
    blocks = [block for item in public_objects().items() for block in _entry(*item)]
    return "\n\n".join([_OPENING, *blocks]) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
