"""Validating each checkpoint during training, for retention and for stopping early."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from ...callbacks.checkpoint.format import step_in_name
from ...callbacks.run.validator import Pause
from ...callbacks.scores.ledger import ValidationRow
from .results import reason_to_stop
from .validator import CheckpointValidator

# Is given the validation rows so far, and returns why training should stop, or None.
StopRule = Callable[[Sequence[ValidationRow]], str | None]


class ValidatorInTraining:
    """The validator that the harness gives its `Run`.

    Args:
        validator: Evaluates the checkpoints.
        led_by_chief: Runs a function on the chief, while the other workers join its evaluations.
        stop_rule: A sweep's rule for ending a trial.
        pauses_training: Whether retention or a rule for stopping needs each score at once.
    """

    def __init__(
        self,
        validator: CheckpointValidator,
        led_by_chief: Callable[[Pause, Callable[[], bool]], bool],
        stop_rule: StopRule | None,
        pauses_training: bool,
    ) -> None:
        self.pauses_training = pauses_training
        self._validator = validator
        self._led_by_chief = led_by_chief
        self._stop_rule = stop_rule

    def validate_new(self, pause: Pause) -> bool:
        return self._led_by_chief(pause, lambda: self._should_halt(pause))

    def _should_halt(self, pause: Pause) -> bool:
        validator = self._validator
        pause.wait_for_checkpoint()
        validator.validate_new()
        rows = validator.rows()
        pause.prune(self._needed_later())
        verdict = self._stop_rule and self._stop_rule(rows)
        reason = reason_to_stop(validator.results.competing(rows), validator.config) or verdict
        if not reason or pause.steps_left <= 0:
            return False
        validator.directory.update_summary(stopped_early=reason)
        return True

    def _needed_later(self) -> list[int]:
        """Return the steps of the checkpoints that the end of the run will average or test."""
        steps = [step_in_name(path) or 0 for path in self._validator.checkpoints()]
        average = self._validator.config.average
        best = self._validator.directory.read_summary()["best"]
        return [*(steps[-average:] if average else ()), *([best["step"]] if best else ())]
