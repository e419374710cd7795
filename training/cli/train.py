"""`fitrig train`. It checks all that it can before it starts TensorFlow."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from ...callbacks.core.cores import available_cores
from ...callbacks.core.run_directory import RunDirectory
from ..config.schema import Config
from ..data.stores import naming_bad_samples
from ..distributed.joining import check_alike, leaving_together
from ..distributed.launcher import launch, stop_with_the_launcher
from ..distributed.placement import Placement, find_placement, is_in_a_cluster
from ..reporting.terminal import open_console
from ..startup import start_tensorflow
from .flags import split_arguments, the_only
from .resuming import find_run, refuse_changes

if TYPE_CHECKING:
    from ..evaluation.as_saved import Referee


@naming_bad_samples()
def train(
    arguments: Sequence[str],
    resume: bool,
    workers: int = 1,
    threads: int | None = None,
    referee: Referee | None = None,
) -> None:
    plain, flags = split_arguments(arguments)
    config, directory = find_run(the_only(plain, "config"), flags, resume)
    if is_in_a_cluster():
        _train_as_a_worker(config, directory)
        return
    try:
        _claim(config, directory)
        data = config.data.load(config.seed)
        refuse_changes(config, data, directory)
        if workers > 1:
            del data
            directory.unlock()
            raise SystemExit(launch([*arguments, *["--resume"] * resume], workers))
        start_tensorflow(_threads(config, directory, Placement(), threads))
        from .. import run
        from ..distributed.strategies import strategy_for

        strategy = strategy_for(
            Placement(), config.worker_timeout_seconds, mirrors=not config.model.pipeline_splits
        )
        run.train(config, data, directory, open_console(), strategy, referee)
    finally:
        directory.unlock()


def _train_as_a_worker(config: Config, directory: RunDirectory) -> None:
    stop_with_the_launcher()
    data = config.data.load(config.seed)
    start_tensorflow()
    placement = find_placement()
    start_tensorflow(_threads(config, directory, placement))
    from ...callbacks.runtime.clusters import cluster_of_strategy
    from .. import run
    from ..distributed.strategies import strategy_for

    strategy = strategy_for(placement, config.worker_timeout_seconds)
    cluster = cluster_of_strategy(strategy)
    with leaving_together(cluster):
        check_alike(cluster, {**config.resolved(), "data": data.fingerprint})
        directory = RunDirectory(cluster.broadcast(directory.name))  # A new one has a random name.
        cluster.from_chief(lambda: _claim(config, directory))
        cluster.from_chief(lambda: refuse_changes(config, data, directory))
        run.train(config, data, directory, open_console(quiet=not cluster.is_chief), strategy)


def _claim(config: Config, directory: RunDirectory) -> None:
    if config.callbacks.resume and directory.holds_run:
        directory.lock()
    else:
        directory.refuse_if_used()


def _threads(
    config: Config, directory: RunDirectory, placement: Placement, given: int | None = None
) -> int:
    """Return this worker's share of the cores or, for an exact resume, what the run had."""
    is_resumed = config.callbacks.resume and directory.holds_run
    before = directory.read_summary().get("hardware", {}) if is_resumed else {}
    if before.get("workers") == placement.size:
        return int(before["threads"])
    return given or max(1, available_cores() // len(placement.neighbours))
