"""Attributes set on single objects for a while, and then put back."""

from __future__ import annotations

from typing import Any

_ABSENT = object()


class Patches:
    """Shadows attributes of instances, never of classes.

    It writes to `__dict__`, because Keras tracks, and would save, what passes `__setattr__`.
    """

    def __init__(self) -> None:
        self._made: list[tuple[dict[str, Any], str, Any, Any]] = []

    def set(self, target: Any, name: str, value: Any) -> None:
        attributes = target.__dict__
        self._made.append((attributes, name, value, attributes.get(name, _ABSENT)))
        attributes[name] = value

    def undo(self) -> None:
        """Put everything back, except where somebody else has since set the attribute."""
        while self._made:
            attributes, name, value, before = self._made.pop()
            if attributes.get(name) is not value:
                continue
            if before is _ABSENT:
                del attributes[name]
            else:
                attributes[name] = before

    def __enter__(self) -> Patches:
        return self

    def __exit__(self, *exception: object) -> None:
        self.undo()
