"""Carrying on from a run's newest checkpoint, past the calls to `fit` that had ended."""

from __future__ import annotations

import contextlib
from pathlib import Path
from typing import Any, Callable, Collection, Iterator, NamedTuple

from ..backends import device
from ..checkpoint.callback_states import HistoryLog, restore_records
from ..checkpoint.choice import unreadable
from ..checkpoint.format import read_metadata
from ..checkpoint.loading import decoded
from ..checkpoint.restorer import Changes, Restorer
from ..checkpoint.script_state import ScriptState
from ..compat.optimizer_settings import NewSettings
from ..compat.random_state import stateful_random_operations
from ..core.cluster import ALONE
from ..core.continuation import (
    Description,
    Difference,
    Standing,
    check_continuation,
    check_fork,
    differences_between,
)
from ..core.errors import BadInputError
from ..core.executions import Execution, Logs
from ..core.messages import console, listed, logger, show
from ..core.progress import Position
from ..loop.data_position import DataPosition
from ..loop.loop import Loop
from ..storage.checksums import is_placeholder
from ..storage.run_directory import RunDirectory
from ..storage.set_aside import SetAside
from .calls import first_weights_in
from .early_stops import EarlyStops
from .exactness import ExactnessCheck
from .fork import Fork, is_at_its_fork
from .identity import Identity
from .rewind import rewind, start_again
from .saved_run import SavedRun

# The differences that a restore must know of, where the caller has allowed them.
_APPLIED = ("optimizer", "batch_size")


class Restored(NamedTuple):
    """The checkpoint from which the run has resumed.

    Attributes:
        position: Where training goes on; None if it does not begin just there.
        call_ends: The last saved step of each of the run's calls to `fit`, by the call's number.
    """

    path: Path
    metadata: Logs
    position: Position | None
    call_ends: dict[int, int]


class _Verdict(NamedTuple):
    """What the chief has found, and tells the other workers."""

    is_finished: bool = False
    lifts_stop: bool = False
    differences: list[Any] = []  # noqa: RUF012
    variable_names: list[list[str]] = []  # noqa: RUF012


class Resumer:
    """Checks that a call may continue the run, restores a checkpoint, and has `fit` begin there.

    A call that had ended before the newest checkpoint trains nothing, and changes no file. It
    leaves the model, the optimizer and the callbacks as it left them the first time.

    Args:
        directory: The run.
        allowed: The names in `allow_changes`; None if the caller has compared the run itself.
        verified: A checkpoint that the caller has just verified, and that is not verified again.
        fork: What the run starts from, if the folder does not hold it yet.
    """

    def __init__(
        self,
        directory: RunDirectory,
        allowed: Collection[str] | None,
        verified: Path | None = None,
        fork: Fork | None = None,
    ) -> None:
        self._fork = fork
        self._directory, self._allowed, self._verified = directory, allowed, verified
        self._restorer: Restorer | None = None
        self._lost_random_state: str | None = None

    def check(self, loop: Loop, data: DataPosition, identity: Identity, stops: EarlyStops) -> None:
        """Raise unless this call may continue the run. Nothing has been written yet."""
        self._loop, self._data, self._identity, self._stops = loop, data, identity, stops
        self._cluster, self._calls, self._restorer = loop.state.cluster, identity.calls, None
        if self._calls.resume is None:
            self._calls.resume = SavedRun(self._verified)
        self._saved: SavedRun = self._calls.resume
        self._saved.begin_call(self._directory, self._cluster, data.why_unsupported is None)
        if self._calls.awaits_resume:
            self._verdict = _Verdict(*self._cluster.from_chief(self._check_under_the_lock))

    def resume(
        self, history: HistoryLog, script: ScriptState, check_for_signal: Callable[[], None]
    ) -> Restored | None:
        """Restore this call's checkpoint. If it is the run's newest, cut the logs back to it."""
        self._warn_of_unread_input()
        self._loop.train_meter.while_tracing.append(self._naming_lost_random_state)
        if not self._calls.awaits_resume:
            return None
        self._restorer = Restorer(self._loop, self._data, script, self._warn)
        is_ended = self._cluster.from_chief(lambda: self._saved.last_call() > self._number)
        if is_ended:
            self._skip(self._restorer)
            return None
        name, directory = self._saved.newest_for_all(), self._directory
        for reason in self._saved.passed_over.values():
            self._warn(reason)
        restored = None
        if name is not None:
            restored = self._go_on(self._restorer, name, history, check_for_signal)
        elif self._cluster.is_chief:
            with directory.rewinding():
                start_again(directory, list(self._saved.passed_over))
        self._calls.awaits_resume, directory.as_found = False, {}
        return restored

    def before_training(self) -> None:
        if self._restorer is not None:
            self._restorer.before_training()

    def after_execution(self, execution: Execution, logs: Logs) -> None:
        check, step = self._saved.check, self._loop.progress.step
        if check is not None and check.has_steps_left:
            check.compare(self._directory, execution, logs, step, self._causes_of_a_difference)

    def end(self) -> None:
        restorer, self._restorer = self._restorer, None
        if restorer is not None:
            restorer.close()
            if restorer.first_epoch and not self._loop.train_meter.steps_run:
                self._saved.unread_input = self._data.input_with_memory

    @property
    def _number(self) -> int:
        return self._loop.state.fit_number

    def _check_under_the_lock(self) -> _Verdict:
        directory = self._directory
        if self._allowed is None:
            return self._compare(self._saved, directory.name)
        directory.refresh()
        if self._fork is not None and not self._calls.count:
            self._start_the_fork(self._fork)
        if not directory.will_resume(resume=True):
            return _Verdict()
        directory.lock()
        try:
            return self._compare(self._saved, directory.name)
        except BaseException:
            directory.unlock()
            # A `CSVLogger` that stands before the run has emptied its file already.
            restore_records(
                self._loop.callbacks, self._saved.call(self._number).records, "CSVLogger"
            )
            raise

    def _start_the_fork(self, fork: Fork) -> None:
        self._directory.will_resume(resume=True)  # It refuses a folder with a user's own files.
        point = fork.find(self._directory)
        if point is None:
            return
        of_parent = SavedRun(point.checkpoint, point.metadata["step"])
        of_parent.begin_call(point.parent, ALONE, self._data.why_unsupported is None)
        if of_parent.newest().checkpoint != point.checkpoint:
            raise BadInputError(
                f"Cannot fork from {point.name}: this loop begins only at an epoch's end."
            )
        self._compare(of_parent, point.name, is_parent=True)  # A refusal comes before any write.
        fork.start(self._directory, point, self._identity.hyperparams)

    def _compare(self, saved: SavedRun, name: str, is_parent: bool = False) -> _Verdict:
        number, metadata = self._number, saved.newest().metadata
        if not metadata:
            return _Verdict()
        position, call = Position(**metadata["position"]), saved.call(number)
        now, has_later_call = self._identity.whole_description(), saved.last_call() > number
        epochs_begun = position.epoch + 1
        is_stopped = position.closed and position.stopped and not has_later_call
        stays_stopped = is_stopped and self._stops.would_stop(metadata, call.history)
        is_trained = position.closed and epochs_begun >= (now["call"]["epochs"] or epochs_begun + 1)
        first_weights = first_weights_in.get(metadata.get("run_id") or "")
        origin = None if is_parent else self._origin(metadata["step"])
        is_fork = is_parent or origin is not None
        is_new_model = first_weights is not None and self._calls.count == 0 and not is_fork
        standing = Standing(
            epochs_begun=0 if has_later_call else epochs_begun,
            is_finished=not has_later_call and (stays_stopped or is_trained),
            has_later_call=has_later_call,
            has_another_model=is_new_model or saved.has_another_model,
        )
        saved.has_another_model = standing.has_another_model
        also, own = [], self._calls.first_weights
        if is_new_model and first_weights != own and standing.is_finished:
            also = [Difference("model", "the hash of the first weights", first_weights, own)]
        elif is_new_model and first_weights != own and has_later_call:
            self._warn(  # Whether the script has more calls than the run has had is not known yet.
                f"this process has trained another model in {self._directory.name}, and this model "
                "now gets that one's results. If it is a new trial, put {id} in run_dir."
            )
        before = saved.description_of(number, now)
        if is_fork and self._allowed is not None:
            found = check_fork(origin or name, before, now, standing, self._allowed)
        else:
            found = self._check_continuation(before, now, standing, also)
        names = before.get("optimizer_variables", {}).get("names", [])
        return _Verdict(standing.is_finished, is_stopped and not stays_stopped, found, names)

    def _origin(self, step: int) -> str | None:
        """Return `RUN@STEP` if the run is a fork, and has this checkpoint from its parent."""
        summary = self._directory.surviving_summary() or {}
        return f"{summary['parent']['run']}@{step}" if is_at_its_fork(summary, step) else None

    def _check_continuation(
        self, before: Description, now: Description, standing: Standing, also: list[Difference]
    ) -> list[Difference]:
        if self._allowed is None:
            return [each for each in differences_between(before, now) if each.name in _APPLIED]
        return check_continuation(self._directory.name, before, now, standing, self._allowed, also)

    def _go_on(
        self,
        restorer: Restorer,
        name: str,
        history: HistoryLog,
        check_for_signal: Callable[[], None],
    ) -> Restored:
        """Restore the newest checkpoint. No file changes until that suits the call."""
        directory, verdict, (path, metadata) = self._directory, self._verdict, self._read(name)
        call = self._saved.call(self._number, metadata)
        aside = SetAside(directory.set_aside, metadata["step"])
        if not self._saved.is_whole:
            self._warn(
                f"{directory.name}/.fitrig/history.jsonl is missing or damaged. So changes to the "
                "script may go unnoticed, and `History`, any `CSVLogger` and the lists of your "
                "callbacks may lack earlier epochs. metrics.jsonl has the run's rows."
            )
        history.carry_on(call.records)
        found = [] if verdict.is_finished else [Difference(*each) for each in verdict.differences]
        changes = self._changes(found, call.history)
        position = restorer.restore(
            path, metadata, call.records, aside.add, check_for_signal, changes
        )
        if verdict.is_finished:
            self._refuse_another_stream(restorer)
            self._say(
                f"Nothing is trained: this call to fit has already ended, at {path.name} of "
                f"{directory.name}"
            )
        elif origin := self._origin(metadata["step"]):
            self._say(f"Forking from {origin}")
        else:
            self._say(f"Resuming from {path.name}")
        for each in found:
            self._warn(f"from step {metadata['step'] + 1:,} on, {each}.")
        if self._cluster.is_chief:
            self._saved.check = None if found else ExactnessCheck(directory, metadata["step"])
            with directory.rewinding():
                rewind(directory, metadata, list(self._saved.passed_over), aside, found)
        return Restored(path, metadata, position, self._saved.call_ends())

    def _changes(self, found: list[Difference], history: Logs) -> Changes:
        settings = [
            each.detail for each in found if each.name == "optimizer" and each.is_adjustment
        ]
        sizes = next(
            (
                (each.old, each.new)
                for each in found
                if each.detail == "batch_size" and not each.is_adjustment
            ),
            None,
        )
        return Changes(
            settings=NewSettings(self._loop.model, settings, self._verdict.variable_names),
            batch_sizes=sizes if sizes and all(sizes) else None,
            stoppers=self._stops.states_to_go_on(history) if self._verdict.lifts_stop else None,
        )

    def _refuse_another_stream(self, restorer: Restorer) -> None:
        """A description does not show all of a stream, so compare a batch with the run's."""
        if self._allowed is None or "data" in self._allowed:
            return
        if self._cluster.sum([not restorer.is_input_the_same()])[0]:
            other = Difference("data", "a batch of the data", "one", "another")
            finished = Standing(is_finished=True)
            self._cluster.from_chief(lambda: self._check_continuation({}, {}, finished, [other]))

    def _skip(self, restorer: Restorer) -> None:
        """Have a call that had ended return as it did then."""
        name, is_its_own = self._cluster.from_chief(lambda: self._saved.end_of_call(self._number))
        newest = self._cluster.from_chief(self._saved.limits)
        records = self._saved.call(self._number, newest).records
        self._say(f"Skipping fit number {self._number}: the run has got to a later one")
        if name is not None and is_its_own:
            restorer.restore_ended_call(*self._read(name), records)
            return
        is_loaded, self._saved.loaded = (
            name in (None, self._saved.loaded),
            name or self._saved.loaded,
        )
        if not is_loaded and not self._saved.has_warned:
            self._saved.has_warned = True
            self._warn(
                f"the last checkpoint of fit number {self._number} is gone. Until a call that "
                f"still has its own, the model has the later weights of {name}."
            )
        restorer.skip_with_later_weights(None if is_loaded else self._read(str(name)), records)

    @contextlib.contextmanager
    def _naming_lost_random_state(self) -> Iterator[None]:
        yield
        if operations := stateful_random_operations():
            lost = f"the step draws from `tf.random` ({listed(operations)})"
            self._lost_random_state = lost
            self._loop.notices.warn(
                "tf.random",
                f"{lost}, whose state cannot be saved. So a resume will draw other numbers than an "
                "unbroken run. Use `keras.random` with a `SeedGenerator` that the model holds.",
            )

    def _causes_of_a_difference(self) -> list[str]:
        """Return what may have made a step differ from its first time, the likeliest first."""
        causes = [self._lost_random_state] if self._lost_random_state else []
        causes += ["the input gives other batches than before"] * self._data.has_changed
        causes += ["this loop cannot restore the data's order"] * bool(self._data.why_unsupported)
        causes += self._restorer.doubts if self._restorer is not None else []
        if device.accelerators() and not device.is_deterministic():
            causes.append("the accelerator's kernels vary, unless you set deterministic_kernels")
        return causes or [
            "training depends on state outside the model and the callbacks, such as a global "
            "variable, a random generator of the script's own, or code that has been edited"
        ]

    def _warn_of_unread_input(self) -> None:
        unread, present = self._saved.unread_input, self._data.input_with_memory
        if unread is not None and present is not None and unread() is present():
            self._warn(
                "an earlier call to `fit` was skipped, and did not read the input that this one "
                "shares with it. So its order may differ from an unbroken run's. Make the input "
                "anew for each call."
            )

    def _read(self, name: str) -> tuple[Path, Logs]:
        path, cluster = self._directory.checkpoints / name, self._cluster
        if cluster.sum([not path.exists() or is_placeholder(path)])[0]:
            cluster.from_chief(self._directory.publish)  # Workers on other disks use the bucket.
            cluster.on_all(lambda: self._directory.fetch(path))
        if cluster.sum([not path.exists()])[0]:
            message = f"Not every worker can see {path}. To resume, they need a shared file system."
            cluster.raise_together(BadInputError(message))
        try:
            return path, decoded(path, read_metadata(path) or {})
        except OSError as error:
            raise unreadable(self._directory, path, error) from error

    def _say(self, line: str) -> None:
        if self._cluster.is_chief:
            show(console, line)

    def _warn(self, message: str) -> None:
        if self._cluster.is_chief:
            logger.warning("fitrig: %s", message)
