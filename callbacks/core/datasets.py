"""The data sets that checkpoints are scored on: their names, their keys in the logs, and their ids.

An id is `<kind>-<hash>`. Ids of different kinds say nothing about one another.

| Kind | The hash is of |
|---|---|
| `arrays` | Every sample, as it was given |
| `batches` | Every sample, as the model got it |
| `stream` | What a data set or a loader holds. Other data may have the same hash |
| `part` | The same, and how many of the batches are used |
| `share2` and so on | The first worker's data, in a job of that many workers |
"""

from __future__ import annotations

from typing import Any, Container

from .errors import BadInputError

VALIDATION, TEST = "validation", "test"
_LONGEST_NAME = 64


def check_name(name: Any, what: str) -> str:
    """Return a data set's name, if it can begin a key of the logs."""
    is_text = isinstance(name, str) and name.isprintable() and name == name.strip()
    if not (is_text and 0 < len(name) <= _LONGEST_NAME and "/" not in name):
        raise BadInputError(f"{what} must be a short name with no '/' in it, not {name!r:.80}.")
    if name != name.lower() and name.lower() in (VALIDATION, TEST):
        raise BadInputError(f"{what} is {name!r}. Write {name.lower()!r}, or choose another name.")
    return str(name)


def prefix_of(dataset: str) -> str:
    """Return what stands before a metric's name in the logs: `val_`, or `<name>/`."""
    return "val_" if dataset == VALIDATION else f"{dataset}/"


def split_key(key: str, names: Container[str]) -> tuple[str | None, str]:
    """Return a key's data set and its metric. A key of training has no data set.

    Args:
        key: A key of the logs.
        names: The data sets other than `validation`.
    """
    name, slash, metric = key.partition("/")
    if slash and name in names:
        return name, metric
    return (VALIDATION, key[4:]) if key.startswith("val_") else (None, key)


def is_exact(data: str | None) -> bool:
    """Return whether no other data has this id."""
    return _kind_of(data) in ("arrays", "batches")


def differ(one: str | None, other: str | None) -> bool:
    """Return whether two ids are of one kind, and are not the same."""
    return _kind_of(one) == _kind_of(other) and one != other


def continues(earlier: str | None, later: str | None) -> bool:
    """Return whether two calls to `fit` count as validating on the same data.

    They do if that is unknown: for a run of an earlier release, or with another number of workers.
    """
    kinds = {_kind_of(earlier), _kind_of(later)}
    is_shared_anew = len(kinds) > 1 and any(kind.startswith("share") for kind in kinds)
    return earlier == later or not (earlier and later) or is_shared_anew


def _kind_of(data: str | None) -> str:
    return (data or "").partition("-")[0]
