"""Reading checkpoints ahead of their evaluation, and loading them on every worker."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from ...callbacks.checkpoint.format import epoch_in_name, step_in_name, verify
from ...callbacks.scores.results import Checkpoint
from ...callbacks.storage.checksums import FOLDER_SUFFIX
from ...callbacks.storage.run_directory import RunDirectory
from .evaluator import Evaluator
from .folders import CheckpointFiles
from .weights import Weights


class Read(NamedTuple):
    """A checkpoint, with its weights or what is wrong with it."""

    checkpoint: Checkpoint
    weights: Weights | None = None
    problem: str | None = None


class CheckpointReader:
    """Checks and reads a folder's checkpoints, and puts them in an evaluator's model.

    Attributes:
        files: The folder's checkpoints.
    """

    def __init__(self, directory: RunDirectory, evaluator: Evaluator) -> None:
        self.files = CheckpointFiles(directory.checkpoints)
        self._directory, self._evaluator, self._cluster = directory, evaluator, evaluator.cluster

    def read(self, path: Path) -> Read:
        """Any thread may call this."""
        place = {"step": step_in_name(path), "epoch": epoch_in_name(path)}
        checkpoint = Checkpoint(path, self.files.fingerprint(path), place)
        # Of a folder's files, each worker checks a share.
        share, metadata = slice(self._cluster.rank, None, self._cluster.size), {}
        try:
            self._directory.fetch(path)
            if path.suffix in (".h5", FOLDER_SUFFIX) and (whole := verify(path, share)):
                metadata = whole.metadata
                place.update({key: metadata.get(key) for key in ("step", "epoch", "seconds")})
            return Read(checkpoint, self._evaluator.loader.read(path, metadata))
        except (OSError, RuntimeError, ValueError) as error:
            return Read(checkpoint, problem=str(error).strip().splitlines()[0])

    def read_ahead(self, paths: Sequence[Path]) -> Iterator[Read]:
        """Yield each in order. No more than one is read before it is asked for."""
        with ThreadPoolExecutor(1, "fitrig-reader") as reader:
            coming = [reader.submit(self.read, path) for path in paths[:1]]
            for position in range(1, len(paths) + 1):
                ready = coming.pop().result()
                coming += [reader.submit(self.read, e) for e in paths[position : position + 1]]
                yield ready

    def load(self, read: Read) -> str | None:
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
