"""How much of the hardware's arithmetic a run uses."""

from __future__ import annotations

from ..callback import Callback
from ..core.executions import Execution, Logs
from ..core.readings import Mean


class FlopsCallback(Callback):
    """Logs `flops_per_second` and, if the peak is known, `mfu`: its share of the peak.

    Args:
        flops_per_sample: Operations to train on one sample, the backward pass included.
        peak_flops: The most operations a second that all the run's devices can do together.
    """

    requires = ("throughput",)
    provides = ("flops_per_second", "mfu")
    reads_model = provides_metrics = False

    def __init__(self, flops_per_sample: float, peak_flops: float | None) -> None:
        super().__init__()
        self._factors = {"flops_per_second": flops_per_sample}
        if peak_flops:
            self._factors["mfu"] = flops_per_sample / peak_flops

    def after_execution(self, execution: Execution, logs: Logs) -> None:
        throughput = execution.reading(logs, "throughput")
        if isinstance(throughput, Mean) and execution.is_steady:
            for key, factor in self._factors.items():
                reading = Mean(throughput.values, throughput.weights)
                reading.scale(factor)
                execution.publish(logs, key, reading)
