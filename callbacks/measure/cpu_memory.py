"""The host's memory."""

from __future__ import annotations

import psutil

from ..callback import Callback
from ..core.executions import Execution, Logs
from ..core.periods import Sampled


class CPUMemoryCallback(Callback):
    """Logs the host's memory, sampled four times a second at most.

    | Key | Value |
    |---|---|
    | `%CPU memory` | The share of the host's memory that is in use, from 0 to 100 |
    | `process_memory_mb` | This process's resident memory, in MiB |
    """

    provides = ("%CPU memory", "process_memory_mb")
    reads_model = provides_metrics = False

    def __init__(self) -> None:
        super().__init__()
        self._memory = Sampled(_read_memory)

    def after_execution(self, execution: Execution, logs: Logs) -> None:
        logs.update(self._memory())

    def after_test_execution(self, execution: Execution, logs: Logs) -> None:
        logs.update(self._memory())

    def after_evaluation(self, logs: Logs) -> None:
        logs.update(self._memory())


def _read_memory() -> Logs:
    return {
        "%CPU memory": psutil.virtual_memory().percent,
        "process_memory_mb": psutil.Process().memory_info().rss / 2**20,
    }
