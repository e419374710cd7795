"""How long the first execution took."""

from __future__ import annotations

import logging

from ..callback import Callback
from ..core.executions import Execution, Logs
from ..core.messages import show
from ..core.readings import Once

KEY = "Compilation Time"


class CompilationTimeCallback(Callback):
    """Logs `Compilation Time`, once: the seconds to the end of the first execution.

    Args:
        compile_only: Print the time there and raise `SystemExit(0)`, so that the script does not
            go on to validate.
    """

    provides = (KEY,)
    reads_model = provides_metrics = False

    def __init__(self, compile_only: bool = False) -> None:
        super().__init__()
        self.compile_only = compile_only
        self.seconds: float | None = None
        self._for_evaluation: Logs = {}

    def begin(self) -> None:
        if self._view.has_another_model:
            self.seconds = None

    def after_execution(self, execution: Execution, logs: Logs) -> None:
        if self.seconds is not None:
            return
        self.seconds = execution.seconds
        execution.publish(logs, KEY, Once([self.seconds]))
        if self.compile_only:
            show(logging.getLogger("logging_callback"), f"{KEY}: {self.seconds:.3f} sec")
            raise SystemExit(0)

    def after_test_execution(self, execution: Execution, logs: Logs) -> None:
        if self.seconds is None:
            self.after_execution(execution, logs)
            self._for_evaluation = {KEY: self.seconds}

    def after_evaluation(self, logs: Logs) -> None:
        logs.update(self._for_evaluation)
        self._for_evaluation = {}
