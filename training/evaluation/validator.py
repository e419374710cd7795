"""Evaluating each checkpoint of a folder once, however often validation is restarted."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from ...callbacks.checkpoint.format import epoch_in_name, step_in_name, verify
from ...callbacks.core.errors import BadInputError
from ...callbacks.core.messages import Notices
from ...callbacks.scores.ledger import Fingerprint, ValidationRow
from ...callbacks.scores.results import Checkpoint, Results, digest, scored
from ...callbacks.storage.checksums import FOLDER_SUFFIX
from ...callbacks.storage.locks import taking_turns
from ...callbacks.storage.run_directory import RunDirectory
from ...callbacks.validation_list import ValidationList
from .averaging import average_weights, recompute_statistics
from .config import ValidationConfig
from .evaluator import Evaluator
from .folders import CheckpointFiles, PlainFolder
from .held_out import HeldOut
from .weights import Weights

_LOCK = "sweep_lock"  # Its name is part of the run directory's format.

Track = Callable[[Sequence[Path]], Iterable[Path]]
# A checkpoint's name, and what its row was computed from.
_Key = tuple[str, Fingerprint]


class Read(NamedTuple):
    """A checkpoint, with its weights or what is wrong with it."""

    checkpoint: Checkpoint
    weights: Weights | None = None
    problem: str | None = None


class CheckpointValidator:
    """Loads a folder's checkpoints, and evaluates each with the validation-only list of callbacks.

    A checkpoint is done when it has a row for the same weights, data and metrics.

    Several processes may validate one folder. They take turns, and each evaluates what is left.
    Where workers evaluate together, all make the same calls. The chief decides, and writes.

    Args:
        identity: What else the results depend on.
        repeats_others: Whether dashboards are also given what other processes evaluate.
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
        task = digest(data.fingerprint, identity, *evaluator.metrics)
        self.results = Results(directory, config.criterion, task, warm_up_steps)
        self.callbacks = ValidationList(callbacks, self.results, data.samples)
        self._ledger = self.results.ledger
        self._files = CheckpointFiles(directory.checkpoints)
        self._evaluator = evaluator
        self._cluster = evaluator.cluster
        self._data = data
        self._repeats_others = repeats_others
        self._rows_at_start = {_key(row) for row in self._ledger.rows()}
        self._reported: set[_Key] = set()
        self._failed: set[tuple[Path, str]] = set()
        self._notices = Notices()

    def rows(self) -> list[ValidationRow]:
        """Return the rows for this data. A run's rows outlive the checkpoints that it deletes."""
        return self._cluster.from_chief(self.results.rows)

    def checkpoints(self) -> list[Path]:
        return list(self._files.places())

    def usable(self) -> list[Mapping[str, Any]]:
        """Return the rows of the checkpoints that are whole, and still there."""
        results = self.results
        return self._cluster.from_chief(
            lambda: [
                row
                for row in scored(results.competing(results.rows()))
                if results.path_of(row).exists()
            ]
        )

    def validate_new(self, track: Track = iter) -> None:
        """Write a row for each checkpoint that lacks one, and the results to the summary."""
        names = self._cluster.from_chief(
            lambda: [path.name for path in self.checkpoints() if self._needs_row(path)]
        )
        waiting = [self.directory.checkpoints / name for name in names]
        self._report_earlier_rows(but=waiting)
        try:
            for path, read in zip(track(waiting), read_ahead(waiting, self._read), strict=True):
                with self._taking_turns():
                    if self._cluster.from_chief(partial(self._needs_row, path)):
                        self._validate(read)
                self.directory.release(path)
        except BaseException:
            if self._cluster.is_chief:  # What has been evaluated so far counts.
                with contextlib.suppress(OSError, ValueError):
                    self.results.write_summary()
            raise
        if waiting:
            self._report_earlier_rows()
        self._summarize()

    def validate_one(self, path: Path) -> ValidationRow | None:
        """Return one checkpoint's row, and leave the summary as it is."""

        def is_waiting() -> bool:
            return "averaged" not in (self.results.row_of(path) or {}) and self._needs_row(path)

        if self._cluster.from_chief(is_waiting):
            self._validate(self._read(path))
        return self._cluster.from_chief(lambda: self.results.row_of(path))

    def add_average(self, count: int, training_batches: Iterable[Any] | None) -> None:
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
        mean = Checkpoint(
            folder / f"{until}_mean_of_{count}.weights.h5",
            digest(*(row["fingerprint"] for row in members)),
            {key: last.get(key) for key in ("step", "epoch", "seconds")},
            [row["checkpoint"] for row in members],
        )
        if not self._cluster.from_chief(lambda: mean.path.exists() and self._is_done(*mean[:2])):
            model, paths = self._evaluator.model, map(self.results.path_of, members)
            average_weights(model, [partial(self.load, path) for path in paths])
            if training_batches is not None:
                recompute_statistics(model, training_batches)
            self._evaluator.loader.save(mean.path, mean.place)
            self._cluster.from_chief(self.directory.after_results)
            self.load(mean.path)
            self._evaluator.evaluate(self._data, self.callbacks.selecting(mean))
        self._summarize()

    def summary_of(self, rows: Sequence[ValidationRow]) -> dict[str, Any]:
        return self._cluster.from_chief(lambda: self._checked(self.results.summary_of(rows)))

    def load(self, path: Path) -> None:
        """Put a checkpoint's weights in the model, or raise OSError."""
        problem = self._load(self._read(path))
        if problem is not None:
            raise OSError(f"Cannot load {path}: {problem}")

    def test_best(self, data: HeldOut) -> None:
        """Evaluate the best checkpoint on the test set, which has had no say in choosing it."""
        while (best := self._summarize()["best"]) and (path := self.results.path_of(best)).exists():
            problem = self._load(self._read(path))
            if problem is None:
                self.directory.update_summary(test=self._evaluator.evaluate(data))
                return
            self._ledger.add(path, best, Fingerprint.of(best), error=problem)
        self.directory.update_summary(test=None)

    def _taking_turns(self) -> contextlib.AbstractContextManager[None]:
        if not self._cluster.is_chief:
            return contextlib.nullcontext()
        return taking_turns(self.directory.private / _LOCK, self._evaluator.check_for_signal)

    def _validate(self, read: Read) -> None:
        checkpoint, problem = read.checkpoint, self._load(read)
        path, fingerprint = checkpoint[:2]
        if problem is None:
            self._evaluator.evaluate(self._data, self.callbacks.selecting(checkpoint))
            key = self._ledger.name_of(path), Fingerprint(fingerprint, self.results.data)
            self._reported.add(key)
        elif self._cluster.is_chief and path.exists():  # Else a resume has set it aside.
            self._failed.add((path, fingerprint))
            if (self.results.row_of(path, fingerprint) or {}).get("error") != problem:
                self.results.add(checkpoint, error=problem)

    def _read(self, path: Path) -> Read:
        place = {"step": step_in_name(path), "epoch": epoch_in_name(path)}
        checkpoint = Checkpoint(path, self._files.fingerprint(path), place)
        # Of a folder's files, each worker checks a share.
        share, metadata = slice(self._cluster.rank, None, self._cluster.size), {}
        try:
            self.directory.fetch(path)
            if path.suffix in (".h5", FOLDER_SUFFIX) and (whole := verify(path, share)):
                metadata = whole.metadata
                place.update({key: metadata.get(key) for key in ("step", "epoch", "seconds")})
            return Read(checkpoint, self._evaluator.loader.read(path, metadata))
        except (OSError, RuntimeError, ValueError) as error:
            return Read(checkpoint, problem=str(error).strip().splitlines()[0])

    def _load(self, read: Read) -> str | None:
        """Return what any worker finds wrong with a checkpoint, or None once it is in the model."""
        problem = self._first_problem(read.problem)
        if problem is not None or read.weights is None:
            return problem
        try:
            self._evaluator.load(read.weights)
        except Exception as error:  # What a damaged archive or HDF5 file raises is anything.
            problem = " ".join(str(error).split())[:300] or repr(error)
        return self._first_problem(problem)

    def _first_problem(self, own: str | None) -> str | None:
        if self._cluster.size == 1:
            return own
        return next((e.decode() for e in self._cluster.gather((own or "").encode()) if e), None)

    def _needs_row(self, path: Path) -> bool:
        """Return whether a checkpoint has yet to be validated on this data.

        One that could not be loaded is tried again by each new validator: the cause may go.
        """
        fingerprint = self._files.fingerprint(path)
        return (path, fingerprint) not in self._failed and not self._is_done(path, fingerprint)

    def _is_done(self, path: Path, fingerprint: str) -> bool:
        return "metrics" in (self.results.row_of(path, fingerprint) or {})

    def _report_earlier_rows(self, but: Sequence[Path] = ()) -> None:
        outdated = set(map(self._ledger.name_of, but))
        for row in scored(self.results.rows()):
            key = _key(row)
            if key not in self._reported and row["checkpoint"] not in outdated:
                self._reported.add(key)
                is_new = self._repeats_others and key not in self._rows_at_start
                self.callbacks.remember(row, for_dashboards=is_new)

    def _summarize(self) -> dict[str, Any]:
        return self._cluster.from_chief(lambda: self._checked(self.results.write_summary()))

    def _checked(self, results: dict[str, Any]) -> dict[str, Any]:
        """Return the results, and warn if deleted checkpoints might have changed them."""
        reached = results["epoch_to_target"]
        unseen = None if reached is None else self._first_unseen_epoch()
        if unseen is not None and unseen < reached:
            self._notices.warn(
                "unseen",
                f"the target may have been reached before epoch {reached:g}: checkpoints from "
                f"epoch {unseen:g} on were deleted before they were validated on this data.",
            )
        return results

    def _first_unseen_epoch(self) -> float | None:
        """Return the epoch of the first checkpoint that was deleted before this data saw it."""
        seen = {row["checkpoint"] for row in self.results.rows()}
        unseen = (row for row in scored(self._ledger.rows()) if row["checkpoint"] not in seen)
        return next((r["epoch"] for r in unseen if not self.results.path_of(r).exists()), None)


def _key(row: Mapping[str, Any]) -> _Key:
    return row["checkpoint"], Fingerprint.of(row)


def read_ahead(paths: Sequence[Path], read: Callable[[Path], Read]) -> Iterator[Read]:
    """Yield each in order. No more than one is read before it is asked for."""
    with ThreadPoolExecutor(1, "fitrig-reader") as reader:
        coming = [reader.submit(read, path) for path in paths[:1]]
        for position in range(1, len(paths) + 1):
            ready = coming.pop().result()
            coming += [reader.submit(read, path) for path in paths[position : position + 1]]
            yield ready
