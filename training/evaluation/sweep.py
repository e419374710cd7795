"""Validating each checkpoint of a run through the validation-only list, then testing the best."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from ...callbacks import CallbackFactory, EpochFromCkptNameCallback
from ...callbacks.checkpoint.format import read_metadata, stored_checksum, verify
from ...callbacks.checkpoint.ledger import Ledger, Row
from ...callbacks.checkpoint.names import epoch_in_name, list_checkpoints, step_in_name
from ...callbacks.core.run_directory import RunDirectory
from ...callbacks.sinks import wandb_runs
from ...callbacks.validation.target import TargetCallback
from .config import ValidationConfig
from .evaluator import Evaluator
from .results import summarize


class CheckpointSweep:
    """Evaluates each checkpoint once. One that has a row for the same weights and data is done."""

    def __init__(
        self,
        directory: RunDirectory,
        evaluator: Evaluator,
        callbacks: list[Any],
        config: ValidationConfig,
    ) -> None:
        self._directory = directory
        self._ledger = Ledger(directory)
        self._evaluator = evaluator
        self._config = config
        self._data = evaluator.data_fingerprint[:8]
        self._callbacks = CallbackFactory.set_validation_only_callbacks(
            callbacks,
            [],
            sweep=config.target is not None,
            target_field=config.metric,
            target_value=config.target or 0.0,
            mode=config.direction or "max",
            tolerance=config.tolerance,
        )
        self._is_fresh = True

    def rows(self) -> list[Row]:
        """Return the rows for this data, also of checkpoints that have since been deleted."""
        return [row for row in self._ledger.rows() if row["fingerprint"].endswith(self._data)]

    def validate_new(self, track: Callable[[Sequence[Path]], Iterable[Path]] = iter) -> None:
        """Write a row for each checkpoint that lacks one, and the results to the summary."""
        done = {row["checkpoint"]: row for row in self.rows()}
        waiting = [
            path
            for path in list_checkpoints(self._directory.checkpoints)
            if done.get(self._ledger.name_of(path), {}).get("fingerprint")
            != self._fingerprint(path)
        ]
        if self._is_fresh:
            self._is_fresh = False
            again = set(map(self._ledger.name_of, waiting))
            self._remember([row for name, row in done.items() if name not in again])
        for path in track(waiting):
            place = self._load(path)
            if place is not None:
                self._each(EpochFromCkptNameCallback)[0].select(path)
                metrics = self._evaluator.validate(self._callbacks)
                self._ledger.add(path, place, fingerprint=self._fingerprint(path), metrics=metrics)
        self._directory.update_summary(**summarize(self.rows(), self._config))

    def test_best(self) -> None:
        """Evaluate the best checkpoint on the test set, which has had no say in choosing it."""
        CallbackFactory.log_optimization_metric(self._callbacks)
        while True:
            results, metrics = summarize(self.rows(), self._config), None
            best = results["best"] and self._directory.path / results["best"]["checkpoint"]
            if not best or not best.exists():
                break
            if self._load(best) is not None:  # If not, it now has an error row.
                metrics = self._evaluator.test()
                wandb_runs.set_summary({f"test_{name}": value for name, value in metrics.items()})
                break
        self._directory.update_summary(**results, test=metrics)

    def _load(self, path: Path) -> dict[str, Any] | None:
        """Load a checkpoint and return its place in the run, or give it an error row."""
        place = {"step": step_in_name(path), "epoch": epoch_in_name(path)}
        try:
            verify(path)
            place.update(read_metadata(path) or {})
            self._evaluator.load(path)
        except (OSError, ValueError) as error:
            problem = str(error).strip().splitlines()[0]
            self._ledger.add(path, place, fingerprint=self._fingerprint(path), error=problem)
            return None
        return place

    def _fingerprint(self, path: Path) -> str:
        weights = stored_checksum(path) or hashlib.sha256(path.read_bytes()).hexdigest()[:8]
        return f"{weights}-{self._data}"

    def _remember(self, rows: Iterable[Row]) -> None:
        for row in rows:
            for callback in self._each(TargetCallback) if "metrics" in row else ():
                callback.remember(row["epoch"], float(row["metrics"][self._config.metric]))

    def _each(self, kind: type) -> list[Any]:
        return [callback for callback in self._callbacks if isinstance(callback, kind)]
