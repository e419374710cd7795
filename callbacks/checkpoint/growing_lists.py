"""Keeping the lists that only grow out of the checkpoints, which would otherwise grow with them."""

from __future__ import annotations

import uuid
from typing import Any, Callable, NamedTuple, Sequence

from .values import mark_of

_COMPARED_ITEMS = 16


class _Seen(NamedTuple):
    """A list at the last save, without its last item, which may still have been changing.

    Attributes:
        key: The key of these items in the history log, or "" if the checkpoint held them.
    """

    items: Sequence[Any]
    mark: Any
    key: str


class GrowingLists:
    """Finds the lists that have only been appended to, and gives each of their items out once."""

    def __init__(self) -> None:
        self._seen: dict[str, _Seen] = {}
        self._added: dict[str, list[Any]] = {}

    def keep(self, path: str, items: Sequence[Any], pack: Callable[[Any], Any]) -> tuple[str, int]:
        """Return the key under which the log has a list's first items, and their number."""
        seen, older, key = self._seen.pop(path, None), items[:-1], ""
        if seen and _begins_with(older, seen) and (seen.key or len(older) > len(seen.items)):
            key = seen.key or uuid.uuid4().hex[:12]
            self._added[key] = list(map(pack, older[len(seen.items) if seen.key else 0 :]))
        self._seen[path] = _Seen(older, _mark_of_some(older), key)
        return key, len(older) if key else 0

    def take_added(self) -> dict[str, list[Any]]:
        """Return the items that the history log must gain before the next checkpoint, by key."""
        added, self._added = self._added, {}
        return {key: items for key, items in added.items() if items}


def _begins_with(items: Sequence[Any], seen: _Seen) -> bool:
    """Python compares the items by identity first, so this takes nanoseconds for each."""
    try:
        return items[: len(seen.items)] == seen.items and _mark_of_some(seen.items) == seen.mark
    except Exception:  # Two arrays have no single answer to `==`.
        return False


def _mark_of_some(items: Sequence[Any]) -> Any:
    """An array or a dict in the list may have been changed in place."""
    return mark_of(items[:: len(items) // _COMPARED_ITEMS + 1])
