"""The epoch of the checkpoint that is being evaluated."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path
from typing import Any, Iterable, Mapping

from ..callback import Callback
from ..checkpoint.format import epoch_in_name, read_metadata, step_in_name
from ..checkpoint.frozen_files import original_of
from ..core.errors import BadInputError
from ..core.executions import Execution, Logs
from ..core.messages import logger
from ..loop.state import Evaluated
from ..loop.view import Needs
from ..scores.results import Checkpoint, fingerprint_of


class EpochFromCkptNameCallback(Callback):
    """Logs the `epoch`, and the `step` if it is known, of the checkpoint being evaluated.

    They come from the checkpoint's metadata, else from a name that ends `epoch_<number>.h5` or
    `epoch_<number>.weights.h5`. Each evaluation moves one place down the list, unless `select`
    names the checkpoint. After the last it starts over, with a warning.

    Args:
        ckpt_list: The checkpoints in the order of their evaluations. If it is empty, evaluations
            are counted from 1.
    """

    provides = ("step", "epoch")
    provides_metrics = False

    def __init__(self, ckpt_list: Iterable[str | os.PathLike[str]] | None) -> None:
        super().__init__()
        if isinstance(ckpt_list, (str, os.PathLike)):
            raise BadInputError(f"ckpt_list must be a list of paths, not the one path {ckpt_list}.")
        self.ckpt_list = [Path(path) for path in ckpt_list or ()]
        self._next = 0
        self._selected: Path | Checkpoint | None = None

    def select(self, path: str | os.PathLike[str]) -> None:
        """Name the checkpoint of the next evaluation. The list then carries on after it."""
        self._selected = Path(path)

    def needs_of_loop(self, training: bool) -> Needs:
        if training:
            return Needs()
        checkpoint = self._advance()
        place: Any = checkpoint.place if checkpoint else {"epoch": float(self._next)}
        return Needs(evaluated=Evaluated(place.get("step"), place["epoch"], checkpoint))

    def after_test_execution(self, execution: Execution, logs: Logs) -> None:
        self.after_evaluation(logs)

    def after_evaluation(self, logs: Logs) -> None:
        for key, value in zip(self.provides, self._view.evaluated):
            if value is not None:
                logs[key] = value

    def _advance(self) -> Checkpoint | None:
        selected, self._selected = self._selected, None
        if isinstance(selected, Checkpoint):
            return selected
        if selected is not None:
            if selected in self.ckpt_list:
                self._next = self.ckpt_list.index(selected) + 1
            return _described(selected)
        if self.ckpt_list and self._next == len(self.ckpt_list):
            self._next = 0
            logger.warning(
                "fitrig: every checkpoint has been evaluated, so this evaluation is taken to be of "
                "%s again. If it is not, call select(path) first.",
                self.ckpt_list[0],
            )
        self._next += 1
        return _described(self.ckpt_list[self._next - 1]) if self.ckpt_list else None


def select_checkpoint(callbacks: Iterable[Any], checkpoint: Checkpoint) -> None:
    """Do what `select` does for a list, with a checkpoint that the caller has already read."""
    for callback in callbacks:
        if isinstance(callback, EpochFromCkptNameCallback):
            callback._selected = checkpoint


def _described(path: Path) -> Checkpoint:
    path = original_of(path)
    return Checkpoint(path.absolute(), fingerprint_of(path), _place(path))


def _place(path: Path) -> Mapping[str, Any]:
    # The weights are the caller's to load; here a name that says the epoch is enough.
    with contextlib.suppress(OSError):
        metadata = read_metadata(path)
        if metadata is not None:
            return metadata
    epoch = epoch_in_name(path)
    if epoch is None:
        raise BadInputError(
            f"Cannot tell the epoch of {path}: it has no fitrig metadata, and its name does not "
            "end in epoch_<number>.h5 or epoch_<number>.weights.h5."
        )
    return {"step": step_in_name(path), "epoch": epoch}
