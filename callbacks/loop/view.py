"""What a callback may read of the call to `fit` or `evaluate`, and what it may ask for."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Callable, Collection, NamedTuple, Sequence

from ..core.cluster import Cluster
from ..core.executions import Execution, Logs
from ..core.messages import Notices
from ..core.progress import Progress
from ..recording.meter import Meter
from ..recording.taps import LayerTap
from .log_keys import LogKeys
from .state import Evaluated, LoopState
from .time_spent import TimeSpent


class Needs(NamedTuple):
    """What a callback declares before a call begins.

    Attributes:
        records: What each step must record, beside the metrics and the learning rate.
        epoch_length: How many steps to count as one epoch, whatever Keras calls an epoch.
        evaluated: The checkpoint whose weights a call to `evaluate` is about to test.
        layer_steps: Chooses the steps whose layers are measured, as `Meter` describes.
    """

    records: Collection[str | LayerTap] = ()
    epoch_length: float | None = None
    evaluated: Evaluated | None = None
    layer_steps: Callable[[int, int], Sequence[int]] | None = None


@dataclass(frozen=True)
class LoopView:
    """One callback's read-only view of a call. Only `Loop` and its controllers change the call.

    Attributes:
        model: The model. Unlike a callback's `model`, reading it does not copy JAX's state back.
        training: Whether the call is to `fit`.
        has_another_model: Whether the callback's last `fit` trained another model than this one.
        is_by_hand: Whether a loop of the user's calls the hooks, and not Keras's.
        validation_freq: That argument of `fit`.
        progress: How far the model has been trained.
        meter: What measures the steps of training or, in a call to `evaluate`, of the evaluation.
        keys: Which keys of the logs the callbacks provide.
        time_spent: Where the call's time has gone.
        notices: Gives each warning once in a call.
    """

    model: Any
    training: bool
    has_another_model: bool
    is_by_hand: bool
    validation_freq: Any
    progress: Progress
    meter: Meter
    keys: LogKeys
    time_spent: TimeSpent
    notices: Notices
    _state: LoopState

    @property
    def cluster(self) -> Cluster:
        """The processes that train the model together."""
        return self._state.cluster

    @property
    def execution(self) -> Execution:
        """The latest execution."""
        return self._state.execution

    @property
    def keras_epoch(self) -> int:
        """The number that Keras gave the present epoch, from 0."""
        return self._state.keras_epoch

    @property
    def is_first_fit(self) -> bool:
        """Whether this is the first call to `fit` of its run."""
        return self.training and self._state.fit_number == 1

    @property
    def has_failed(self) -> bool:
        """Whether an exception is ending the call. Other workers then join no all-reduce."""
        return not self._state.is_open

    @property
    def evaluated(self) -> Evaluated:
        """The checkpoint that is being evaluated, or else the step and epoch of training."""
        return self._state.evaluated or Evaluated(self.progress.step, self.progress.epoch)

    def dataset_of(self, logs: Logs) -> str:
        """Return the name of the data set on which a call to `evaluate` has given these logs."""
        return self._state.dataset_of(logs)
