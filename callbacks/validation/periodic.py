"""Validating inside an epoch."""

from __future__ import annotations

import time
from typing import Any, Mapping

from ..base import Callback
from ..checkpoint.run_checkpoints import RunCheckpointCallback
from ..compat.fit_loop import validate_also_if
from ..compat.patches import Patches
from ..core.errors import BadInputError
from ..core.executions import Execution, Logs
from ..core.periods import Period, Trigger


class ValidateEveryCallback(Callback):
    """Validates on `fit`'s `validation_data` after the first execution that reaches each period.

    All callbacks get Keras's test hooks, and fitrig's then get `after_validation`. Training goes on
    as if nothing had happened. At an epoch's last step, the validation is Keras's own.

    A period in seconds ends at a step that cannot be foreseen. So if this period or that of the
    checkpoints is one, each validation also saves a checkpoint, which takes its score.

    It must stand before the checkpoint callback.

    Attributes:
        is_due: Whether the present step has yet to be validated.
        only_saves: Set by a loop that validates each checkpoint itself, and so needs only those.
    """

    _state_key = "ValidateEveryCallback"

    def __init__(self, period: Period, checkpoints: RunCheckpointCallback) -> None:
        super().__init__()
        self.is_due = self.only_saves = False
        self._trigger = Trigger(period)
        self._checkpoints = checkpoints
        saving = Period.parse(checkpoints.ckpt_period)
        self._saves = bool(saving) and "seconds" in (period.unit, saving.unit)

    def next_step(self) -> int | None:
        """Return the step of the next validation, for a loop that can end an execution there."""
        return self._trigger.next_step(self.session.progress)

    def begin(self) -> None:
        session, self.is_due = self.session, False
        if not session.training:
            return
        self._trigger.check(session.progress)
        if self.only_saves:
            return
        if session.call.has_validation_data is False:
            raise BadInputError(
                "validate_every is set, but `fit` has neither validation_data nor validation_split."
            )
        self._checkpoints.follow(session)
        data, patches = self._checkpoints.data, Patches()
        if data.why_unsupported is not None:
            session.warn_of_loss("validate_every is ignored", data.why_unsupported)
            return
        validate_also_if(session.model, lambda: self.is_due, patches)
        session.at_close(lambda error: patches.undo())
        data.on_resumed = self._finish_what_was_cut_short

    def before_training(self) -> None:
        self._trigger.start(self.session.progress)

    def can_wait(self, step: int) -> bool:
        due = self.next_step()
        return not self.is_due and (due is None or step < due)

    def after_execution(self, execution: Execution, logs: Logs) -> None:
        if self._trigger.reached(self.session.progress):
            self.is_due = not self.only_saves and self._checkpoints.data.why_unsupported is None
            self._checkpoints.is_due |= self._saves or self.only_saves
        self.session.after_hook(self._validate_if_due)

    def after_epoch(self, logs: Logs) -> None:
        self.is_due = False
        if not self.only_saves:
            self._trigger.reached(self.session.progress)  # Keras has just validated.

    def get_state(self) -> dict[str, bool]:
        return {"is_due": self.is_due}

    def set_state(self, state: Mapping[str, Any]) -> None:
        self.is_due = state["is_due"]

    def _finish_what_was_cut_short(self) -> None:
        if self._validate_if_due():
            self._checkpoints.save_again()

    def _validate_if_due(self) -> bool:
        session = self.session
        if not self.is_due or session.is_behind or session.watch is None:
            return False
        if session.epoch_is_trained or session.model.stop_training:  # Keras validates next.
            return False
        started, execution = time.perf_counter(), session.execution
        with session.watch.inside_a_hook(), self._checkpoints.data.validating_inside_epoch():
            results = session.call.validate(session.model)
            session.end_validation({f"val_{name}": value for name, value in results.items()})
        session.execution, self.is_due = execution, False
        session.train_meter.leave_out(time.perf_counter() - started)
        self._trigger.reached(session.progress)  # A validation may take longer than its period.
        return True
