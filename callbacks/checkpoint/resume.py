"""Carrying on from a run's newest checkpoint."""

from __future__ import annotations

import logging
import sys
from pathlib import Path
from typing import Any, Callable

from ..backends import variables
from ..backends.environment import arithmetic
from ..base import Callback
from ..compat.optimizers import parts_of
from ..compat.patches import Patches
from ..compat.random_state import restore_global
from ..compat.resuming import build_optimizer, data_of_fit, rehearse_ddp, start_at_epoch, trace_step
from ..compat.version import IS_KERAS_2, KERAS_VERSION
from ..core.differences import describe, differences
from ..core.errors import BadInputError
from ..core.executions import Logs
from ..core.messages import logger, show
from ..core.progress import Position
from ..storage.checksums import FOLDER_SUFFIX, is_placeholder
from ..storage.run_directory import RunDirectory
from ..storage.set_aside import SetAside
from .callback_states import restore_callbacks
from .choice import Metadata, ResumePoint, choose_checkpoint, unreadable
from .format import DamagedCheckpointError, Verified, read_metadata, verify
from .restoring import decoded, make_variables, restore_variables
from .rewinding import rewind, start_again
from .run_checkpoints import RunCheckpointCallback
from .stopping import StopSignalsCallback
from .worker_states import own_variables, state_of

_console = logging.getLogger("logging_callback")


class ResumeCallback(Callback):
    """Restores the run's newest whole checkpoint, if there is one, and has `fit` begin there.

    Checkpoints that are passed over are moved to `checkpoints/set_aside/`, and the rows that the
    logs have gained since to `set_aside/`.

    Attributes:
        on_resumed: Called with the checkpoint and its metadata.
    """

    def __init__(
        self,
        directory: RunDirectory,
        checkpoints: RunCheckpointCallback,
        signals: StopSignalsCallback,
    ) -> None:
        super().__init__()
        self.on_resumed: list[Callable[[Path, Logs], None]] = []
        self._directory = directory
        self._checkpoints = checkpoints
        self._signals = signals
        self._patches = Patches()
        self._has_warned = False
        self._choice = ResumePoint(None, {})
        self._damaged: dict[Path, str] = {}
        self._first_epoch = 0
        self._unread_input: Callable[[], Any] | None = None
        self._restore_again: Callable[[], None] | None = None

    def begin(self) -> None:
        # Other callbacks reset their state in this hook, so it is put back after all of them.
        if self.session.training:
            self._first_epoch = 0
            if self.session.fit_number == 1:
                self._directory.awaits_resume, self._unread_input = True, None
            self._checkpoints.follow(self.session)
            self.session.after_hook(self._fall_back_if_needed)
            self.session.after_hook(self._warn_of_unread_input)
            if self._directory.awaits_resume:
                self.session.after_hook(self._resume)

    def before_training(self) -> None:
        self._patches.undo()
        again, self._restore_again = self._restore_again, None
        if self.session.keras_epoch < self._first_epoch:
            self._warn(
                "the checkpoint is restored, but the loop did not skip the epochs that it has had. "
                "It trains them once more, unless you pass `initial_epoch`."
            )
        elif again is not None:
            self.session.after_hook(again)

    def end(self, error: BaseException | None) -> None:
        self._patches.undo()
        self._restore_again = None
        if self.session.training and self._first_epoch and not self.session.steps_trained:
            self._unread_input = self._checkpoints.data.input_with_memory

    def _warn_of_unread_input(self) -> None:
        unread, present = self._unread_input, self._checkpoints.data.input_with_memory
        if unread is not None and present is not None and unread() is present():
            self._warn(
                "an earlier call to `fit` was skipped, and did not read the input that this one "
                "shares with it. So its order may differ from an unbroken run's. Make the input "
                "anew for each call."
            )

    def _fall_back_if_needed(self) -> None:
        reason = self._checkpoints.data.why_unsupported
        self._checkpoints.saves_every_epoch = reason is not None
        if reason is not None and not self._has_warned:
            self._has_warned = True
            self._warn(
                f"this run can resume only from an epoch's end, because {reason}. "
                "So a checkpoint is also saved at the end of each epoch."
            )

    def _resume(self) -> None:
        cluster = self.session.cluster
        self._damaged = {}
        name = cluster.from_chief(self._choose)
        while name is not None and self._is_damaged(self._directory.checkpoints / name):
            name = cluster.from_chief(self._choose)
        found = None if name is None else self._read(name)
        if found is not None and self._is_of_a_later_fit(found[1]):
            self._skip_this_fit()
            return
        for reason in self._choice.passed_over.values():
            self._warn(reason)
        directory, passed_over = self._directory, list(self._choice.passed_over)
        # Nothing in the run changes until the checkpoint has been found to suit the model.
        if found is not None:
            aside = SetAside(directory.set_aside, found[1]["step"])
            self._restore(*found, aside)
            if cluster.is_chief:
                with directory.rewinding():
                    rewind(directory, found[1], passed_over, aside)
        elif cluster.is_chief:
            with directory.rewinding():
                start_again(directory, passed_over)
        directory.awaits_resume, directory.as_found = False, {}
        if found is not None and cluster.is_chief:
            for listener in self.on_resumed:
                listener(*found)

    def _choose(self) -> str | None:
        inside_epochs = self._checkpoints.data.why_unsupported is None
        self._choice = choose_checkpoint(
            self._directory, self._objection, inside_epochs, self._check
        )
        return None if self._choice.checkpoint is None else self._choice.checkpoint.name

    def _check(self, path: Path) -> Verified | None:
        """Verify a checkpoint. Of a folder, each worker reads a share of the files."""
        if path in self._damaged:
            raise DamagedCheckpointError(self._damaged[path])
        cluster = self.session.cluster
        return verify(path, slice(cluster.rank, None, cluster.size))

    def _is_damaged(self, path: Path) -> bool:
        """Return whether another worker finds damage in its share of the chosen folder."""
        cluster, problem = self.session.cluster, ""
        if path.suffix != FOLDER_SUFFIX or cluster.size == 1:
            return False

        def check() -> None:
            nonlocal problem
            try:
                if not cluster.is_chief and path.exists():  # Else `_read` says what is wrong.
                    self._check(path)
            except DamagedCheckpointError as error:
                problem = str(error)

        cluster.on_all(check)
        problems = [each.decode() for each in cluster.gather(problem.encode()) if each]
        if problems:
            self._damaged[path] = problems[0]
        return bool(problems)

    def _objection(self, metadata: Metadata) -> str | None:
        wrote, loop = metadata["arithmetic"]["keras"], self.session.own_loop
        if wrote.startswith("2.") != IS_KERAS_2:
            return (
                f"Keras {wrote} wrote it, and keeps an optimizer's state in another way than Keras "
                f"{KERAS_VERSION} does. Resume it there"
            )
        if loop is None or metadata["loop"] is None or self._is_of_a_later_fit(metadata):
            return None
        return describe(differences(metadata["loop"], loop.identity))

    def _is_of_a_later_fit(self, metadata: Metadata) -> bool:
        return bool(metadata.get("fit", 1) > self.session.fit_number)

    def _skip_this_fit(self) -> None:
        """Skip a call to `fit` that had ended before the checkpoint was saved.

        A script may give one list to several calls, as in fine-tuning. This one had ended.
        """
        if self.session.cluster.is_chief:
            number = self.session.fit_number
            show(_console, f"Skipping fit number {number}: the run has got to a later one")
        self._first_epoch = sys.maxsize
        start_at_epoch(self.model, self._first_epoch, self._patches)
        if any(getattr(each, "use_ema", False) for each in parts_of(self.model.optimizer)):
            build_optimizer(self.model)  # `fit` ends by reading its averages.

    def _read(self, name: str) -> tuple[Path, Logs]:
        path, cluster = self._directory.checkpoints / name, self.session.cluster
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

    def _restore(self, path: Path, metadata: Logs, aside: SetAside) -> None:
        session, model, cluster = self.session, self.model, self.session.cluster
        position, recorded = Position(**metadata["position"]), metadata["arithmetic"]
        now = {
            key: value for key, value in arithmetic(model, cluster.size).items() if key in recorded
        }
        if changes := differences(recorded, now):
            self._warn(f"results may differ in their last bits: {describe(changes)}.")
        epoch, records = position.epoch + position.closed, self._records(metadata)
        has_other_workers = recorded.get("workers", cluster.size) != cluster.size
        own = self._own_part(metadata, has_other_workers)

        def restore() -> None:
            restore_variables(model, path, metadata, cluster)
            for name, variable in own_variables(model).items() if own.get("variables") else ():
                if name in own["variables"]:
                    variables.assign(variable, own["variables"][name])
            states = {**metadata["callbacks"], **own.get("callbacks", {})}
            restore_callbacks(session.callbacks, states, records, epoch, aside.add)
            restore_global(own["random"])
            if not position.closed and own.get("running_means") is not None:
                session.train_meter.set_state(own["running_means"])

        fit_variables = session.call.variables
        make_variables(model, path, metadata, lambda: trace_step(model, data_of_fit(fit_variables)))
        progress = metadata["progress"]
        # With other workers, an epoch may have another number of steps.
        session.resume_at(
            position, {**progress, "epoch_length": None} if has_other_workers else progress
        )
        restore()
        asked_for = fit_variables.get("initial_epoch", 0)
        if position.closed and position.stopped:
            self._first_epoch = sys.maxsize
        elif asked_for > epoch and not position.closed:
            self._first_epoch = asked_for  # The script itself leaves the rest of that epoch out.
        else:
            self._first_epoch = max(epoch, asked_for)
            self._checkpoints.resumed_from(path, position)
            check_for_signal = self._signals.stop_if_received
            self._checkpoints.data.resume(position, own.get("data"), check_for_signal)
            # The epoch's begin hooks will run a second time, and may lower the learning rate again.
            self._restore_again = None if position.closed else restore
        start_at_epoch(model, self._first_epoch, self._patches)
        if cluster.has_own_variables and cluster.size > 2:
            session.train_meter.before_next_call = lambda batches: rehearse_ddp(
                model, batches[0], own_variables(model).values()
            )
        if session.cluster.is_chief:
            show(_console, f"Resuming from {path.name}")

    def _own_part(self, metadata: Logs, has_other_workers: bool) -> Logs:
        """Return this worker's place in the data, its random state, and what else is its own."""
        cluster = self.session.cluster
        chiefs = {key: metadata.get(key) for key in ("data", "random", "running_means")}
        if not (cluster.has_own_state or "workers" in metadata):
            return chiefs
        if has_other_workers or "workers" not in metadata:
            # With the chief's random state, all would shuffle and drop out alike.
            return {**chiefs, "data": None, "random": chiefs["random"] if cluster.is_chief else {}}
        return chiefs if cluster.is_chief else state_of(metadata["workers"], cluster.rank)

    def _records(self, metadata: Logs) -> dict[str, Any]:
        size = metadata.get("log_sizes", {}).get(self._directory.history.name, 0)
        records, is_whole = self._checkpoints.history.load(metadata["step"], size)
        if not is_whole:
            self._warn(
                f"{self._directory.name}/.fitrig/history.jsonl is missing or damaged, so `History` "
                "and any `CSVLogger` may lack earlier epochs. metrics.jsonl has the run's rows."
            )
        return records

    def _warn(self, message: str) -> None:
        if self.session.cluster.is_chief:
            logger.warning("fitrig: %s", message)
