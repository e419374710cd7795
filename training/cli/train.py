"""`fitrig train`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from ..distributed.launcher import launch
from ..distributed.placement import is_in_a_cluster
from ..resuming import find_run
from ..starting import claimed, train_alone, train_as_a_worker
from .flags import split_arguments, the_only

if TYPE_CHECKING:
    from ..evaluation.as_saved import Referee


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
        train_as_a_worker(config, directory)
    elif workers > 1:
        with claimed(config, directory):  # Bad input is then told once, and not by each worker.
            pass
        raise SystemExit(launch([*arguments, *["--resume"] * resume], workers))
    else:
        train_alone(config, directory, threads, referee)
