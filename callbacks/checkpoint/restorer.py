"""Having a call to `fit` that is beginning go on from a checkpoint. No file is changed here."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Any, Callable, Mapping

from ..backends import variables
from ..backends.environment import arithmetic
from ..backends.saved_state import sync
from ..compat.optimizers import parts_of
from ..compat.patches import Patches
from ..compat.random_state import restore_global
from ..compat.resuming import build_optimizer, rehearse_ddp, start_at_epoch, trace_step
from ..core.differences import describe, differences
from ..core.executions import Logs
from ..core.progress import Position
from ..loop.data_position import DataPosition
from ..loop.loop import Loop
from .callback_states import restore_callbacks
from .loading import make_variables, restore_variables
from .worker_states import own_variables, state_of


class Restorer:
    """Restores the model, the callbacks and the place in the data, for a resume or a replay.

    Attributes:
        first_epoch: The epoch at which the loop has been told to begin.
    """

    def __init__(self, loop: Loop, data: DataPosition, warn: Callable[[str], None]) -> None:
        self.first_epoch = 0
        self._loop, self._data, self._warn = loop, data, warn
        self._patches = Patches()
        self._restore_again: Callable[[], None] | None = None

    def skip_all_epochs(self) -> None:
        model, self.first_epoch = self._loop.model, sys.maxsize
        start_at_epoch(model, self.first_epoch, self._patches)
        if any(getattr(each, "use_ema", False) for each in parts_of(model.optimizer)):
            build_optimizer(model)  # `fit` ends by reading its averages.

    def restore(
        self,
        path: Path,
        metadata: Logs,
        records: Mapping[str, Any],
        keep: Callable[[str, bytes], None],
        check_for_signal: Callable[[], None],
    ) -> bool:
        """Restore a checkpoint. Return whether training goes on from just that place.

        Args:
            path: The checkpoint.
            metadata: Its metadata, decoded.
            records: What the history log holds for the callbacks.
            keep: Is given the name of a `CSVLogger`'s file, and the rows that are cut off it.
            check_for_signal: Is called while the data is read up to its place.
        """
        loop, model, cluster = self._loop, self._loop.model, self._loop.state.cluster
        position, recorded = Position(**metadata["position"]), metadata["arithmetic"]
        now = {
            key: value for key, value in arithmetic(model, cluster.size).items() if key in recorded
        }
        if changes := differences(recorded, now):
            self._warn(f"results may differ in their last bits: {describe(changes)}.")
        epoch = position.epoch + position.closed
        has_other_workers = recorded.get("workers", cluster.size) != cluster.size
        own = self._own_part(metadata, has_other_workers)

        def restore() -> None:
            sync(model)
            restore_variables(model, path, metadata, cluster)
            for name, variable in own_variables(model).items() if own.get("variables") else ():
                if name in own["variables"]:
                    variables.assign(variable, own["variables"][name])
            states = {**metadata["callbacks"], **own.get("callbacks", {})}
            restore_callbacks(loop.callbacks, states, records, epoch, keep)
            restore_global(own["random"])
            if not position.closed and own.get("running_means") is not None:
                loop.train_meter.set_state(own["running_means"])

        sync(model)
        make_variables(model, path, metadata, lambda: trace_step(model, loop.call.dataset))
        progress = metadata["progress"]
        # With other workers, an epoch may have another number of steps.
        loop.state.resume_at(
            position, {**progress, "epoch_length": None} if has_other_workers else progress
        )
        restore()
        asked_for = loop.call.initial_epoch
        has_ended = position.closed and position.stopped
        # With a later `initial_epoch`, the script itself leaves the rest of this epoch out.
        goes_on = not has_ended and (position.closed or asked_for <= epoch)
        self.first_epoch = sys.maxsize if has_ended else max(epoch, asked_for)
        if goes_on:
            self._data.resume(position, own.get("data"), check_for_signal)
            # The epoch's begin hooks will run a second time, and may lower the learning rate again.
            self._restore_again = None if position.closed else restore
        start_at_epoch(model, self.first_epoch, self._patches)
        if cluster.has_own_variables and cluster.size > 2:
            loop.train_meter.before_next_call = lambda batches: rehearse_ddp(
                model, batches[0], own_variables(model).values()
            )
        return goes_on

    def before_training(self) -> None:
        """Restore once more, now that the callbacks have had the first epoch's begin hook."""
        again = self._restore_again
        self.close()
        if self._loop.state.keras_epoch < self.first_epoch:
            self._warn(
                "the checkpoint is restored, but the loop did not skip the epochs that it has had. "
                "It trains them once more, unless you pass `initial_epoch`."
            )
        elif again is not None:
            again()

    def close(self) -> None:
        self._patches.undo()
        self._restore_again = None

    def _own_part(self, metadata: Logs, has_other_workers: bool) -> Logs:
        """Return this worker's own place in the data, random state, variables and callbacks."""
        cluster = self._loop.state.cluster
        chiefs = {key: metadata.get(key) for key in ("data", "random", "running_means")}
        if not (cluster.has_own_state or "workers" in metadata):
            return chiefs
        if has_other_workers or "workers" not in metadata:
            # With the chief's random state, all would shuffle and drop out alike.
            return {**chiefs, "data": None, "random": chiefs["random"] if cluster.is_chief else {}}
        return chiefs if cluster.is_chief else state_of(metadata["workers"], cluster.rank)
