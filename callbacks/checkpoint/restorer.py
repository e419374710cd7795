"""Having a call to `fit` that is beginning go on from a checkpoint. No file is changed here."""

from __future__ import annotations

import dataclasses
import functools
import sys
from pathlib import Path
from typing import Any, Callable, Mapping, NamedTuple

from ..backends import variables
from ..backends.environment import arithmetic
from ..backends.saved_state import sync
from ..compat.optimizer_settings import NewSettings
from ..compat.patches import Patches
from ..compat.random_state import restore_global
from ..compat.resuming import rehearse_ddp, start_at_epoch, trace_step
from ..core.differences import describe, differences
from ..core.executions import Logs
from ..core.messages import listed
from ..core.progress import Position
from ..loop.data_position import DataPosition
from ..loop.loop import Loop
from ..storage.checksums import FOLDER_SUFFIX
from .callback_states import LISTS, restore_callbacks, restore_records
from .loading import make_variables, restore_variables, restore_weights
from .script_state import ScriptState
from .worker_states import own_variables, state_of


class Changes(NamedTuple):
    """What a script has changed since a checkpoint, and the restore must follow.

    Attributes:
        settings: The optimizers' new settings.
        batch_sizes: The old batch size and the new one, if they differ.
        stoppers: If a callback's stop no longer holds, each `EarlyStopping` with its new state.
    """

    settings: NewSettings
    batch_sizes: tuple[int, int] | None = None
    stoppers: list[tuple[Any, dict[str, Any]]] | None = None


class Restorer:
    """Restores the model, the callbacks and the place in the data, for a resume or a replay.

    Attributes:
        first_epoch: The epoch at which the loop has been told to begin.
        doubts: What the restore has found that may make training differ from an unbroken run's.
    """

    def __init__(
        self, loop: Loop, data: DataPosition, script: ScriptState, warn: Callable[[str], None]
    ) -> None:
        self.first_epoch = 0
        self.doubts: list[str] = []
        self._loop, self._data, self._script, self._warn = loop, data, script, warn
        self._patches = Patches()
        self._saved_data: Any = None
        self._restore_again: Callable[[], None] | None = None

    def restore(
        self,
        path: Path,
        metadata: Logs,
        records: Mapping[str, Any],
        keep: Callable[[str, bytes], None] = lambda name, rows: None,
        check_for_signal: Callable[[], None] = lambda: None,
        changes: Changes | None = None,
    ) -> Position | None:
        """Restore a checkpoint. Return where training goes on, or None if not from just there.

        Args:
            path: The checkpoint.
            metadata: Its metadata, decoded.
            records: What the history log holds for the callbacks.
            keep: Is given the name of a `CSVLogger`'s file, and the rows that are cut off it.
            check_for_signal: Is called while the data is read up to its place.
            changes: What the script has changed since the checkpoint.
        """
        loop, model, cluster = self._loop, self._loop.model, self._loop.state.cluster
        changes = changes or Changes(NewSettings(model))
        recorded, now = metadata["arithmetic"], arithmetic(model, cluster.size)
        if other := differences(recorded, {key: now[key] for key in now.keys() & recorded.keys()}):
            self._warn(f"results may differ in their last bits: {describe(other)}.")
            self.doubts.append(describe(other))
        if unsaved := metadata.get("attributes", {}).get("unsaved"):
            names = listed(unsaved)
            self.doubts.append(
                f"{names} could not be saved, for want of `get_state` and `set_state`"
            )
        position, restore = self._prepare(path, metadata, records, keep, changes, windows=True)
        restore()
        epoch, asked_for = position.epoch + position.closed, loop.call.initial_epoch
        has_ended = position.closed and position.stopped
        # With a later `initial_epoch`, the script itself leaves the rest of this epoch out.
        goes_on = not has_ended and (position.closed or asked_for <= epoch)
        self._begin_at(sys.maxsize if has_ended else max(epoch, asked_for))
        if goes_on:
            self._data.resume(position, self._saved_data, check_for_signal, changes.batch_sizes)
            # The epoch's begin hooks will run a second time, and may lower the learning rate again.
            self._restore_again = None if position.closed else restore
        if cluster.has_own_variables and cluster.size > 2:
            loop.train_meter.before_next_call = lambda batches: rehearse_ddp(
                model, batches[0], own_variables(model).values()
            )
        return position if goes_on else None

    def restore_ended_call(self, path: Path, metadata: Logs, records: Mapping[str, Any]) -> None:
        """Restore the last checkpoint of a call that had ended, and have the call train nothing."""
        changes = Changes(NewSettings(self._loop.model))
        self._prepare(path, metadata, records, lambda *_: None, changes, windows=False)[1]()
        self._begin_at(sys.maxsize)

    def skip_with_later_weights(
        self, checkpoint: tuple[Path, Logs] | None, records: Mapping[str, Any]
    ) -> None:
        """Have a call that had ended train nothing, and return its `History`.

        Args:
            checkpoint: A later one and its metadata, or None to leave the weights as they are.
            records: What the history log holds for the callbacks.
        """
        model = self._loop.model
        if checkpoint is not None:
            sync(model)
            self._make_variables(*checkpoint, any_optimizer=True)
            restore_weights(model, *checkpoint, self._loop.state.cluster)
        for kind in ("History", "CSVLogger"):
            restore_records(self._loop.callbacks, records, kind)
        if hasattr(model.optimizer, "finalize_variable_values"):  # Its averages are untrained.
            self._patches.set(model.optimizer, "finalize_variable_values", lambda weights: None)
        self._begin_at(sys.maxsize)

    def is_input_the_same(self) -> bool:
        """After `restore`, return whether the input gives a batch that it gave then."""
        return self._data.is_as_it_was(self._saved_data)

    def _prepare(
        self,
        path: Path,
        metadata: Logs,
        records: Mapping[str, Any],
        keep: Callable[[str, bytes], None],
        changes: Changes,
        windows: bool,
    ) -> tuple[Position, Callable[[], None]]:
        """Make the variables, and return the position with a function that restores the rest."""
        loop, model, cluster = self._loop, self._loop.model, self._loop.state.cluster
        has_other_workers = metadata["arithmetic"].get("workers", cluster.size) != cluster.size
        own = self._own_part(metadata, has_other_workers)
        self._saved_data = own.get("data")
        sync(model)
        by_name, saved = changes.settings.can_match_by_name, metadata["variables"]["optimizer"]
        if path.suffix == FOLDER_SUFFIX:
            by_name = by_name and bool(changes.settings.saved_places(len(saved)))
        self._make_variables(path, metadata, any_optimizer=by_name)
        position = self._go_to(metadata, changes, has_other_workers)

        def restore() -> None:
            sync(model)
            restore_variables(model, path, metadata, cluster, changes.settings)
            changes.settings.apply()
            for name, variable in own_variables(model).items() if own.get("variables") else ():
                if name in own["variables"]:
                    variables.assign(variable, own["variables"][name])
            if "attributes" in metadata:
                self._script.set_state(metadata["attributes"], records.get(LISTS, {}))
            states = {**metadata["callbacks"], **own.get("callbacks", {})}
            epoch = position.epoch + position.closed
            restore_callbacks(loop.callbacks, states, records, epoch, keep, windows)
            for stopper, state in changes.stoppers or ():
                vars(stopper).update(state)
            restore_global(own["random"])
            if not position.closed and own.get("running_means") is not None:
                loop.train_meter.set_state(own["running_means"])

        return position, restore

    def _go_to(self, metadata: Logs, changes: Changes, has_other_workers: bool) -> Position:
        position, progress = Position(**metadata["position"]), dict(metadata["progress"])
        if has_other_workers or changes.batch_sizes:  # An epoch may have another number of steps.
            progress["epoch_length"] = None
        if changes.batch_sizes and not position.closed:
            old, new = changes.batch_sizes
            steps = (position.steps + position.skipped) * old // new
            position = dataclasses.replace(position, steps=steps, skipped=0)
            progress.update(origin=[progress["step"] - steps, progress["origin"][1]], skips=[])
        if changes.stoppers is not None:
            position = dataclasses.replace(position, stopped=False)
        self._loop.state.resume_at(position, progress)
        if changes.stoppers is not None:  # The stop may have cut the epoch short.
            self._loop.progress.end_epoch(stopped=False)
        return position

    def _make_variables(self, path: Path, metadata: Logs, any_optimizer: bool) -> None:
        model, late = self._loop.model, self._script.late_variables
        trace = functools.partial(trace_step, model, self._loop.call.dataset)
        make_variables(model, path, metadata, trace, late, any_optimizer)

    def _begin_at(self, epoch: int) -> None:
        self.first_epoch = epoch
        start_at_epoch(self._loop.model, epoch, self._patches)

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
