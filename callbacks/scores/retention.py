"""Which checkpoints to keep, and deleting the others."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Collection, Iterable, Iterator, Mapping

from ..checkpoint.format import epoch_in_name, list_checkpoints, read_metadata, step_in_name
from ..core.targets import best_first
from ..storage.checksums import is_placeholder
from ..storage.files import remove
from ..storage.run_directory import RunDirectory
from .ledger import Group, Ledger, ValidationRow

# Retention keeps the last checkpoint of this many calls to `fit` before the present call. It keeps
# as many best checkpoints on validation data that earlier calls had, and the present call has not.
EARLIER_CALLS_KEPT = 3


@dataclass(frozen=True)
class Retention:
    """The rule for which checkpoints to keep.

    With neither number set, everything is kept. With either, so are the newest and the best.
    """

    keep_last: int | None = None
    keep_best: int | None = None

    def __bool__(self) -> bool:
        return self.keep_last is not None or self.keep_best is not None

    def kept(self, steps: Iterable[int], scores: Mapping[int, float], mode: str) -> set[int]:
        """Return the steps to keep. One without a score can be among the last, but not the best.

        With `keep_best` alone, all are kept until one has a score to go by.
        """
        ordered = sorted(steps)
        if not self or len(ordered) <= (self.keep_last or 1):
            return set(ordered)
        scored = [step for step in ordered if step in scores]
        ranking = best_first([scores[step] for step in scored], mode)
        if not ranking and self.keep_last is None:
            return set(ordered)
        best = [scored[position] for position in ranking[: self.keep_best or 1]]
        return {*ordered[-(self.keep_last or 1) :], *best}


class CheckpointPruner:
    """Deletes the checkpoints that a `Retention` does not keep.

    Attributes:
        files: The checkpoints that this run wrote, by step, each with its size and its time. So a
            save neither lists nor opens the earlier checkpoints.
    """

    def __init__(self, directory: RunDirectory, retention: Retention, ledger: Ledger) -> None:
        self._directory = directory
        self._retention = retention
        self._ledger = ledger
        self.files: dict[int, tuple[Path, tuple[int, int]]] = {}

    @property
    def steps(self) -> set[int]:
        """The steps of the checkpoints that it could delete."""
        return set(self.files)

    def rows_in(self, group: Group | None) -> dict[int, ValidationRow]:
        """Return, by step, a group's rows of the checkpoints that it could delete."""
        rows = {} if group is None else group.rows
        names = {step: self._ledger.name_of(path) for step, (path, _) in self.files.items()}
        return {step: rows[name] for step, name in names.items() if name in rows}

    def add(self, path: Path, metadata: Mapping[str, Any]) -> None:
        """Note a checkpoint that this run has written."""
        if self._retention:
            with contextlib.suppress(FileNotFoundError):
                self.files[metadata["step"]] = path, _version(path)

    def prune(self, scores: Mapping[int, float], mode: str, spared: Collection[int]) -> None:
        """Delete those that are neither kept nor spared, unless they have since been replaced."""
        kept = self._retention.kept(self.files, scores, mode)
        doomed = {step for step in self.files.keys() - kept if step not in spared}
        if doomed:  # A sweep may have picked the best by another metric.
            best = (self._directory.surviving_summary() or {}).get("best") or {}
            doomed.discard(best.get("step", -1))
        if doomed and self._directory.follower.is_held():
            sweeps = (each for each in self._ledger.groups() if each.scoring.sweep)
            doomed &= self.rows_in(next(sweeps, None)).keys()
        for step in doomed:
            self._directory.check_ownership()
            path, version = self.files.pop(step)
            with contextlib.suppress(FileNotFoundError):
                if _version(path) == version or is_placeholder(path):
                    remove(path)
                    self._directory.on_checkpoint_gone(path)


def own_checkpoints(directory: RunDirectory, folder: Path) -> Iterator[tuple[Path, dict[str, Any]]]:
    """Yield each readable checkpoint in a folder that the run wrote itself, with its metadata.

    Those that a fork has copied from its parent count too.

    Call it on the training thread. A data loader's worker that was forked while another thread
    was inside h5py would wait for ever for h5py's lock.
    """
    forked_at = ((directory.surviving_summary() or {}).get("parent") or {}).get("step", 0)
    for path in list_checkpoints(folder):
        if is_placeholder(path):  # Only its name is at hand. That tells enough for retention.
            ends_epoch = not (epoch_in_name(path) or 0) % 1
            position = {"closed": ends_epoch, "logs": {}}
            yield path, {"step": step_in_name(path), "position": position, "resumable": False}
            continue
        try:
            metadata = read_metadata(path) or {}
            is_named_so = metadata.get("step") == step_in_name(path) and not path.is_symlink()
        except (OSError, ValueError):
            continue
        if not is_named_so:
            continue
        if metadata.get("run_id") == directory.run_id or metadata["step"] <= forked_at:
            yield path, metadata


def _version(path: Path) -> tuple[int, int]:
    status = path.lstat()
    return status.st_size, status.st_mtime_ns
