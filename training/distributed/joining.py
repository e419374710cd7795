"""A worker's way into the job of `fitrig train`, and out of it.

TensorFlow itself waits without end for a worker that never starts. It holds Python's lock all the
while, so neither a timer nor Ctrl-C could end the wait.
"""

from __future__ import annotations

import contextlib
import json
import os
import socket
import sys
import threading
import time
from collections.abc import Iterator, Mapping
from typing import Any

from ...callbacks import DivergedError
from ...callbacks.core.cluster import Cluster
from ...callbacks.core.differences import differences
from ...callbacks.core.errors import BadInputError, WorkerLostError
from ...callbacks.storage import json_files
from ...callbacks.storage.run_directory import RunDirectory
from ..process.exits import BAD_INPUT, DIVERGED, FAILED
from .placement import LOOPBACK, Placement

_HERE, _GO = b"fitrig %d\n", b"go"
_SECONDS_TO_SPEAK = 2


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
    """Exit the process if the block takes longer than the timeout.

    For making variables, in which the workers meet with no timeout. Nothing is open yet.
    """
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
    own = json.loads(json_files.dumps(settings))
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


def roll_call(placement: Placement, timeout_seconds: float) -> None:
    """Return once every worker is here, or raise WorkerLostError."""
    host, _, port = placement.addresses[0].rpartition(":")
    address, deadline = (host.strip("[]"), int(port)), time.monotonic() + timeout_seconds
    try:
        if placement.rank == 0:
            missing = _call(address, placement.size, deadline)
        else:
            missing = [] if _answer(address, placement.rank, deadline) else [0]
    except OSError as error:
        raise WorkerLostError(f"The chief cannot listen on {host}:{port}: {error}.") from None
    if missing:
        names = ", ".join(placement.addresses[rank] for rank in missing)
        raise WorkerLostError(
            f"Worker {placement.rank} could not form a cluster within {timeout_seconds:g} s: "
            f"it has no word from {names}."
        )


def _call(address: tuple[str, int], size: int, deadline: float) -> list[int]:
    # A machine's own name may resolve to an interface that the others do not reach it by.
    own = (address[0] if address[0] in (LOOPBACK, "localhost", "::1") else "", address[1])
    family = socket.AF_INET6 if ":" in address[0] else socket.AF_INET
    missing, present = {_HERE % rank: rank for rank in range(1, size)}, []
    with contextlib.ExitStack() as connections:
        with socket.create_server(own, family=family, backlog=size) as server:
            while missing and (left := deadline - time.monotonic()) > 0:
                server.settimeout(left)
                with contextlib.suppress(OSError):
                    connection = connections.enter_context(server.accept()[0])
                    connection.settimeout(_SECONDS_TO_SPEAK)
                    if missing.pop(connection.recv(64), None):
                        present.append(connection)
        for connection in () if missing else present:
            with contextlib.suppress(OSError):
                connection.sendall(_GO)
    return list(missing.values())


def _answer(address: tuple[str, int], rank: int, deadline: float) -> bool:
    while (left := deadline - time.monotonic()) > 0:
        with contextlib.suppress(OSError), socket.create_connection(address, left) as connection:
            connection.sendall(_HERE % rank)
            if connection.recv(len(_GO)) == _GO:
                return True
        time.sleep(0.1)
    return False
