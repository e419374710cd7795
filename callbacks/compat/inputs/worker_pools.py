"""Getting a `PyDataset`'s batches when its worker processes have died.

Ctrl-C in a terminal, and the SIGTERM of many schedulers, reach the workers too. Keras would wait
for their batches for ever, so the execution would never end and the run would never be saved.
"""

from __future__ import annotations

import multiprocessing.pool
from typing import Any, Callable

from ...core.messages import logger

_SECONDS_BETWEEN_LOOKS = 0.2


class WatchedPool:
    """Stands in for Keras's pool. Once a worker has died, batches are made in this process."""

    def __init__(self, pool: Any) -> None:
        self._pool = pool
        self._workers = list(pool._pool)
        self._is_ended = False

    def apply_async(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> _Batch:
        try:
            result = self._pool.apply_async(function, arguments)
        except ValueError:  # It is no longer running.
            result = None
        return _Batch(self, result, lambda: function(*arguments))

    def close(self) -> None:
        self._pool.close()

    def check(self) -> bool:
        """Return whether the pool can still be waited for. It is ended if a worker has died."""
        if not self._is_ended and any(worker.exitcode for worker in self._workers):
            logger.warning("fitrig: a worker of the data set has died, so it is read without them.")
            self.end()
        return not self._is_ended

    def end(self) -> None:
        """End the workers. The pool's own way waits for a lock that a dead worker may hold."""
        self._is_ended, pool = True, self._pool
        pool._terminate.cancel()
        pool._state = pool._worker_handler._state = multiprocessing.pool.TERMINATE
        for worker in list(pool._pool):
            worker.terminate()


class _Batch:
    def __init__(self, pool: WatchedPool, result: Any, make: Callable[[], Any]) -> None:
        self._pool, self._result, self._make = pool, result, make

    def get(self) -> Any:
        result = self._result
        while result is not None and not result.ready() and self._pool.check():
            result.wait(_SECONDS_BETWEEN_LOOKS)
        return result.get() if result is not None and result.ready() else self._make()
