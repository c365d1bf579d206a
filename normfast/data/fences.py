"""Markdown's code fences, which come along when a file is pasted from a chat or a web page."""

import re

FENCE = re.compile(r"^[ \t]*`{3,}[\w+-]*[ \t]*$", re.MULTILINE)


def without_fence(text: str) -> str:
    """Blank the two lines of a code fence around the whole text, so that no line is renumbered."""
    if not text.lstrip().startswith("```"):
        return text
    parts = FENCE.split(text)
    return "".join(parts) if len(parts) == 3 and not (parts[0] + parts[2]).strip() else text
