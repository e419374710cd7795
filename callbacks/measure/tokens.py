"""Tokens trained on, and tokens a second."""

from __future__ import annotations

import itertools

from ..callback import Callback
from ..core.executions import Execution, Logs
from ..core.readings import Mean, Reading


class TokensCallback(Callback):
    """Logs `tokens_per_second`, and `tokens`: the total so far, over all workers and restarts.

    Args:
        tokens_per_sample: How many tokens a sample has, such as the length of a sequence.
    """

    _state_key = "TokensCallback"
    requires = ("throughput",)
    provides = ("tokens_per_second", "tokens")
    all_reduces = True
    reads_model = provides_metrics = False

    def __init__(self, tokens_per_sample: float) -> None:
        super().__init__()
        self._tokens_per_sample = tokens_per_sample
        self._samples = 0

    def begin(self) -> None:
        if self._view.is_first_fit:
            self._samples = 0

    def after_execution(self, execution: Execution, logs: Logs) -> None:
        samples, cluster = execution.samples, self._view.cluster
        if samples is None:
            self._view.notices.warn("tokens", "tokens are not counted: the batches are unknown.")
            return
        if not cluster.counts_all_samples and not self._view.has_failed:
            samples = cluster.sum(samples).tolist()
        totals = list(itertools.accumulate(map(round, samples), initial=self._samples))[1:]
        self._samples = totals[-1]
        tokens = [round(total * self._tokens_per_sample) for total in totals]
        execution.publish(logs, "tokens", Reading(tokens))
        throughput = execution.reading(logs, "throughput")
        if isinstance(throughput, Mean) and execution.is_steady:
            rate = Mean(throughput.values, throughput.weights)
            rate.scale(self._tokens_per_sample)
            execution.publish(logs, "tokens_per_second", rate)

    def get_state(self) -> int:
        return self._samples

    def set_state(self, state: int) -> None:
        self._samples = state
