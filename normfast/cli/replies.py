"""Showing a reply in the terminal as it is written."""

from rich.console import Console

from normfast.cli.terminal import inert, say


class ReplyPrinter:
    """Prints one reply: any thoughts dimly on stderr, and then the answer on stdout."""

    def __init__(self) -> None:
        self._console, self._is_thinking = Console(stderr=True, highlight=False), False

    def __call__(self, piece: tuple[str, str]) -> None:
        thoughts, answer = piece
        if thoughts:
            label = "" if self._is_thinking else "Thinking: "
            self._console.out(label + inert(thoughts), style="dim", end="")
            self._is_thinking = True
        if answer:
            if self._is_thinking:
                self._console.out("\n")
                self._is_thinking = False
            say(answer, end="")
