"""Checks that each callback stands after those whose keys it reads."""

from __future__ import annotations

from typing import Any, Sequence

from ..core.errors import BadInputError

EVERY_KEY = "*"


def check_order(callbacks: Sequence[Any]) -> None:
    """Raise if a callback `requires` a key that a later one `provides`."""
    for position, consumer in enumerate(callbacks):
        needs = _declared(consumer, "requires")
        for producer in callbacks[position + 1 :]:
            keys = _declared(producer, "provides")
            # Two callbacks that both read and rewrite a key may stand in either order.
            keys -= _declared(producer, "requires") & _declared(consumer, "provides")
            late = keys if EVERY_KEY in needs else keys & needs
            if late:
                first, second = type(consumer).__name__, type(producer).__name__
                raise BadInputError(
                    f"{first} reads {min(late)!r} but stands before {second}, which provides it. "
                    f"Move {second} ahead of {first} in the list of callbacks, or pass it to "
                    "from_hyperparams in `extra`."
                )


def _declared(callback: Any, attribute: str) -> set[str]:
    keys = getattr(callback, attribute, ())
    return set(keys) if isinstance(keys, (tuple, list, set, frozenset, dict)) else set()
