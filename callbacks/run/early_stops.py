"""Which callback has stopped a call early, and whether it would still have stopped it there."""

from __future__ import annotations

import inspect
import numbers
from typing import Any, Mapping, Sequence

from ..compat.stock_callbacks import is_early_stopping, replay_early_stopping


class EarlyStops:
    """Notes the callbacks' settings as a call begins, before training or a restore changes any."""

    def __init__(self, callbacks: Sequence[Any], model: Any) -> None:
        self._callbacks, self._model = callbacks, model
        self._settings = {id(each): _settings_of(each) for each in callbacks}

    def describe(self, stopper: Any) -> dict[str, Any] | None:
        """Return what a checkpoint records of the callback that has set `stop_training`."""
        if id(stopper) not in self._settings:
            return None
        return {"class": type(stopper).__name__, "settings": self._settings[id(stopper)]}

    def would_stop(self, metadata: Mapping[str, Any], history: Mapping[str, Any]) -> bool:
        """Return whether a call that was stopped at a checkpoint stays stopped.

        Args:
            metadata: The checkpoint's.
            history: The state of the call's `History`.
        """
        stopper = metadata.get("stopped_by")
        if stopper is None:  # Of a run of an earlier release, only `EarlyStopping` is known.
            states = metadata["callbacks"].values()
            if not any(isinstance(e, dict) and e.get("stopped_epoch") for e in states):
                return True
        elif any(self.describe(each) == stopper for each in self._callbacks):
            return True
        stoppers = list(filter(is_early_stopping, self._callbacks))
        if stoppers and not history:
            return True
        return any(replay_early_stopping(e, self._model, history) is None for e in stoppers)

    def states_to_go_on(self, history: Mapping[str, Any]) -> list[tuple[Any, dict[str, Any]]]:
        """Return each `EarlyStopping`, with the state that its present settings lead to."""
        stoppers = filter(is_early_stopping, self._callbacks)
        return [(e, replay_early_stopping(e, self._model, history) or {}) for e in stoppers]


def _settings_of(callback: Any) -> dict[str, Any]:
    """Return the numbers and texts that a callback keeps under the names of its arguments."""
    names = inspect.signature(type(callback).__init__).parameters
    values = {name: value for name, value in vars(callback).items() if name in names}
    # `EarlyStopping` gives `min_delta` a sign once it knows its mode.
    return {
        name: value if isinstance(value, str) else repr(abs(float(value)))
        for name, value in values.items()
        if isinstance(value, (str, numbers.Real)) and name != "verbose"
    }
