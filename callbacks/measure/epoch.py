"""The step and the epoch."""

from __future__ import annotations

import math

from ..callback import Callback
from ..core.errors import BadInputError
from ..core.executions import Execution, Logs
from ..loop.view import Needs


class EpochCalculationCallback(Callback):
    """Logs `step`, the batches trained so far, and `epoch`, which is fractional.

    Both go on counting in a second `fit` of the same model. While the length of an epoch is
    unknown, `epoch` is missing from the logs and null in the rows.

    Args:
        micro_batches_per_epoch: Steps in an epoch. With None or 0 it is found from the run.
    """

    provides = ("step", "epoch")
    reads_model = provides_metrics = False

    def __init__(self, micro_batches_per_epoch: float | None = None) -> None:
        super().__init__()
        if micro_batches_per_epoch is not None and not 0 <= micro_batches_per_epoch < math.inf:
            raise BadInputError(
                f"micro_batches_per_epoch must be 0 or more, not {micro_batches_per_epoch!r}."
            )
        self.micro_batches_per_epoch = micro_batches_per_epoch

    def needs_of_loop(self, training: bool) -> Needs:
        return Needs(epoch_length=self.micro_batches_per_epoch)

    def after_execution(self, execution: Execution, logs: Logs) -> None:
        self._log(logs)

    def after_test_execution(self, execution: Execution, logs: Logs) -> None:
        self._log(logs)

    def after_evaluation(self, logs: Logs) -> None:
        self._log(logs)

    def _log(self, logs: Logs) -> None:
        progress = self._view.progress
        logs["step"] = progress.step
        epoch = progress.epoch
        if epoch is not None:
            logs["epoch"] = epoch
