"""The key of `fit`'s logs by which checkpoints are judged, and whether it can be used."""

from __future__ import annotations

from typing import Any, Sequence

import numpy as np

from ..backends.logs import epoch_numbers
from ..compat.metrics import metrics_by_key, mode_of
from ..core.datasets import TEST, VALIDATION, prefix_of, split_key
from ..core.errors import BadInputError, did_you_mean
from ..core.executions import Logs
from ..core.messages import Notices
from ..core.settings import RunSettings
from ..core.targets import Criterion


class Monitor:
    """The `monitor` of a run. One with a value for each class is judged by their mean.

    Args:
        settings: The run's settings.
        datasets: The names of the run's `validation_sets`.

    Attributes:
        key: The key in the logs.
        dataset: The data set whose rows hold the value. For a key of training it is `validation`.
        is_validated: Whether the key is a score on that data set, and not a value of training.
        is_named: Whether the user has set `monitor`.
        is_asked_for: Whether the user has set `monitor` or `keep_best`.
        criterion: What judges the rows. It is known once `begin` has seen the model.
        was_absent: Whether an epoch of this call has had no validation.
    """

    criterion: Criterion

    def __init__(self, settings: RunSettings, datasets: Sequence[str]) -> None:
        self.key = settings.monitor or "val_loss"
        dataset, self._metric = split_key(self.key, datasets)
        if dataset == TEST:
            raise BadInputError(
                f"monitor is {self.key!r}, and a test set never picks the best checkpoint. "
                "Monitor another set, or give this one another name."
            )
        self.dataset, self.is_validated = dataset or VALIDATION, dataset is not None
        self.is_named = settings.monitor is not None
        self.is_asked_for = self.is_named or settings.keep_best is not None
        self.was_absent = False
        self._mode, self._datasets, self._notices = settings.monitor_mode, datasets, Notices()

    def begin(self, model: Any, notices: Notices) -> None:
        """Find out whether more is better, or raise if that is in doubt."""
        self.was_absent, self._notices = False, notices
        mode = self._mode or mode_of(self._metric, model)
        if mode is None:
            prefixes = ("", *map(prefix_of, (VALIDATION, *self._datasets)))
            known = [each + name for each in prefixes for name in ("loss", *metrics_by_key(model))]
            raise BadInputError(
                f"Neither the monitor {self.key!r} nor its name tells whether more is better. "
                "Set monitor_mode to 'max' or 'min'."
                + ("" if self.key in known else did_you_mean(self.key, known))
            )
        part = "metrics" if self.is_validated else "training"
        self.criterion = Criterion(self._metric, mode, part=part)

    def value_in(self, logs: Logs) -> float | None:
        value = epoch_numbers({"": logs.get(self.key)}).get("")
        return None if value is None else float(np.mean(value))

    def check_epoch(self, logs: Logs) -> None:
        """Raise if the monitor was asked for, and an epoch's logs show that it cannot be used."""
        if not self.is_asked_for:
            return
        datasets = {split_key(str(key), self._datasets)[0] for key in logs}
        if self.key in logs:
            self._check_value(logs[self.key])
        elif self.is_validated and self.dataset not in datasets:
            self.was_absent = True  # With `validation_freq`, a later epoch may have it.
        else:
            raise BadInputError(
                f"monitor is {self.key!r}, and an epoch logs {', '.join(logs)}."
                + did_you_mean(self.key, logs)
            )

    def check_validation(self, logs: Logs) -> None:
        if self.is_named and self.is_validated and self.key not in logs:
            self.warn(
                f"monitor is {self.key!r}, and a validation inside an epoch logs only "
                f"{', '.join(logs)}.{did_you_mean(self.key, logs)}"
            )

    def warn(self, message: str) -> None:
        self._notices.warn(message, message)

    def _check_value(self, value: Any) -> None:
        number = epoch_numbers({"": value}).get("")
        if number is None:
            raise BadInputError(
                f"monitor is {self.key!r}, which is neither a number nor a number for each "
                f"class, but {value!r:.80}."
            )
        if isinstance(number, list) and len(number) > 1:
            self.warn(f"{self.key} has {len(number)} values. Their mean is what is judged.")
