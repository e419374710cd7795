"""Answering a stop signal while training waits for an input that gives nothing."""

from __future__ import annotations

import signal
import threading
import time

from ..compat.layers import keras_state_of_this_thread
from ..core.messages import logger
from ..core.signals import end_the_process, error_for, wake_the_main_thread
from .run_checkpoints import RunCheckpointCallback

# An input that is only slow gives its batch meanwhile, and the run then stops as usual.
_SECONDS_OF_PATIENCE = 2.0
_SECONDS_UNTIL_ADVICE = 5.0
_SECONDS_BETWEEN_LOOKS = 0.1


class StopWhileWaiting:
    """Saves the last finished step from another thread, while training waits for a batch.

    Make it on the training thread. The read is held during the save, so that no step can begin.

    Attributes:
        is_needless: Is set once the training thread has answered the signal itself.
    """

    def __init__(self, checkpoints: RunCheckpointCallback) -> None:
        self.is_needless = threading.Event()
        self._checkpoints = checkpoints
        self._session = checkpoints.session
        self._adopt_keras_state = keras_state_of_this_thread()

    def __call__(self, number: int) -> None:
        name, since = signal.Signals(number).name, time.monotonic()
        self.is_needless.wait(_SECONDS_OF_PATIENCE)
        while not self.is_needless.wait(_SECONDS_BETWEEN_LOOKS):
            with self._checkpoints.data.held_if_waiting(_SECONDS_OF_PATIENCE) as is_held:
                if is_held:
                    self._save_and_stop(number)
                    break
            if time.monotonic() - since > _SECONDS_UNTIL_ADVICE:
                self._session.notices.warn(
                    "waiting for a step",
                    f"{name} received. The run is saved when its present step ends. If that step "
                    "or its input hangs, a second signal ends the process without a save.",
                )
        if not self.is_needless.wait(_SECONDS_OF_PATIENCE) and number != signal.SIGINT:
            # The training thread is inside a graph or a library, where no exception reaches it.
            self._session.abort(error_for(number))
            end_the_process(number)

    def _save_and_stop(self, number: int) -> None:
        error = error_for(number)
        try:
            self._adopt_keras_state()
            self._session.catch_up_while_waiting()
            logger.warning(
                "fitrig: %s received while the input gives nothing. Saving step %d, then stopping.",
                signal.Signals(number).name,
                self._session.progress.step,
            )
            self._checkpoints.save_now()
        except Exception as failure:
            logger.warning("fitrig: the step could not be saved: %s", failure)

        def raise_it() -> None:
            self.is_needless.set()
            raise error

        wake_the_main_thread(raise_it)
