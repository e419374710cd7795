"""The accelerator's memory."""

from __future__ import annotations

from ..backends import device
from ..callback import Callback
from ..core.executions import Execution, Logs
from ..core.periods import Sampled


class DeviceMemoryCallback(Callback):
    """Logs `device_memory_mb`: the most that the fullest accelerator has held so far, in MiB.

    Between executions a device holds little but the weights, so the peak says more than the
    present use.
    """

    provides = ("device_memory_mb",)
    reads_model = provides_metrics = False

    def __init__(self) -> None:
        super().__init__()
        self._peak_bytes = Sampled(device.peak_memory_bytes)

    def after_execution(self, execution: Execution, logs: Logs) -> None:
        peak = self._peak_bytes()
        if peak is not None:
            logs["device_memory_mb"] = peak / 2**20
