"""Waiting for all the workers, on the chief's port, before TensorFlow takes that port.

TensorFlow itself waits without end for a worker that never starts. It holds Python's lock all the
while, so neither a timer nor Ctrl-C could end the wait.
"""

from __future__ import annotations

import contextlib
import socket
import time

from ...callbacks.core.errors import WorkerLostError
from .placement import LOOPBACK, Placement

_HERE, _GO = b"fitrig %d\n", b"go"
_SECONDS_TO_SPEAK = 2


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
