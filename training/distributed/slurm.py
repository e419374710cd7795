"""What Slurm's variables say of a task of `srun`."""

from __future__ import annotations

import itertools
import os
import re

_FIRST_PORT, _PORTS_A_STEP, _BLOCKS = 20_000, 64, 190
_BLOCKS_BETWEEN_JOBS = 37  # It shares no factor with their number, so all of them get used.


def addresses_and_rank() -> tuple[tuple[str, ...], int]:
    """Return each task's `host:port`, node by node, and which is this one's.

    Raises:
        KeyError, ValueError: If a variable is missing or cannot be read.
    """
    hosts = expand_hosts(os.environ["SLURM_STEP_NODELIST"])
    counts = [
        int(count)
        for count, times in re.findall(
            r"(\d+)(?:\(x(\d+)\))?", os.environ["SLURM_STEP_TASKS_PER_NODE"]
        )
        for _ in range(int(times or 1))
    ]
    # Jobs that share a node must not share ports, and nor must the steps of one job.
    block = (number("SLURM_JOB_ID") * _BLOCKS_BETWEEN_JOBS + number("SLURM_STEP_ID")) % _BLOCKS
    port = _FIRST_PORT + block * _PORTS_A_STEP
    nodes = zip(hosts, counts, strict=True)
    addresses = tuple(f"{host}:{port + task}" for host, count in nodes for task in range(count))
    # SLURM_PROCID follows this order only where tasks are dealt out in blocks.
    own = f"{os.environ.get('SLURMD_NODENAME')}:{port + number('SLURM_LOCALID')}"
    return addresses, addresses.index(own) if own in addresses else int(os.environ["SLURM_PROCID"])


def expand_hosts(text: str) -> list[str]:
    """Return the names in a list such as `a1,r[1-2]n[01-02,07]`, in Slurm's order."""
    hosts = []
    for pattern in re.findall(r"(?:[^,\[]|\[[^\]]*\])+", text):
        parts = re.split(r"\[([^\]]*)\]", pattern)
        choices = (_numbers(part) if at % 2 else [part] for at, part in enumerate(parts))
        hosts += ["".join(each) for each in itertools.product(*choices)]
    return hosts


def share_of(resource: str, tasks_on_node: int) -> int | None:
    """Return how many "CPUS" or "GPUS" Slurm has set aside for each task, if it says."""
    per_task = number(f"SLURM_{resource}_PER_TASK")
    return per_task or number(f"SLURM_{resource}_ON_NODE") // tasks_on_node or None


def number(variable: str) -> int:
    """Return a variable's number, also from `a100:4`, or 0 if it has none."""
    text = os.environ.get(variable, "").rpartition(":")[2]
    return int(text) if text.isdecimal() else 0


def _numbers(ranges: str) -> list[str]:
    bounds = (each.split("-") for each in ranges.split(","))
    return [str(n).zfill(len(b[0])) for b in bounds for n in range(int(b[0]), int(b[-1]) + 1)]
