"""When a call to `fit` saves and validates."""

from __future__ import annotations

import time
from typing import Any, Callable, Iterable, Mapping, NamedTuple, Sequence

from .periods import Period, Trigger
from .progress import Progress

# A rolling checkpoint must be whole on the disk before the last checkpoint is ten minutes old.
_ROLLING_SECONDS, _SECONDS_TO_WRITE = 600.0, 60.0


class Due(NamedTuple):
    """What has yet to be done: a checkpoint, a rolling one, a validation; a stop or a profile."""

    save: bool = False
    roll: bool = False
    validate: bool = False
    stop: bool = False
    profile: bool = False


class Schedule:
    """Follows the periods of checkpoints and of validations inside an epoch.

    A period in seconds ends at a step that cannot be foreseen. So if either period is in seconds,
    each validation also saves a checkpoint, which takes the validation's score.

    Args:
        saves: Each of these triggers makes a checkpoint due.
        validate_every: The period of validations inside an epoch.
        rolls: Whether rolling checkpoints come due.
        clock: Gives the time in seconds, for rolling checkpoints.

    Attributes:
        due: What is due. It stays due until it is done, which may be at the epoch's end.
    """

    _state_key = "ValidateEveryCallback"
    _progress: Progress

    def __init__(
        self,
        saves: Sequence[Trigger],
        validate_every: Period | None = None,
        rolls: bool = False,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.due = Due()
        self._saves = [each for each in saves if each.period]
        self._validations = [Trigger(validate_every)] if validate_every else []
        self._triggers = [*self._saves, *self._validations]
        in_seconds = any(each.period.unit == "seconds" for each in self._triggers)
        self._saves_validations = bool(self._saves) and in_seconds
        self._rolls, self._clock = rolls, clock
        self._can_act_inside_epochs = True
        self._counted_step: int | None = None
        self._saved_at = self._counted_at = 0.0

    @property
    def saves(self) -> bool:
        return bool(self._saves)

    @property
    def validates(self) -> bool:
        return bool(self._validations)

    def begin(self, progress: Progress, can_act_inside_epochs: bool = True) -> None:
        """Begin a call. If it cannot validate or resume inside an epoch, neither comes due."""
        self.due, self._progress, self._counted_step = Due(), progress, None
        self._can_act_inside_epochs = can_act_inside_epochs

    def check(self) -> None:
        """Refuse a period that cannot be followed on this data."""
        for trigger in self._triggers:
            trigger.check(self._progress)

    def start(self, epoch_is_trained: bool) -> None:
        """Count the periods from the present step, before the call's first step."""
        for trigger in self._triggers:
            trigger.start(self._progress)
        self._counted_step = self._progress.step
        self.note_save()
        # After a resume at an epoch's last step, the epoch's end saves that step with its score.
        self.due = self.due._replace(save=epoch_is_trained)

    def next_step(self) -> int | None:
        """Return the next step at which a period ends, if that can be known."""
        steps = (trigger.next_step(self._progress) for trigger in self._triggers)
        return min((step for step in steps if step is not None), default=None)

    def can_wait(self, step: int) -> bool:
        """Return whether nothing will be due after the execution that ends at a step."""
        due = self.next_step()
        return not any(self.due) and (due is None or step < due)

    def count_execution(self) -> None:
        if self._counted_step in (None, self._progress.step):
            return
        self._counted_step = self._progress.step
        save, roll, validate, *requested = self.due
        save |= self._reached(self._saves)
        if self._reached(self._validations):
            save, validate = save or self._saves_validations, self._can_act_inside_epochs
        if self._rolls and self._can_act_inside_epochs:
            now = self._clock()
            next_chance, self._counted_at = now + (now - self._counted_at), now
            roll |= next_chance - self._saved_at > _ROLLING_SECONDS - _SECONDS_TO_WRITE
        self.due = Due(save, roll, validate, *requested)

    def count_epoch(self) -> None:
        self.note_validation()  # Keras has just validated.
        self.due = self.due._replace(save=self._reached(self._saves) or self.due.save)

    def request(self, actions: Iterable[str]) -> None:
        """Make `save`, `validate`, `profile` or `stop` due, whatever the periods say."""
        self.due = self.due._replace(**dict.fromkeys(actions, True))

    def note_save(self) -> None:
        self.due = self.due._replace(save=False, roll=False)
        self._saved_at = self._counted_at = self._clock()

    def note_validation(self) -> None:
        self._reached(self._validations)  # A validation may take longer than its period.
        self.due = self.due._replace(validate=False)

    def get_state(self) -> dict[str, bool]:
        return {"is_due": self.due.validate}

    def set_state(self, state: Mapping[str, Any]) -> None:
        self.due = self.due._replace(validate=state["is_due"] and self.validates)

    def _reached(self, triggers: Sequence[Trigger]) -> bool:
        return sum(len(trigger.reached(self._progress)) for trigger in triggers) > 0
