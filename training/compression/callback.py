"""The callback that drives a prepared model."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import keras

from ...callbacks.callback import Callback
from ...callbacks.compat.optimizers import innermost
from ...callbacks.core.errors import BadInputError
from ...callbacks.core.executions import Execution, Logs
from ...callbacks.core.messages import logger
from ...callbacks.storage.files import sync
from ..compat.graph import require_graph
from ..serving.formats import ExportError, format_named, require_writers
from .preparing import compression_of
from .pruning import Pruner
from .quantization import for_serving

_FORMATS = ("onnx", "openvino")


class CompressionCallback(Callback):
    """Prunes a model from `prepare_compression` on its schedule, and exports it when `fit` ends.

    Put it before the callbacks that record the logs.

    | Key | Value |
    |---|---|
    | `sparsity` | The share of the prunable weights that is held at zero; 0 without pruning |

    Args:
        export_dir: A folder for `model.onnx`, and OpenVINO's `model.xml` and `model.bin`. A trial
            export comes before the first step. If the real one fails, `fit` still returns.

    Attributes:
        export_error: What the last export failed with, or None.
    """

    _state_key = "CompressionCallback"
    provides = ("sparsity",)
    on_progress_bar = True
    provides_metrics = False

    def __init__(self, export_dir: str | os.PathLike[str] | None = None) -> None:
        super().__init__()
        self.export_dir = None if export_dir is None else Path(export_dir).expanduser().absolute()
        self.export_error: Exception | None = None
        self._pruner: Pruner | None = None

    def begin(self) -> None:
        compression = compression_of(self.model)
        if compression is None:
            raise BadInputError(
                "CompressionCallback needs the model that prepare_compression returns. Compile and "
                "fit that one."
            )
        self._pruner = compression.pruner
        if not self._view.training:
            return
        if self._pruner is not None:
            self._pruner.steps = 0
            if getattr(innermost(self.model.optimizer), "use_ema", False):
                raise BadInputError("magnitude_sparsity cannot keep an optimizer's use_ema sparse.")
        if self.export_dir is not None and self._view.cluster.is_chief:
            self._try_to_export(self.export_dir)

    def on_train_batch_begin(self, batch: int, logs: Logs | None = None) -> None:
        # Not after an execution: its checkpoint would hold weights that are cut and not retrained.
        if self._pruner is not None:
            self._pruner.follow_schedule(self._steps_per_epoch(self._pruner))

    def can_wait(self, step: int) -> bool:
        return self._pruner is None

    def after_execution(self, execution: Execution, logs: Logs) -> None:
        if self._pruner is not None:
            self._pruner.steps += execution.steps
        logs["sparsity"] = self._sparsity

    def after_epoch(self, logs: Logs) -> None:
        if self._pruner is not None:
            self._pruner.epochs, self._pruner.steps = self._pruner.epochs + 1, 0
        logs["sparsity"] = self._sparsity

    def end(self, error: BaseException | None) -> None:
        is_due = error is None and self._view.training and self._view.cluster.is_chief
        if self.export_dir is None or not is_due:
            return
        try:
            write_onnx_and_openvino(self.model, self.export_dir)
            self.export_error = None
        except Exception as failure:  # The trained model matters more than its export.
            self.export_error = failure
            logger.error("fitrig: the model is trained, but was not exported: %s", failure)

    def next_step(self) -> int | None:
        """Return the step after which the masks next change, where fitrig's loop will pause."""
        pruner = self._pruner
        if pruner is None or not pruner.params.update_per_optimizer_step:
            return None
        length, every = int(self._steps_per_epoch(pruner) or 0), pruner.params.steps_between_updates
        if pruner.epochs * length + pruner.steps >= pruner.params.last_update(length):
            return None
        return self._view.progress.step + every - pruner.steps % every

    def get_state(self) -> dict[str, Any]:
        return {} if self._pruner is None else self._pruner.get_state()

    def set_state(self, state: Mapping[str, Any]) -> None:
        if self._pruner is not None and state:
            self._pruner.set_state(state)

    @property
    def _sparsity(self) -> float:
        return 0.0 if self._pruner is None else self._pruner.sparsity

    def _steps_per_epoch(self, pruner: Pruner) -> float | None:
        length = self._view.progress.epoch_length or pruner.params.steps_per_epoch
        if length is None and pruner.params.update_per_optimizer_step:
            raise BadInputError(
                "To prune within epochs on data of unknown length, give steps_per_epoch to fit or "
                "among the params."
            )
        return length

    def _try_to_export(self, folder: Path) -> None:
        existing = next(each for each in (folder, *folder.parents) if each.exists())
        if not existing.is_dir() or not os.access(existing, os.W_OK):
            raise BadInputError(f"export_dir is {folder}, and {existing} is no folder to write in.")
        with tempfile.TemporaryDirectory() as scratch:
            try:
                write_onnx_and_openvino(self.model, Path(scratch))
            except ExportError as error:
                raise BadInputError(f"The model could not be exported: {error}") from None


def write_onnx_and_openvino(model: keras.Model, folder: Path) -> None:
    """Export a prepared model as ONNX and as OpenVINO's IR.

    Nothing in the folder changes until each file has been written and loaded back.
    """
    require_graph(model, "export_dir")
    for name in _FORMATS:
        require_writers(name)
    stripped = for_serving(model, keeps_ranges=True)
    beside = next(each for each in (folder, *folder.parents) if each.is_dir())
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=beside) as scratch:
        for name in _FORMATS:
            format_named(name).write(stripped, Path(scratch))
            try:
                format_named(name).load(Path(scratch))
            except Exception as error:  # Each runtime has its own.
                raise ExportError(f"{name} cannot load its own file: {error}") from None
        folder.mkdir(parents=True, exist_ok=True)
        for file in Path(scratch).iterdir():
            sync(file)
            file.replace(folder / file.name)
