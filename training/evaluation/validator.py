"""Evaluating each checkpoint of a folder once, however often validation is restarted."""

from __future__ import annotations

import hashlib
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import tensorflow as tf

from ...callbacks.harness_api import (
    BadInputError,
    Fingerprint,
    Ledger,
    Notices,
    RunDirectory,
    ValidationRow,
    epoch_in_name,
    step_in_name,
    taking_turns,
    verify,
)
from .averaging import average_weights, recompute_statistics
from .config import ValidationConfig
from .evaluator import Evaluator
from .folders import CheckpointFiles, PlainFolder
from .held_out import HeldOut
from .hooks import ValidationHooks
from .results import scored, summarize
from .weights import Weights, WeightsLoader

_LOCK = "sweep_lock"  # Its name is part of the run directory's format.

Track = Callable[[Sequence[Path]], Iterable[Path]]
# A checkpoint's name, and what its row was computed from.
_Key = tuple[str, Fingerprint]


class CheckpointValidator:
    """Validates a folder's checkpoints, and records the results in validation.jsonl.

    A checkpoint is done when it has a row for the same weights, data and metrics.

    Several processes may validate one folder. They take turns, and each evaluates what is left.

    Args:
        identity: What else the results depend on.
        repeats_others: Whether callbacks are also given what other processes evaluate.
        warm_up_steps: Checkpoints up to this step, such as half-pruned ones, do not compete.
    """

    def __init__(
        self,
        directory: RunDirectory,
        evaluator: Evaluator,
        data: HeldOut,
        config: ValidationConfig,
        callbacks: Iterable[Any] = (),
        identity: str = "",
        repeats_others: bool = False,
        warm_up_steps: int = 0,
    ) -> None:
        self.directory = directory
        self.config = config
        self.hooks = ValidationHooks(evaluator.model, callbacks, config)
        self._ledger = Ledger(directory)
        self._files = CheckpointFiles(directory.checkpoints)
        self._evaluator = evaluator
        self._data = data
        self._task = _digest(data.fingerprint, identity, *evaluator.metrics)
        self._repeats_others = repeats_others
        self._warm_up_steps = warm_up_steps
        self._rows_at_start = {_key(row) for row in self._ledger.rows()}
        self._reported: set[_Key] = set()
        self._failed: set[_Key] = set()
        self._notices = Notices()
        self._ledger_size = -1
        self._done: set[_Key] = set()

    def rows(self) -> list[ValidationRow]:
        """Return the rows for this data. A run's rows outlive the checkpoints that it deletes."""
        rows = [row for row in self._ledger.rows() if Fingerprint.of(row).data == self._task]
        if isinstance(self.directory, PlainFolder):
            rows = [row for row in rows if self.path_of(row).exists()]
        present = {row["checkpoint"]: row["fingerprint"] for row in rows}
        # An average is of the weights that its members had then.
        return [
            row
            for row in rows
            if "averaged" not in row
            or Fingerprint.of(row).weights
            == _digest(*(present.get(n, "") for n in row["averaged"]))
        ]

    def competing(self, rows: Sequence[ValidationRow]) -> list[ValidationRow]:
        after = self._warm_up_steps
        return [row for row in rows if not after or (row["step"] or 0) > after]

    def path_of(self, row: Mapping[str, Any]) -> Path:
        return self.directory.path / str(row["checkpoint"])

    def checkpoints(self) -> list[Path]:
        return list(self._files.places())

    def usable(self) -> list[Mapping[str, Any]]:
        """Return the rows of the checkpoints that are whole, and still there."""
        return [row for row in scored(self.competing(self.rows())) if self.path_of(row).exists()]

    def validate_new(self, track: Track = iter) -> None:
        """Write a row for each checkpoint that lacks one, and the results to the summary."""
        waiting = [path for path in self.checkpoints() if self._needs_row(path)]
        self._report_earlier_rows(but=waiting)
        reads = read_ahead(waiting, self._read)
        for _, read in zip(track(waiting), reads, strict=True):
            with taking_turns(self.directory.private / _LOCK):
                if self._needs_row(read.path):
                    self._validate(read)
        if waiting:
            self._report_earlier_rows()
        self._summarize()

    def validate_one(self, path: Path) -> ValidationRow | None:
        """Return one checkpoint's row, and leave the summary as it is."""
        name = self._ledger.name_of(path)
        row = next((row for row in self.rows() if row["checkpoint"] == name), {})
        if "averaged" not in row and self._needs_row(path):
            return self._validate(self._read(path))
        return row or None

    def add_average(self, count: int, training_batches: tf.data.Dataset | None) -> None:
        """Write the mean of the last checkpoints, and give it a row."""
        members = self.usable()[-count:]
        if len(members) < count:
            raise BadInputError(
                f"Cannot average {count} checkpoints: {self.directory.name} has {len(members)}."
            )
        last = members[-1]
        until = f"epoch_{last['epoch']:g}" if last["step"] is None else f"step_{last['step']:08d}"
        is_plain = isinstance(self.directory, PlainFolder)
        folder = (self.directory.path if is_plain else self.directory.checkpoints) / "averages"
        path = folder / f"{until}_mean_of_{count}.weights.h5"
        fingerprint = Fingerprint(_digest(*(row["fingerprint"] for row in members)), self._task)
        if not path.exists() or (self._ledger.name_of(path), fingerprint) not in self._rows_done():
            started, model = time.perf_counter(), self._evaluator.model
            average_weights(model, [partial(self.load, self.path_of(row)) for row in members])
            if training_batches is not None:
                recompute_statistics(model, training_batches)
            folder.mkdir(exist_ok=True)
            self._evaluator.loader.save(
                path, {key: last.get(key) for key in ("step", "epoch", "seconds")}
            )
            self.load(path)
            self._ledger.add(
                path,
                last,
                fingerprint,
                averaged=[row["checkpoint"] for row in members],
                metrics=self._evaluator.evaluate(self._data),
                evaluation_seconds=time.perf_counter() - started,
            )
        self._summarize()

    def results(self, rows: Sequence[ValidationRow]) -> dict[str, Any]:
        results = summarize(self.competing(rows) or rows, self.config)
        if self.directory.read_summary().get("status") == "diverged":
            results["optimization_metric"] = 0.0
        reached, unseen = results["epoch_to_target"], self._first_unseen_epoch()
        if reached is not None and unseen is not None and unseen < reached:
            self._notices.warn(
                "unseen",
                f"the target may have been reached before epoch {reached:g}: checkpoints from "
                f"epoch {unseen:g} on were deleted before they were validated on this data.",
            )
        return results

    def load(self, path: Path) -> None:
        """Put a checkpoint's weights in the model, or raise OSError."""
        read = self._read(path)
        problem = self._load(read)
        if problem is not None:
            raise OSError(f"Cannot load {path}: {problem}")

    def test_best(self, data: HeldOut) -> None:
        """Evaluate the best checkpoint on the test set, which has had no say in choosing it."""
        while (best := self._summarize()["best"]) and self.path_of(best).exists():
            read = self._read(self.path_of(best))
            problem = self._load(read)
            if problem is None:
                self.directory.update_summary(test=self._evaluator.evaluate(data))
                return
            self._ledger.add(read.path, best, Fingerprint.of(best), error=problem)
        self.directory.update_summary(test=None)

    def _validate(self, read: Read) -> ValidationRow | None:
        started, problem = time.perf_counter(), self._load(read)
        fingerprint = Fingerprint(read.fingerprint, self._task)
        key = self._ledger.name_of(read.path), fingerprint
        if problem is None:
            measure = partial(self._evaluator.evaluate, self._data)
            metrics = self.hooks.evaluate(read.path, measure, self._data)
            fields = {"metrics": metrics, "evaluation_seconds": time.perf_counter() - started}
            self._reported.add(key)
            return self._ledger.add(read.path, read.place, fingerprint, **fields)
        if not read.path.exists():  # A resume has set it aside.
            return None
        self._failed.add(key)
        said = (r for r in self.rows() if _key(r) == key and r.get("error") == problem)
        return next(said, None) or self._ledger.add(
            read.path, read.place, fingerprint, error=problem
        )

    def _read(self, path: Path) -> Read:
        return read_checkpoint(path, self._files, self._evaluator.loader)

    def _load(self, read: Read) -> str | None:
        """Return what is wrong with a checkpoint, or None once it is in the model."""
        if read.weights is None:
            return read.problem
        try:
            self._evaluator.load(read.weights)
        except Exception as error:  # What a damaged archive or HDF5 file raises is anything.
            return " ".join(str(error).split())[:300]
        return None

    def _first_unseen_epoch(self) -> float | None:
        """Return the epoch of the first checkpoint that was deleted before this data saw it."""
        seen = {row["checkpoint"] for row in self.rows()}
        unseen = (row for row in scored(self._ledger.rows()) if row["checkpoint"] not in seen)
        return next((row["epoch"] for row in unseen if not self.path_of(row).exists()), None)

    def _needs_row(self, path: Path) -> bool:
        """Return whether a checkpoint has yet to be validated on this data.

        One that could not be loaded is tried again by each new validator: the cause may go.
        """
        key = self._ledger.name_of(path), Fingerprint(self._files.fingerprint(path), self._task)
        return key not in self._failed and key not in self._rows_done()

    def _rows_done(self) -> set[_Key]:
        file = self.directory.validation
        size = file.stat().st_size if file.exists() else 0
        if size != self._ledger_size:
            self._ledger_size = size
            self._done = {_key(row) for row in self._ledger.rows() if "metrics" in row}
        return self._done

    def _report_earlier_rows(self, but: Sequence[Path] = ()) -> None:
        outdated = set(map(self._ledger.name_of, but))
        for row in scored(self.rows()):
            key = _key(row)
            if key in self._reported or row["checkpoint"] in outdated:
                continue
            self._reported.add(key)
            if self._repeats_others and key not in self._rows_at_start:
                self.hooks.evaluate(self.directory.path / key[0], row["metrics"].copy)
            else:
                self.hooks.remember([row])

    def _summarize(self) -> dict[str, Any]:
        results, recorded = self.results(self.rows()), self.directory.read_summary()
        if any(recorded.get(key) != value for key, value in results.items()):
            stale = {} if recorded.get("best") == results["best"] else {"test": None}
            self.directory.update_summary(**results, **stale)
        return results


def _key(row: Mapping[str, Any]) -> _Key:
    return row["checkpoint"], Fingerprint.of(row)


def _digest(*parts: str) -> str:
    return hashlib.sha256("\n".join(parts).encode()).hexdigest()[:8]


class Read(NamedTuple):
    """A checkpoint's `step`, `epoch` and `seconds`, and its weights or what is wrong with it."""

    path: Path
    fingerprint: str
    place: dict[str, Any]
    weights: Weights | None = None
    problem: str | None = None


def read_checkpoint(path: Path, files: CheckpointFiles, loader: WeightsLoader) -> Read:
    fingerprint = files.fingerprint(path)
    place = {"step": step_in_name(path), "epoch": epoch_in_name(path)}
    try:
        if path.suffix == ".h5" and (whole := verify(path)):
            place.update(whole.metadata)
        return Read(path, fingerprint, place, loader.read(path))
    except (OSError, RuntimeError, ValueError) as error:
        return Read(path, fingerprint, place, problem=str(error).strip().splitlines()[0])


def read_ahead(paths: Sequence[Path], read: Callable[[Path], Read]) -> Iterator[Read]:
    """Yield each in order. No more than one is read before it is asked for."""
    with ThreadPoolExecutor(1, "fitrig-reader") as reader:
        coming = [reader.submit(read, path) for path in paths[:1]]
        for position in range(1, len(paths) + 1):
            ready = coming.pop().result()
            coming += [reader.submit(read, path) for path in paths[position : position + 1]]
            yield ready
