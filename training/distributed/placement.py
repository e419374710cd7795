"""Where this process stands in a cluster, from TF_CONFIG, Slurm or mpiexec."""

from __future__ import annotations

import json
import os
import re
import socket
from collections.abc import Mapping
from typing import NamedTuple

from ...callbacks.harness_api import BadInputError

LOOPBACK = "127.0.0.1"
_MPI_SIZES = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE")


class Placement(NamedTuple):
    """Each worker's `host:port`, the chief's first, and which of them this process is."""

    addresses: tuple[str, ...] = ()
    rank: int = 0

    @property
    def size(self) -> int:
        return len(self.addresses) or 1

    @property
    def neighbours(self) -> list[int]:
        """The ranks on this machine, which share its cores and devices."""
        hosts = [address.rpartition(":")[0] for address in self.addresses] or [""]
        return [rank for rank, host in enumerate(hosts) if host == hosts[self.rank]]


def is_in_a_cluster() -> bool:
    if "TF_CONFIG" in os.environ:
        return _from_tf_config().size > 1
    return max(_count("SLURM_STEP_NUM_TASKS"), *map(_count, _MPI_SIZES)) > 1


def find_placement() -> Placement:
    """Return this process's place. Under mpiexec, all the workers must call this."""
    if not is_in_a_cluster():
        return Placement()
    if "TF_CONFIG" in os.environ:
        return _from_tf_config()
    # srun may set MPI's variables too, and mpiexec may be started inside a Slurm step.
    by_mpi = max(map(_count, _MPI_SIZES))
    return _from_slurm() if by_mpi in (1, _count("SLURM_STEP_NUM_TASKS")) else _from_mpi()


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
    from tensorflow.python.distribute.cluster_resolver import slurm_cluster_resolver as slurm

    try:
        most = max(slurm.expand_tasks_per_node(os.environ["SLURM_STEP_TASKS_PER_NODE"]))
        # Jobs that share a node must not share ports.
        first_port = 20_000 + _count("SLURM_JOB_ID") % 190 * 64
        resolver = slurm.SlurmClusterResolver(
            port_base=first_port, gpus_per_node=most, gpus_per_task=1, auto_set_gpu=False
        )
        addresses = tuple(resolver.cluster_spec().job_tasks("worker"))
    except (KeyError, RuntimeError, ValueError) as error:
        raise BadInputError(f"Cannot form a cluster from Slurm's variables: {error}") from None
    # The resolver takes tasks to be dealt out in blocks, to nodes in alphabetical order.
    own = f"{os.environ.get('SLURMD_NODENAME')}:{first_port + _count('SLURM_LOCALID')}"
    return Placement(addresses, addresses.index(own) if own in addresses else resolver.task_id)


def _from_mpi() -> Placement:
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise BadInputError(
            f"Under mpiexec, fitrig needs mpi4py ({error}). Install the extra: pip install '.[mpi]'"
        ) from None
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
    return Placement(tuple(addresses), world.rank)
