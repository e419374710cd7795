"""The keys that callbacks declare in `provides` and `requires`."""

from __future__ import annotations

from typing import Any, Mapping, Sequence

from ..backends.logs import plain_value
from ..compat.callback_lists import ListWatch
from ..core.datasets import split_key
from ..core.errors import BadInputError
from ..core.executions import Execution, Logs, is_among
from ..core.readings import Mean, Reading, Total

EVERY_KEY = "*"
_KINDS = ("mean", "sum", "last")


class LogKeys:
    """Tells the keys that fitrig's callbacks add to one call's logs from the other keys.

    Attributes:
        added: The keys that a callback provides and does not also read.
        measured: The added keys that measure the run and not the model, such as `throughput`.
        of_epoch: The keys that the latest epoch's logs had before any callback saw them.
        datasets: The names of the data sets whose metrics are logged as `<name>/<metric>`.
    """

    def __init__(self, watch: ListWatch) -> None:
        self.added: set[str] = set()
        self.measured: set[str] = set()
        self.of_epoch: set[str] = set()
        self.datasets: list[str] = []
        self._provided: set[str] = set()
        self._watch = watch

    @property
    def are_on_a_progress_bar(self) -> bool:
        return self._watch.draws_progress_bar

    def declare(self, callback: Any) -> None:
        """Take in what one of fitrig's callbacks provides."""
        _check_kinds(callback)
        added = set(callback.provides) - set(callback.requires)
        self._provided.update(callback.provides)
        self.added |= added
        if not callback.provides_metrics:
            self.measured |= added
        if not callback.on_progress_bar:
            self.hide_from_progress_bar(*added)

    def split(self, key: str) -> tuple[str | None, str]:
        """Return a key's data set, or None for a key of training, and the metric's name."""
        return split_key(str(key), self.datasets)

    def hide_from_progress_bar(self, *keys: str) -> None:
        self._watch.hidden_keys.update(keys)

    def undeclared(self, epoch_logs: Logs) -> set[str]:
        """Return the keys that callbacks have added to an epoch's logs without declaring them."""
        new = epoch_logs.keys() - self.of_epoch
        return {key for key in new if not is_among(key, self._provided)}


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


def publish_keys(callback: Any, execution: Execution, logs: Logs) -> None:
    """Give a reading to each key for which a callback's `provides` names a kind."""
    for key, kind in _kinds(callback).items():
        if key not in logs or execution.reading(logs, key) is not None:
            continue
        value = plain_value(logs[key])
        values = value if isinstance(value, list) else [value]
        if not values:  # `step_values` has none for a model whose steps are not recorded.
            del logs[key]
            continue
        if len(values) not in (1, execution.steps) or not isinstance(values[0], (int, float)):
            raise BadInputError(
                f"{type(callback).__name__} must log {key!r} as a number, or as one for each of "
                f"the execution's {execution.steps} steps, not as {logs[key]!r:.80}."
            )
        weights = list(execution.samples or [1.0] * execution.steps)
        if kind == "mean":
            # One value for several steps stands for each of them.
            reading: Reading = Mean.of(values * (execution.steps // len(values)), weights)
        else:
            reading = Total(values) if kind == "sum" else Reading(values)
        execution.publish(logs, key, reading)


def _check_kinds(callback: Any) -> None:
    for key, kind in _kinds(callback).items():
        if kind not in _KINDS:
            raise BadInputError(
                f"{type(callback).__name__}.provides has {kind!r} for {key!r}, and can have "
                f"{', '.join(map(repr, _KINDS))}."
            )


def _kinds(callback: Any) -> Mapping[str, str]:
    return callback.provides if isinstance(callback.provides, dict) else {}


def _declared(callback: Any, attribute: str) -> set[str]:
    keys = getattr(callback, attribute, ())
    return set(keys) if isinstance(keys, (tuple, list, set, frozenset, dict)) else set()
