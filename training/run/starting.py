"""Starting or resuming a run. All that can be checked without TensorFlow comes first."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from ...callbacks.core.errors import BadInputError
from ...callbacks.core.output import tolerating_lost_output
from ...callbacks.storage.ownership import not_ours
from ...callbacks.storage.run_directory import RunDirectory, is_url
from ..config.schema import Config
from ..data.splits import Splits
from ..data.stores import naming_bad_samples
from ..distributed.joining import check_alike, leaving_together
from ..distributed.placement import Placement, find_placement, is_in_a_cluster
from ..fields.overrides import split_arguments, the_only
from ..process.imports import start_tensorflow
from ..process.terminal import open_console
from .resuming import checkpoint_to_resume, find_run, start_the_fork

if TYPE_CHECKING:
    import keras

    from ..evaluation.during_training import StopRule


def train(
    arguments: Sequence[str],
    resume: bool,
    workers: int = 1,
    threads: int | None = None,
    stop_rule: StopRule | None = None,
) -> None:
    plain, flags = split_arguments(arguments)
    config, directory = find_run(the_only(plain, "config"), flags, resume)
    if is_in_a_cluster():
        train_as_a_worker(config, directory)
    else:
        train_alone(config, directory, threads, stop_rule, replicas=workers)


@contextlib.contextmanager
def claimed(
    config: Config, directory: RunDirectory
) -> Iterator[tuple[Config, Splits, Path | None]]:
    """Keep others out of a run that may be trained here.

    Yields:
        Its config, its data, and the checkpoint from which it resumes.
    """
    try:
        _claim(config, directory)
        config = config.in_run(directory)
        data = config.load_data()
        yield config, data, checkpoint_to_resume(config, data, directory)
    finally:
        directory.unlock()


@tolerating_lost_output()
@naming_bad_samples()
def train_alone(
    config: Config,
    directory: RunDirectory,
    threads: int | None = None,
    stop_rule: StopRule | None = None,
    replicas: int = 1,
) -> keras.callbacks.History:
    """Train in this process. TensorFlow's processes would need a port on every interface."""
    if replicas > 1 and config.model.pipeline_splits:
        raise BadInputError("--workers cannot be combined with model.pipeline_splits.")
    with claimed(config, directory) as (config, data, checkpoint):
        start_tensorflow(_threads(config, directory, Placement(), threads))
        from ..distributed.strategies import split_the_cpu, strategy_for
        from . import training

        split_the_cpu(replicas)
        strategy = strategy_for(
            Placement(), config.worker_timeout_seconds, mirrors=not config.model.pipeline_splits
        )
        return training.train(
            config, data, directory, checkpoint, open_console(), strategy, stop_rule
        )


@tolerating_lost_output()
@naming_bad_samples()
def train_as_a_worker(config: Config, directory: RunDirectory) -> None:
    config = config.in_run(directory) if config.callbacks.resume else config
    data = config.load_data()
    start_tensorflow()
    placement = find_placement()
    start_tensorflow(_threads(config, directory, placement))
    from ...callbacks.backends.clusters import cluster_of_strategy
    from ..distributed.strategies import strategy_for
    from . import training

    strategy = strategy_for(placement, config.worker_timeout_seconds)
    cluster = cluster_of_strategy(strategy)
    with leaving_together(cluster):
        check_alike(cluster, {**config.resolved(), "data": data.fingerprint})
        cluster.from_chief(lambda: _claim(config, directory))
        path = cluster.broadcast(str(directory.path))  # A new one has a random name.
        directory = directory if cluster.is_chief else RunDirectory(path)
        found = cluster.from_chief(lambda: str(checkpoint_to_resume(config, data, directory) or ""))
        console = open_console(quiet=not cluster.is_chief)
        training.train(config, data, directory, Path(found) if found else None, console, strategy)


def _claim(config: Config, directory: RunDirectory) -> None:
    if not directory.holds_any_run and any(directory.assets.glob("*")):
        raise not_ours(f"{directory.name}/assets")
    start_the_fork(config, directory)
    # A run in a bucket has its working folder only once it is locked.
    if directory.will_resume(config.callbacks.resume) or is_url(directory.location):
        directory.lock()


def _threads(
    config: Config, directory: RunDirectory, placement: Placement, given: int | None = None
) -> int:
    """Return this worker's share of the cores or, for an exact resume, what the run had."""
    summary = directory.surviving_summary() if config.callbacks.resume else None
    before = (summary or {}).get("hardware", {})
    if before.get("workers") == placement.size:
        return int(before["threads"])
    return given or placement.threads
