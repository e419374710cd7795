"""The keys that users' callbacks add to the logs, and how they enter a window."""

from __future__ import annotations

from typing import Any, Mapping

from ..backends.logs import plain_value
from ..core.errors import BadInputError
from ..core.executions import Execution, Logs
from ..core.readings import Mean, Reading, Total

_KINDS = ("mean", "sum", "last")


def check_kinds(owner: Any) -> None:
    for key, kind in _kinds(owner).items():
        if kind not in _KINDS:
            raise BadInputError(
                f"{type(owner).__name__}.provides has {kind!r} for {key!r}, and can have "
                f"{', '.join(map(repr, _KINDS))}."
            )


def publish_keys(owner: Any, execution: Execution, logs: Logs) -> None:
    """Give a reading to each key for which a callback's `provides` names a kind."""
    for key, kind in _kinds(owner).items():
        if key not in logs or execution.reading(logs, key) is not None:
            continue
        value = plain_value(logs[key])
        values = value if isinstance(value, list) else [value]
        if not values:  # `step_values` has none for a model whose steps are not recorded.
            del logs[key]
            continue
        if len(values) not in (1, execution.steps) or not isinstance(values[0], (int, float)):
            raise BadInputError(
                f"{type(owner).__name__} must log {key!r} as a number, or as one for each of the "
                f"execution's {execution.steps} steps, not as {logs[key]!r:.80}."
            )
        weights = list(execution.samples or [1.0] * execution.steps)
        if kind == "mean":
            # One value for several steps stands for each of them.
            reading: Reading = Mean.of(values * (execution.steps // len(values)), weights)
        else:
            reading = Total(values) if kind == "sum" else Reading(values)
        execution.publish(logs, key, reading)


def _kinds(owner: Any) -> Mapping[str, str]:
    return owner.provides if isinstance(owner.provides, dict) else {}
