"""The attributes of an object that have changed since a moment, and giving them to another process.

What has not changed is left to the script. So a setting that the user edits still counts, and data
that a callback only holds is not saved.
"""

from __future__ import annotations

import enum
import functools
import time
import types
from typing import Any, Callable, Container, Iterator, List, Mapping, NamedTuple

from ..core.by_value import is_users_class
from .values import MOST_KEYS, SCALARS, LikelyStateError, Packer, mark_of, restored

# Each is a saved key, how the value has changed, and the saved value.
Changes = List[Any]

_INSIDE, _IN_PLACE, _NEW, _GONE = "inside", "in place", "new", "gone"
_MEMBER, _SECONDS_AGO = "member of its enum", "seconds ago"
_DEEPEST = 3
_ABSENT = object()


class _First(NamedTuple):
    """An attribute as it first was.

    Attributes:
        scalar: The value itself in a list, if it is a number, a text or None. Else an empty list.
        inner: The watch on what the value holds, if that is a small dict or a helper object.
    """

    id: int
    kind: type
    mark: Any
    scalar: list[Any]
    inner: Attributes | None


class Attributes:
    """Watches an object's attributes, or a dict's items, from now on.

    Args:
        holder: The object or the dict.
        ignored: The ids of the objects that are saved in another way.
        read: Returns the attributes to watch. By default, those are all of them.
        depth: In how many watched objects the holder is.

    Attributes:
        unsaved: The paths of the attributes that `changes` has had to leave out, each with
            whether training is likely to depend on it.
    """

    def __init__(
        self,
        holder: Any,
        ignored: Container[int],
        read: Callable[[Any], Mapping[Any, Any]] | None = None,
        depth: int = 0,
    ) -> None:
        self.unsaved: dict[str, bool] = {}
        self._holder, self._read = holder, functools.partial(read or attributes_of, holder)
        self._began = time.time()
        self._first: dict[Any, _First] = {}
        for key, value in self._read().items():
            is_opened = depth < _DEEPEST and _can_be_opened(value) and id(value) not in ignored
            inner = Attributes(value, ignored, depth=depth + 1) if is_opened else None
            mark = None if is_opened else _mark(value, ignored)
            scalar = [value] if type(value) in SCALARS else []
            self._first[key] = _First(id(value), type(value), mark, scalar, inner)

    def changes(self, packer: Packer, path: str, also: Container[str] = ()) -> Changes:
        """Return what has changed, and what has a path in `also`, in a form that can be saved."""
        present, found, self.unsaved = self._read(), [], {}
        has_new_object = False
        for key, value in present.items():
            first = self._first.get(key)
            try:
                if change := self._change(first, value, packer, f"{path}/{key}", also):
                    found.append([packer.pack(key), *change])
            except Exception as error:  # Such as an open file, or a tensor of a traced graph.
                if not callable(value) and id(value) not in packer.ignored:
                    self.unsaved[f"{path}/{key}"] = isinstance(error, LikelyStateError)
                    has_new_object |= first is None or first.scalar == [None]
        if has_new_object:  # A flag may say that the object has been made, and it will not be.
            found = [each for each in found if not isinstance(each[2], bool)]
        gone = (key for key in self._first if key not in present and type(key) in SCALARS)
        return found + [[key, _GONE, None] for key in gone]

    def restore(self, changes: Changes, lists: Mapping[str, Any], ignored: Container[int]) -> None:
        """Apply saved changes. Other numbers and texts get their first values back."""
        present = self._read()
        saved = {restored(key, None, lists, ()): rest for key, *rest in changes}
        for key, first in self._first.items():
            value = _ABSENT if key in saved else present.get(key)
            if first.inner is not None and id(value) == first.id:
                first.inner.restore([], lists, ignored)
            elif first.scalar and type(value) in SCALARS and repr(value) != first.mark:
                self._set(key, first.scalar[0])
        for key, (how, value) in saved.items():
            if how == _INSIDE:
                inner = key in self._first and self._first[key].inner
                if inner:
                    inner.restore(value, lists, ignored)
            elif how == _GONE:
                (self._holder if isinstance(self._holder, dict) else vars(self._holder)).pop(key, 0)
            elif how == _MEMBER:
                self._set(key, getattr(type(present.get(key)), value, present.get(key)))
            elif how == _SECONDS_AGO:
                self._set(key, time.time() - value)
                self._began = min(self._began, time.time() - value - 1)
            else:
                filled = present.get(key) if how == _IN_PLACE else None
                made = restored(value, filled, lists, ignored)
                if made is not present.get(key, _ABSENT):
                    self._set(key, made)

    def _change(
        self, first: _First | None, value: Any, packer: Packer, path: str, also: Container[str]
    ) -> list[Any] | None:
        is_in_place = first is not None and first.id == id(value)
        if first is not None and first.inner is not None and is_in_place and _can_be_opened(value):
            inside = first.inner.changes(packer, path, also)
            self.unsaved.update(first.inner.unsaved)
            return [_INSIDE, inside] if inside else None
        if first is not None and path not in also and first.mark == _mark(value, packer.ignored):
            return None
        if isinstance(value, enum.Enum) and first is not None and first.kind is type(value):
            return [_MEMBER, value.name]
        now = time.time()
        if type(value) is float and self._began <= value <= now:  # A timer's start.
            return [_SECONDS_AGO, now - value]
        return [_IN_PLACE if is_in_place else _NEW, packer.pack(value, path, is_in_place)]

    def _set(self, key: Any, value: Any) -> None:
        if isinstance(self._holder, dict):
            self._holder[key] = value
        else:
            setattr(self._holder, key, value)


def attributes_of(holder: Any) -> dict[Any, Any]:
    """Return a dict's items, or an object's attributes with the containers of its own class."""
    if isinstance(holder, dict):
        return dict(holder)
    of_class = vars(type(holder)).items() if is_users_class(type(holder)) else ()
    shared = {k: v for k, v in of_class if isinstance(v, (list, dict)) and not k.startswith("_")}
    return {**shared, **vars(holder)}


def paths_in(changes: Changes, path: str) -> Iterator[str]:
    """Yield the path of each attribute that has changed."""
    for key, how, value in changes:
        yield from paths_in(value, f"{path}/{key}") if how == _INSIDE else [f"{path}/{key}"]


def _can_be_opened(value: Any) -> bool:
    """Return whether a value is a small dict, or a helper object such as a running average.

    A data set is no helper: its place is restored by repeating how it was read.
    """
    if isinstance(value, dict):
        return len(value) <= MOST_KEYS
    kind = type(value)
    is_other = any(hasattr(kind, name) for name in ("__getitem__", "__iter__", "variables"))
    is_helper = kind is types.SimpleNamespace or (not is_other and is_users_class(kind))
    return is_helper and hasattr(value, "__dict__") and not isinstance(value, enum.Enum)


def _mark(value: Any, ignored: Container[int]) -> Any:
    try:
        return mark_of(value, ignored)
    except Exception:  # Such as a tensor of a graph that was traced.
        return id(value)
