"""Starts a job's processes together, inside one namespace: `python jobs.py` with a JSON list."""

import contextlib
import json
import os
import subprocess
import sys

from fitrig.training.distributed.placement import free_ports
from tests.support.network import loopback_only
from tests.support.processes import environment


def run_job(*members):
    """Runs (command, variables) pairs at once. Returns each one's exit code and all it printed."""
    done = subprocess.run(
        [*loopback_only(), sys.executable, __file__, json.dumps(members)],
        env=environment(),
        capture_output=True,
        text=True,
        check=True,
    )
    return json.loads(done.stdout)


def by_tf_config(*commands, size=None):
    addresses = [f"127.0.0.1:{port}" for port in free_ports(size or len(commands))]
    cluster = {"chief": addresses[:1], "worker": addresses[1:]}
    tasks = [{"type": "chief", "index": 0}, *({"type": "worker", "index": n} for n in range(9))]
    configs = (json.dumps({"cluster": cluster, "task": task}) for task in tasks)
    return [(command, {"TF_CONFIG": c}) for command, c in zip(commands, configs, strict=False)]


def _run(members):
    processes = []
    try:
        for number, (command, variables) in enumerate(members):
            with open(f"output_{number}", "w") as file:
                env = {**os.environ, **variables}
                processes.append(subprocess.Popen(command, env=env, stdout=file, stderr=file))
        for number, process in enumerate(processes):
            with contextlib.suppress(subprocess.TimeoutExpired):  # Its code is then None.
                process.wait(timeout=20 if number else 300)
            code = process.returncode
            with open(f"output_{number}") as file:
                yield code, file.read()
    finally:
        for process in processes:
            process.kill()


if __name__ == "__main__":
    print(json.dumps(list(_run(json.loads(sys.argv[1])))))
