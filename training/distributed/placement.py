"""Where this process stands in a cluster, from TF_CONFIG, Slurm or mpiexec."""

from __future__ import annotations

import json
import os
import re
import socket
from collections.abc import Mapping
from typing import Any, NamedTuple

from ...callbacks.core.errors import BadInputError
from ...callbacks.core.installation import needs_extra
from ...callbacks.core.process import available_cores
from . import slurm

LOOPBACK = "127.0.0.1"
_MPI_SIZES = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE")
# Open MPI's and MPICH's launchers set these, and srun does not.
_MARKS_OF_MPIEXEC = ("OMPI_COMM_WORLD_SIZE", "MPI_LOCALNRANKS")


class Placement(NamedTuple):
    """Each worker's `host:port`, the chief's first, and which of them this process is.

    Attributes:
        cores: How many are meant for this worker, if its launcher says. It may see only those.
        gpus: The same for GPUs.
    """

    addresses: tuple[str, ...] = ()
    rank: int = 0
    cores: int | None = None
    gpus: int | None = None

    @property
    def size(self) -> int:
        return len(self.addresses) or 1

    @property
    def neighbours(self) -> list[int]:
        """The ranks on this machine, which share its cores and devices."""
        hosts = [address.rpartition(":")[0] for address in self.addresses] or [""]
        return [rank for rank, host in enumerate(hosts) if host == hosts[self.rank]]

    @property
    def threads(self) -> int:
        """This worker's share of the cores."""
        visible = available_cores()
        return max(1, min(visible, self.cores or visible // len(self.neighbours)))

    def own_gpus(self, visible: list[Any]) -> list[Any]:
        """Return this worker's share of the GPUs that it sees."""
        neighbours = self.neighbours
        if len(visible) < len(neighbours) or len(visible) <= (self.gpus or 0):
            return visible  # It has been shown only its own.
        each, place = len(visible) // len(neighbours), neighbours.index(self.rank)
        return visible[place * each : (place + 1) * each]


def is_in_a_cluster() -> bool:
    if "TF_CONFIG" in os.environ:
        return _from_tf_config().size > 1
    return max(map(_count, _MPI_SIZES if _is_under_mpiexec() else ["SLURM_STEP_NUM_TASKS"])) > 1


def find_placement() -> Placement:
    """Return this process's place. Under mpiexec, all the workers must call this."""
    if not is_in_a_cluster():
        return Placement()
    if "TF_CONFIG" in os.environ:
        return _from_tf_config()
    return _from_mpi() if _is_under_mpiexec() else _from_slurm()


def _is_under_mpiexec() -> bool:
    """srun may set MPI's variables too, and mpiexec may be started inside a step of srun."""
    pairs = ("PMI_SIZE", "SLURM_STEP_NUM_TASKS"), ("PMI_RANK", "SLURM_PROCID")
    differs = any(os.environ.get(a) not in (None, os.environ.get(b)) for a, b in pairs)
    return differs or any(name in os.environ for name in _MARKS_OF_MPIEXEC)


def without_a_cluster(environment: Mapping[str, str]) -> dict[str, str]:
    """Return the variables for a process that is to train alone, wherever it is started."""
    marks = ("TF_CONFIG", "SLURM_STEP_NUM_TASKS", *_MPI_SIZES)
    return {name: value for name, value in environment.items() if name not in marks}


def free_ports(count: int) -> list[int]:
    sockets = [socket.socket() for _ in range(count)]
    try:
        for each in sockets:
            each.bind((LOOPBACK, 0))
        return [each.getsockname()[1] for each in sockets]
    finally:
        for each in sockets:
            each.close()


def _count(variable: str) -> int:
    text = os.environ.get(variable, "")
    return int(text) if text.isdecimal() else 1


def _has_port(address: object) -> bool:
    return re.fullmatch(r".+:\d+", str(address)) is not None


def _from_tf_config() -> Placement:
    try:
        config = json.loads(os.environ["TF_CONFIG"] or "{}")
        jobs = config.get("cluster", {})
        if not jobs:
            return Placement()
        others = sorted(jobs.keys() - {"chief", "worker"})
        own = jobs[config["task"]["type"]][int(config["task"]["index"])]
        addresses = (*jobs.get("chief", ()), *jobs.get("worker", ()))
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise BadInputError(
            f"Cannot read TF_CONFIG ({type(error).__name__}: {error}). It should be like "
            '{"cluster": {"worker": ["a:2222", "b:2222"]}, "task": {"type": "worker", "index": 0}}.'
        ) from None
    if others:
        raise BadInputError(f"TF_CONFIG has the job {others[0]!r}. Only chief and worker are used.")
    if len(set(addresses)) < len(addresses) or not all(map(_has_port, addresses)):
        raise BadInputError("Each worker in TF_CONFIG needs a host:port of its own.")
    return Placement(addresses, addresses.index(own))


def _from_slurm() -> Placement:
    try:
        placement = Placement(*slurm.addresses_and_rank())
    except (KeyError, ValueError) as error:
        raise BadInputError(f"Cannot form a cluster from Slurm's variables: {error}") from None
    tasks = len(placement.neighbours)
    return placement._replace(
        cores=slurm.share_of("CPUS", tasks), gpus=slurm.share_of("GPUS", tasks)
    )


def _from_mpi() -> Placement:
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise needs_extra("Under mpiexec, fitrig", "mpi", error) from None
    world = MPI.COMM_WORLD
    if world.size == 1:
        raise BadInputError("mpi4py sees one process: it uses another MPI than this mpiexec does.")
    hosts = world.allgather(socket.gethostname())
    # One worker picks for its whole machine, so that no two pick the same port.
    picks = hosts.index(hosts[world.rank]) == world.rank
    ports = world.allgather(free_ports(hosts.count(hosts[world.rank])) if picks else None)
    addresses = (
        f"{LOOPBACK if len(set(hosts)) == 1 else host}:{ports[hosts.index(host)].pop()}"
        for host in hosts
    )
    # mpiexec may have bound each worker to a core, or several of them to one socket.
    own = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else {0}
    bindings = zip(hosts, world.allgather(own), strict=True)
    sharing = sum(host == hosts[world.rank] and bool(cores & own) for host, cores in bindings)
    return Placement(tuple(addresses), world.rank, max(1, available_cores() // sharing))
