"""A worker's way into the job of `fitrig train`, and out of it."""

from __future__ import annotations

import contextlib
import json
import os
import sys
import threading
from collections.abc import Iterator, Mapping
from typing import Any

from ...callbacks.core import strict_json
from ...callbacks.core.cluster import Cluster
from ...callbacks.core.differences import differences
from ...callbacks.core.errors import BadInputError, DivergedError, WorkerLostError
from ...callbacks.core.run_directory import RunDirectory
from ..exit_codes import BAD_INPUT, DIVERGED, FAILED


@contextlib.contextmanager
def leaving_together(cluster: Cluster) -> Iterator[None]:
    """Let no worker exit before the chief has closed the run: mpiexec and srun would kill it."""
    try:
        try:
            yield
        except BaseException as error:
            if error is cluster.agreed_error:
                cluster.sum([0])
            raise
        cluster.sum([0])
    except Exception as error:
        if error is cluster.agreed_error and not cluster.is_chief:  # The chief says it once.
            codes = {BadInputError: BAD_INPUT, DivergedError: DIVERGED}
            raise SystemExit(codes.get(type(error), FAILED)) from None
        if isinstance(error, WorkerLostError):
            _abandon(str(error))
        raise


@contextlib.contextmanager
def giving_up_after(seconds: float, cluster: Cluster) -> Iterator[None]:
    """For making variables, in which the workers meet with no timeout. Nothing is open yet."""
    message = f"The workers have not all made their model within {seconds:g} s."
    timer = threading.Timer(seconds, _abandon, [message])
    if cluster.size > 1:
        timer.start()
    try:
        yield
    finally:
        timer.cancel()


def check_alike(cluster: Cluster, settings: Mapping[str, Any]) -> None:
    """Refuse a job whose workers were given different configs or data."""
    own = json.loads(strict_json.dumps(settings))
    changes = differences(cluster.broadcast(own), own)
    differing = cluster.sum(cluster.in_own_place(bool(changes)))
    if differing.any():
        rank = int(differing.argmax())
        keys = ", ".join(cluster.broadcast(list(changes), source=rank))
        cluster.raise_together(BadInputError(f"Worker {rank} differs from the chief in: {keys}."))


def check_shared(cluster: Cluster, directory: RunDirectory) -> None:
    """Refuse a job whose workers could not read the chief's checkpoints."""
    if cluster.size == 1:
        return
    mark = directory.private / cluster.broadcast(f"mark-{os.urandom(8).hex()}")
    cluster.from_chief(directory.lock)
    cluster.from_chief(mark.touch)
    blind = cluster.sum(cluster.in_own_place(not mark.exists()))
    cluster.from_chief(mark.unlink)
    if blind.any():
        cluster.raise_together(
            BadInputError(
                f"Worker {blind.argmax()} cannot see {directory.path}. The workers need the run "
                "directory on a shared file system, under the same path."
            )
        )


def _abandon(message: str) -> None:
    sys.stdout.flush()
    print(f"fitrig: {message}", file=sys.stderr, flush=True)
    os._exit(FAILED)  # TensorFlow's own shutdown would wait for the lost worker.
