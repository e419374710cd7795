"""This process: its cores, its memory and its forked children."""

from __future__ import annotations

import os
from typing import Any, Callable, Iterator


def available_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def at_fork(in_child: Callable[[], object], **in_parent: Callable[[], object]) -> None:
    """Call a function in each forked child. `in_parent` is passed to `os.register_at_fork`."""
    if hasattr(os, "register_at_fork"):  # Windows does not fork.
        os.register_at_fork(after_in_child=in_child, **in_parent)


def handed_out(items: list[Any]) -> Iterator[Any]:
    """Yield the items and empty the list, so that each one's memory is freed once it is used."""
    items.reverse()
    while items:
        yield items.pop()
