"""One live bar for the whole of training."""

from __future__ import annotations

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn

from ...callbacks.callback import Callback
from ...callbacks.core.executions import Execution, Logs


class ProgressBarCallback(Callback):
    """Shows the epoch, the time left, and this epoch's loss and accuracy so far."""

    requires = ("epoch", "throughput")
    reads_model = False

    def __init__(self, console: Console) -> None:
        super().__init__()
        self._bar = Progress(
            TextColumn("{task.description}"),
            BarColumn(bar_width=None),
            TextColumn("{task.fields[label]}"),
            TimeRemainingColumn(compact=True, elapsed_when_finished=True),
            TextColumn("{task.fields[values]}"),
            console=console,
            refresh_per_second=4,
        )
        self._task = self._bar.add_task("compiling", total=None, label="", values="")

    def before_training(self) -> None:
        self._bar.start()

    def after_execution(self, execution: Execution, logs: Logs) -> None:
        step, total = self.progress.step, self.params["steps"] * self.params["epochs"]
        values = [f"{key} {logs[key]:.4f}" for key in ("loss", "accuracy") if key in logs]
        if "throughput" in logs and execution.is_steady:
            values.append(f"{logs['throughput']:,.0f}/s")
        self._bar.update(
            self._task,
            total=total,
            completed=step,
            description=f"epoch {logs['epoch']:.1f}/{self.params['epochs']}",
            label="ETA" if step < total else "in",
            values="  ".join(values),
        )

    def end(self, error: BaseException | None) -> None:
        self._bar.stop()
