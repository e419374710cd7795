"""Standard output, whether or not it is a terminal."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TypeVar

from rich.console import Console
from rich.progress import track

Item = TypeVar("Item")


def open_console(quiet: bool = False) -> Console:
    """Return a console on which text is only text: a `[` in a path is not markup."""
    console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True, quiet=quiet)
    if not console.is_terminal:
        console.width = 200  # Never cut a table short in a log file.
    return console


def is_live(console: Console) -> bool:
    """Return whether a progress bar can redraw itself."""
    return console.is_terminal and not console.is_dumb_terminal and not console.quiet


def tracked(items: Sequence[Item], description: str, console: Console) -> Iterable[Item]:
    """Yield the items, with a passing progress bar on a terminal."""
    if not is_live(console):
        return items
    return track(items, description=description, console=console, transient=True)
