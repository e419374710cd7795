"""Where checkpoints are, which one a name means, and following a trainer that still writes them."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from ...callbacks.buckets.run import run_directory
from ...callbacks.checkpoint.choice import resume_points
from ...callbacks.checkpoint.format import epoch_in_name, read_metadata, step_in_name
from ...callbacks.checkpoint.frozen_files import for_load_weights
from ...callbacks.core.cluster import ALONE, Cluster
from ...callbacks.core.errors import BadInputError, did_you_mean
from ...callbacks.core.messages import Notices, logger
from ...callbacks.core.script_process import ScriptWatch
from ...callbacks.scores.ledger import Ledger
from ...callbacks.scores.results import fingerprint_of
from ...callbacks.storage.files import write_text
from ...callbacks.storage.run_directory import RunDirectory, is_url
from ...callbacks.storage.summaries import FORMAT_VERSIONS

PathLike = str | os.PathLike[str]
RunName = PathLike | Sequence[Any]
Options = Mapping[str, Any] | None
# The step, if it is known, and the epoch, if it is known.
Place = tuple[int | None, float | None]

_SECONDS_TO_START = 60
ADVICE_IF_READ_ONLY = "Give `fitrig.training.validate` a results_dir that you can write to"


class PlainFolder(RunDirectory):
    """A folder of checkpoints that is not a run. Its summary is hidden, to keep it that way.

    Args:
        checkpoints: The folder.
        results: Where the results are kept.
        run: The run that the checkpoints belong to, if its results are to be kept elsewhere.
    """

    rows_outlive_checkpoints = False

    def __init__(self, checkpoints: Path, results: Path, run: RunDirectory | None = None) -> None:
        super().__init__(results)
        self.run = run
        self.name = str(checkpoints)
        self.checkpoints = checkpoints.absolute()
        self.summary = self.private / "summary.json"

    def prepare(self) -> None:
        # Data sets often have a validation.jsonl too.
        if not self.summary.exists() and self.validation.exists() and not Ledger(self).is_ours():
            raise BadInputError(
                f"{self.validation} was not written by fitrig, which keeps results under that "
                "name. Pass another results_dir."
            )
        self.check_writable(ADVICE_IF_READ_ONLY)
        if not self.summary.exists():
            write_text(self.summary, f'{{"format_version": {FORMAT_VERSIONS["h5"]}}}\n')


def prepare_for_results(directory: RunDirectory) -> None:
    """Raise unless a validator can keep its results in a folder. A plain one gets its summary."""
    if isinstance(directory, PlainFolder):
        directory.prepare()
    else:
        directory.check_writable(ADVICE_IF_READ_ONLY)


def place_of(run: RunName, storage_options: Options) -> tuple[PathLike, Options]:
    """Return where a run is. A list from `from_hyperparams` stands for the run that it records."""
    if isinstance(run, str | os.PathLike):
        return run, storage_options
    from ...callbacks.factory import run_in  # It imports Keras, as whoever made the list has.

    found = run_in(run) if isinstance(run, Sequence) else None
    if found is None:
        raise BadInputError(
            f"Name a run by its folder, its URL or its list from from_hyperparams, not {run!r:.80}."
        )
    directory = found.record.directory
    place = directory.location if is_url(directory.location) else directory.path
    return place, storage_options or directory.storage_options


def open_folder(
    path: PathLike, results: PathLike | None = None, storage_options: Options = None
) -> RunDirectory:
    """Return a run directory, also when given its `checkpoints/`, or else a plain folder."""
    if is_url(path):
        run = run_directory(path, storage_options)
        run.read_summary()
        if results is not None:
            raise BadInputError(
                "A run in a bucket keeps its own results, so it takes no results_dir."
            )
        return run
    folder = Path(path).expanduser()
    if not folder.is_dir():
        raise BadInputError(f"{path} is not a folder. Name a run, or a folder of checkpoints.")
    run = RunDirectory(folder.parent if folder.name == "checkpoints" else path)
    with contextlib.suppress(BadInputError):
        run.read_summary()
        return run if results is None else PlainFolder(run.checkpoints, Path(results), run)
    has_lost_its_summary = (
        folder.name != "checkpoints" and run.config.exists() and run.holds_any_run
    )
    return PlainFolder(run.checkpoints if has_lost_its_summary else folder, Path(results or folder))


class CheckpointFiles:
    """Lists a folder's checkpoints. It opens a file again only when the file has changed."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._notices = Notices()
        self._fingerprints: dict[Path, tuple[tuple[int, ...], str]] = {}

    def places(self) -> dict[Path, Place]:
        """Return each checkpoint with its place in training, in that order."""
        found = {}
        for path in self._folder.iterdir() if self._folder.is_dir() else ():
            is_named_so = path.suffix in (".h5", ".hdf5", ".keras", ".orbax")
            if is_named_so and not path.name.startswith("."):
                found[path] = _place(path)
        for path in [path for path, place in found.items() if place == (None, None)]:
            del found[path]
            message = f"{path.name} is left out: its name does not end in epoch_<number>."
            self._notices.warn(path.name, message)
        clock = 0 if all(step is not None for step, _ in found.values()) else 1
        return dict(sorted(found.items(), key=lambda item: (item[1][clock] or 0, item[0])))

    def fingerprint(self, path: Path) -> str:
        """Return something that changes with the file's content."""
        try:
            status = path.stat()
            version = (status.st_ino, status.st_size, status.st_mtime_ns)
            if path not in self._fingerprints or self._fingerprints[path][0] != version:
                self._fingerprints[path] = version, fingerprint_of(path)
        except OSError:
            return "unreadable"
        return self._fingerprints[path][1]


def find_checkpoint(
    folder: RunName, checkpoint: str = "best", *, storage_options: Options = None
) -> Path:
    """Return the path of a checkpoint, or of a whole copy of one in the format `trainable`.

        model.load_weights(fitrig.training.find_checkpoint("runs/mine", "best"))

    Args:
        folder: A run directory, its list from `from_hyperparams`, or a folder of checkpoints.
        checkpoint: `best`, `last`, or a file's name or path.
        storage_options: For a run at a URL, what fsspec needs. The checkpoint is downloaded.

    Raises:
        ValueError: If there is no such checkpoint.
    """
    folder, storage_options = place_of(folder, storage_options)
    directory = open_folder(folder, storage_options=storage_options)
    return for_loading(directory, checkpoint_named(directory, checkpoint))


def for_loading(directory: RunDirectory, checkpoint: Path) -> Path:
    """Return the path at which a user's `load_weights` can read one of a run's checkpoints."""
    return for_load_weights(directory.for_the_user(checkpoint), checkpoint)


def checkpoint_named(directory: RunDirectory, name: str, with_rolling: bool = True) -> Path:
    """Return its path in the run. `directory.fetch` makes sure that its bytes are there.

    Args:
        with_rolling: Whether `last` may be the rolling checkpoint, which is never given a score.
    """
    if name == "best":
        best = directory.read_summary().get("best") if directory.holds_run else None
        if best is None and isinstance(directory, PlainFolder) and directory.run is not None:
            return checkpoint_named(directory.run, name)
        if best is None:
            raise BadInputError(f"{directory.name} has no best checkpoint yet. Validate it first.")
        path = Path(os.path.normpath(directory.path / best["checkpoint"]))
        if not path.exists():
            raise BadInputError(
                f"The best checkpoint of {directory.name}, {path.name}, has been deleted. "
                "keep_best would have kept it."
            )
        return path
    paths = list(CheckpointFiles(directory.checkpoints).places())
    if with_rolling and (newest := resume_points(directory)[-1:]) and newest[0] not in paths:
        paths += newest
    if not paths:
        raise BadInputError(f"{directory.name} has no checkpoints.")
    if name == "last":
        return paths[-1]
    for path in (directory.checkpoints / name, directory.path / name, Path(name).absolute()):
        if path.is_file() or (path.suffix == ".orbax" and path.is_dir()):
            return path
    names = ["best", "last", *(path.name for path in paths)]
    raise BadInputError(f"{directory.name} has no checkpoint {name!r}.{did_you_mean(name, names)}")


def _place(path: Path) -> Place:
    if step_in_name(path) is None:
        with contextlib.suppress(OSError, BadInputError):  # It gets its error row when it is read.
            metadata = read_metadata(path)
            if metadata is not None:
                return metadata["step"], metadata["epoch"]
    return step_in_name(path), epoch_in_name(path)


@contextlib.contextmanager
def following(directory: RunDirectory) -> Iterator[None]:
    """Wait for a run to start, and keep it from deleting checkpoints before they are validated."""
    if not directory.holds_run:
        logger.warning("fitrig: waiting %d s for %s to start.", _SECONDS_TO_START, directory.name)
    deadline = time.monotonic() + _SECONDS_TO_START
    while not (directory.holds_run and directory.config.exists()):
        if time.monotonic() > deadline:
            raise BadInputError(f"No run has started in {directory.name}.")
        time.sleep(directory.seconds_between_looks)
        directory.refresh()
    directory.check_writable(ADVICE_IF_READ_ONLY + ", and no `follow`")
    with directory.followed():
        yield


def until_the_run_ends(
    directory: RunDirectory,
    catch_up: Callable[[], None],
    at_the_end: Callable[[], None],
    cluster: Cluster = ALONE,
) -> None:
    """Catch up whenever the checkpoints change, and a last time once the trainer has gone.

    Between two calls to `fit` a run has no trainer, so this waits while its script is at work.
    """
    seen: list[Path] | None = None
    script: ScriptWatch | None = None

    def look() -> tuple[bool, bool]:
        nonlocal seen, script
        directory.refresh()
        is_live, folder = directory.is_live, directory.checkpoints
        before, seen = seen, sorted(folder.iterdir()) if folder.is_dir() else []
        if is_live or seen != before:
            script = None
        if not is_live and script is None:
            script = ScriptWatch((directory.surviving_summary() or {}).get("process"))
        return script is None or script.may_go_on(), seen != before

    while (found := cluster.from_chief(look))[0]:
        if found[1]:
            catch_up()
        time.sleep(directory.seconds_between_looks)
    at_the_end()
    if cluster.is_chief and directory.read_summary().get("status") == "running":
        logger.warning("fitrig: the trainer of %s has died before the run's end.", directory.name)
