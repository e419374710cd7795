"""layers.jsonl: each layer's gradient, weight and update norms, and what they say of the run."""

from __future__ import annotations

from typing import Any, Mapping, Sequence

import numpy as np

from ..backends import variables
from ..callback import Callback
from ..compat.layers import named_layers_with_weights
from ..compat.version import IS_KERAS_2
from ..core.errors import BadInputError
from ..core.executions import Execution, Logs
from ..core.layer_stats import LayerStats
from ..core.messages import logger
from ..core.periods import Period, Trigger
from ..loop.view import Needs
from ..storage import json_files
from ..storage.run_directory import RunDirectory
from .layer_health import Finding, LayerHealth

# A scheduler that sets the rate once an epoch may keep it low for all of a short first epoch.
_STEPS_OF_WARM_UP = 1000
_MOST_LAYERS_LISTED = 20


class LayerStatsCallback(Callback):
    """Has the steps of a period measured, writes their rows, and names each kind of trouble once.

    Every worker measures, since their steps must be the same. The chief alone writes.
    """

    _state_key = "LayerStatsCallback"
    reads_model = provides_metrics = False

    def __init__(self, period: Period, directory: RunDirectory) -> None:
        super().__init__()
        if IS_KERAS_2:
            raise BadInputError("layer_stats_every needs Keras 3.")
        self._trigger, self._directory = Trigger(period), directory
        self._log: json_files.LineLog | None = None
        self._health = LayerHealth({})
        self._findings: list[dict[str, Any]] = []

    def needs_of_loop(self, training: bool) -> Needs:
        return Needs(layer_steps=self._steps_between if training else None)

    def begin(self) -> None:
        view, directory, self._log = self._view, self._directory, None
        if not view.training:
            return
        self._trigger.check(view.progress)
        if self._trigger.period.unit == "seconds" and view.cluster.size > 1:
            raise BadInputError(
                "With several workers, layer_stats_every must be in steps or epochs: their clocks "
                "would choose different steps."
            )
        self._health = LayerHealth(_first_norms(self.model))
        if view.cluster.is_chief:
            self._log = json_files.LineLog(directory.layers, directory.check_ownership)

    def before_training(self) -> None:
        self._trigger.start(self._view.progress)
        if self._log is not None:  # A resume may have gone back to before a finding.
            found = self._directory.read_summary().get("layer_findings") or []
            self._findings = [each for each in found if each["step"] <= self.progress.step]
            if self._findings != found:
                self._directory.update_summary(layer_findings=self._findings)

    def after_execution(self, execution: Execution, logs: Logs) -> None:
        if self._log is None:
            return
        first, rates = self._view.progress.step - execution.steps + 1, self.step_values("lr")
        for at, stats in execution.layers.items():
            self._log.add("".join(f"{json_files.dumps(row)}\n" for row in stats.rows(first + at)))
            self._log.flush()
            self._judge(first + at, stats, rates[at] if rates and self._updates(at) else None)
        if not execution.layers and self._trigger.period.unit != "seconds":
            self._warn_if_due(first - 1)

    def get_state(self) -> dict[str, Any]:
        return self._health.get_state()

    def set_state(self, state: Mapping[str, Any]) -> None:
        self._health.set_state(state)

    def _steps_between(self, after: int, last: int) -> Sequence[int]:
        if self._trigger.period.unit == "seconds":
            return [after + 1] * len(self._trigger.reached(self._view.progress))
        return self._trigger.steps_between(self._view.progress, after, last)

    def _updates(self, at: int) -> bool:
        updates = self._view.meter.optimizer_updates("lr")
        return updates is None or updates[1][at] > 0

    def _judge(self, step: int, stats: LayerStats, rate: float | None) -> None:
        has_later_epochs = self._view.keras_epoch == 0 and self.params.get("epochs", 1) > 1
        may_warm_up = has_later_epochs and step < _STEPS_OF_WARM_UP
        for finding in self._health.judge(step, stats, rate, may_warm_up):
            if all(each["kind"] != finding.kind for each in self._findings):
                self._say(step, finding)

    def _say(self, step: int, finding: Finding) -> None:
        logger.warning("fitrig: by step %s, %s", f"{step:,}", finding.text)
        listed = finding._replace(layers=finding.layers[-_MOST_LAYERS_LISTED:])
        self._findings.append({"step": step, **listed._asdict()})
        self._directory.update_summary(layer_findings=self._findings)

    def _warn_if_due(self, after: int) -> None:
        if self._steps_between(after, self._view.progress.step):
            reason = self._view.meter.why_unobserved or "the step has called no optimizer"
            self._view.notices.warn(
                "layers", f"a step's layers are not measured, because {reason}."
            )


def _first_norms(model: Any) -> dict[str, tuple[float, int]]:
    norms = {}
    for name, weights in named_layers_with_weights(model).items():
        arrays = (np.asarray(each, np.float32) for each in variables.views(weights))
        squares, sizes = zip(*((float(np.vdot(each, each)), each.size) for each in arrays))
        norms[name] = sum(squares) ** 0.5, sum(sizes)
    return norms
