"""Saving for a stop signal or a stall, while training waits for an input that gives nothing."""

from __future__ import annotations

import signal
import threading
import time
from typing import Callable

from ..backends.saved_state import jax_variables
from ..compat.fit_loop import set_jax_state
from ..compat.layers import keras_state_of_this_thread
from ..compat.version import BACKEND
from ..core.messages import logger
from ..core.signals import end_the_process, error_for, wake_the_main_thread
from ..loop.data_position import DataPosition
from ..loop.loop import Loop

# An input that is only slow gives its batch meanwhile, and the run then stops as usual.
_SECONDS_OF_PATIENCE = 2.0
_SECONDS_UNTIL_ADVICE = 5.0
_SECONDS_BETWEEN_LOOKS = 0.1


class StopWhileWaiting:
    """Saves the last finished step from another thread, while training waits for a batch.

    Make this object on the training thread. During the save the read is held, so no step begins.

    Attributes:
        is_needless: Is set once the training thread has answered the signal itself.
    """

    def __init__(self, loop: Loop, data: DataPosition, save: Callable[[], None]) -> None:
        self.is_needless = threading.Event()
        self._loop, self._data, self._save = loop, data, save
        self._adopt_keras_state = keras_state_of_this_thread()

    def __call__(self, number: int) -> None:
        name, since = signal.Signals(number).name, time.monotonic()
        self.is_needless.wait(_SECONDS_OF_PATIENCE)
        while not self.is_needless.wait(_SECONDS_BETWEEN_LOOKS):
            with self._data.held_if_waiting(_SECONDS_OF_PATIENCE) as is_held:
                if is_held and self._is_between_steps():
                    self._save_and_stop(number)
                    break
            if time.monotonic() - since > _SECONDS_UNTIL_ADVICE:
                self._loop.notices.warn(
                    "waiting for a step",
                    f"{name} received. The run is saved when its present step ends. If that step "
                    "or its input hangs, a second signal ends the process without a save.",
                )
        if not self.is_needless.wait(_SECONDS_OF_PATIENCE) and number != signal.SIGINT:
            # The training thread is inside a graph or a library, where no exception reaches it.
            self._loop.abort(error_for(number))
            end_the_process(number)

    def save_for_a_stall(self) -> None:
        """Save the last step, if it is the input that has stalled the run."""
        with self._data.held_if_waiting(0.0) as is_held:
            if is_held and self._is_between_steps():
                self._save_from_here("the run has stalled")

    def _is_between_steps(self) -> bool:
        """Given that the loop waits for a batch, return whether its last step can be saved."""
        loop, is_validating = self._loop, self._data.validation.is_under_way
        meter = loop.test_meter if is_validating else loop.train_meter
        if loop.state.cluster.size > 1 or (loop.rules.judge and loop.is_behind):
            return False
        if meter.arguments is None or meter.probe is None:
            return BACKEND == "torch"  # PyTorch's loop reads before an execution's begin hook.
        # What a begin hook has done for the coming step would be done again after a resume.
        has_begun = not is_validating and loop.rules.has_begin_hooks
        return not has_begun and not meter.probe.may_have_changed_state

    def _catch_up(self) -> None:
        """Bring the variables and the callbacks to the last step that has run."""
        model, arguments = self._loop.model, self._loop.train_meter.arguments
        if BACKEND == "jax" and arguments is not None:  # The loop has emptied the variables.
            set_jax_state(model, jax_variables(model), arguments[0])
        self._loop.catch_up()

    def _save_from_here(self, cause: str) -> None:
        try:
            self._adopt_keras_state()
            self._catch_up()
            logger.warning(
                "fitrig: %s while the input gives nothing. Saving step %d, then stopping.",
                cause,
                self._loop.progress.step,
            )
            self._save()
        except Exception as failure:
            logger.warning("fitrig: the step could not be saved: %s", failure)

    def _save_and_stop(self, number: int) -> None:
        error = error_for(number)
        self._save_from_here(f"{signal.Signals(number).name} received")

        def raise_it() -> None:
            self.is_needless.set()
            raise error

        wake_the_main_thread(raise_it)
