"""Carrying on from a run's newest checkpoint."""

from __future__ import annotations

import logging
import sys
from datetime import datetime
from pathlib import Path
from typing import Any, Callable

from ..core.differences import describe, differences
from ..core.errors import BadInputError
from ..core.executions import Logs
from ..core.files import remove_partials
from ..core.messages import logger, show
from ..core.positions import Position
from ..core.run_directory import RunDirectory
from ..runtime.callback import Callback
from ..runtime.environment import arithmetic
from ..runtime.patches import Patches
from ..runtime.randomness import restore_global
from ..runtime.resuming import build_optimizer, data_of_fit, start_at_epoch, trace_step
from ..runtime.stack import IS_KERAS_2, KERAS_VERSION
from .choice import Choice, Metadata, choose_checkpoint
from .format import read_metadata
from .ledger import Ledger
from .restoring import decoded, make_variables, restore_variables
from .run_checkpoints import RunCheckpointCallback
from .signals import StopSignalsCallback
from .states import restore_callbacks

_console = logging.getLogger("logging_callback")


class ResumeCallback(Callback):
    """Restores the run's newest whole checkpoint, if there is one, and has `fit` begin there.

    Checkpoints that are passed over are moved to `checkpoints/set_aside/`, and the logs are cut
    back to where they stood.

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
        self._fits = 0
        self._is_done = False
        self._has_warned = False
        self._choice = Choice(None, {})
        self._first_epoch = 0
        self._unread_input: Callable[[], Any] | None = None
        self._restore_again: Callable[[], None] | None = None

    def begin(self) -> None:
        # Other callbacks reset their state in this hook, so it is put back after all of them.
        if self.session.training:
            self._fits, self._first_epoch = self._fits + 1, 0
            self._checkpoints.follow(self.session)
            self.session.after_hook(self._fall_back_if_needed)
            self.session.after_hook(self._warn_of_unread_input)
            if not self._is_done:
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
        name = cluster.from_chief(self._choose)
        found = None if name is None else self._read(name)
        if found is not None and found[1].get("fit", 1) > self._fits:
            self._skip_this_fit()
            return
        for reason in self._choice.passed_over.values():
            self._warn(reason)
        if found is not None:
            self._restore(*found)
        elif cluster.is_chief and (self._choice.passed_over or self._directory.log_sizes()):
            self._warn(f"{self._directory.name} has no checkpoint to resume from. Starting again.")
        self._is_done = True
        if not cluster.is_chief:
            return
        # Nothing on disk changes until the checkpoint has been found to suit the model.
        self._set_aside(list(self._choice.passed_over))
        remove_partials(self._directory.path, self._directory.checkpoints)
        Ledger(self._directory).forget_after(0 if found is None else found[1]["step"])
        self._directory.cut_logs({} if found is None else found[1].get("log_sizes", {}))
        self._directory.update_summary(steps=self.session.progress.step)
        if found is None:
            self._directory.update_summary(best=None, test=None)
            return
        now = datetime.now().astimezone().isoformat(timespec="seconds")
        earlier = self._directory.read_summary().get("resumes", [])
        self._directory.update_summary(resumes=[*earlier, {"step": found[1]["step"], "time": now}])
        for listener in self.on_resumed:
            listener(*found)

    def _choose(self) -> str | None:
        inside_epochs = self._checkpoints.data.why_unsupported is None
        self._choice = choose_checkpoint(self._directory, self._objection, inside_epochs)
        return None if self._choice.checkpoint is None else self._choice.checkpoint.name

    def _objection(self, metadata: Metadata) -> str | None:
        wrote, loop = metadata["arithmetic"]["keras"], self.session.own_loop
        if wrote.startswith("2.") != IS_KERAS_2:
            return (
                f"Keras {wrote} wrote it, and keeps an optimizer's state in another way than Keras "
                f"{KERAS_VERSION} does. Resume it there"
            )
        if loop is None or metadata["loop"] is None or metadata.get("fit", 1) > self._fits:
            return None
        return describe(differences(metadata["loop"], loop.identity))

    def _skip_this_fit(self) -> None:
        """A script may give one list to several calls, as in fine-tuning. This one had ended."""
        show(_console, f"Skipping fit number {self._fits}: the run has got to a later one")
        self._first_epoch = sys.maxsize
        start_at_epoch(self.model, self._first_epoch, self._patches)
        if getattr(self.model.optimizer, "use_ema", False):
            build_optimizer(self.model)  # `fit` ends by reading its averages.

    def _read(self, name: str) -> tuple[Path, Logs]:
        path, cluster = self._directory.checkpoints / name, self.session.cluster
        if cluster.sum([not path.exists()])[0]:
            message = f"Not every worker can see {path}. To resume, they need a shared file system."
            cluster.raise_together(BadInputError(message))
        return path, decoded(path, read_metadata(path) or {})

    def _restore(self, path: Path, metadata: Logs) -> None:
        session, model = self.session, self.model
        position, recorded = Position(**metadata["position"]), metadata["arithmetic"]
        now = {key: value for key, value in arithmetic(model).items() if key in recorded}
        if changes := differences(recorded, now):
            self._warn(f"results may differ in their last bits: {describe(changes)}.")
        epoch = position.epoch + position.closed

        def restore() -> None:
            restore_variables(model, path, metadata)
            restore_callbacks(session.callbacks, metadata["callbacks"], epoch)
            restore_global(metadata["random"])
            if not position.closed and "running_means" in metadata:
                session.train_meter.set_state(metadata["running_means"])

        fit_variables = session.call.variables
        make_variables(model, path, metadata, lambda: trace_step(model, data_of_fit(fit_variables)))
        session.resume_at(position, metadata["progress"])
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
            self._checkpoints.data.resume(position, metadata.get("data"), check_for_signal)
            # The epoch's begin hooks will run a second time, and may lower the learning rate again.
            self._restore_again = None if position.closed else restore
        start_at_epoch(model, self._first_epoch, self._patches)
        if session.cluster.is_chief:
            show(_console, f"Resuming from {path.name}")

    def _set_aside(self, paths: list[Path]) -> None:
        folder = self._directory.checkpoints / "set_aside"
        for path in paths:
            folder.mkdir(exist_ok=True)
            path.replace(folder / path.name)

    def _warn(self, message: str) -> None:
        if self.session.cluster.is_chief:
            logger.warning("fitrig: %s", message)
