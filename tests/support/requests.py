"""Making a request of a run that trains in this process."""

import threading

from fitrig.training.runs.asking import ask
from tests.support.buckets import wait_until
from tests.support.models import OfOneProcess


class Asks(OfOneProcess):
    """Holds training before the nth execution, until a request has got to the trainer's folder."""

    def __init__(self, directory, at_call, action, folder=None):
        super().__init__()
        self._left, self._said = at_call, []
        self._has_arrived = lambda: any((folder or directory).requests.glob("[!.]*"))
        self._thread = threading.Thread(target=self._ask, args=(directory, action), daemon=True)

    def on_train_batch_begin(self, batch, logs=None):
        self._left -= 1
        if self._left == 0:
            self._thread.start()
            wait_until(self._has_arrived)

    def answer(self):
        self._thread.join(60)
        return self._said[0]

    def _ask(self, directory, action):
        try:
            self._said.append(ask(directory, action, 60))
        except OSError as error:
            self._said.append(str(error))
