"""Real jobs of several JAX or PyTorch processes, on loopback only.

    python -m tests.support.ranks WORKERS MODULE FUNCTION...

starts the workers, which each call those functions of that module, and say how each one ended.
"""

import importlib
import json
import os
import subprocess
import sys
import traceback
from pathlib import Path

from tests.support.network import loopback_only
from tests.support.processes import run

RANK, SIZE = int(os.environ.get("RANK", "0")), int(os.environ.get("WORLD_SIZE", "1"))
DEVICES_A_PROCESS = 2
# One that is free, in case no namespace can be made.
PORT = os.environ.get("MASTER_PORT", str(20000 + os.getpid() % 10000))


class Job:
    """A job that has ended."""

    def __init__(self, folder, workers, *functions, torchrun=False):
        names = [function.__name__ for function in functions]
        start = [sys.executable, "-m", __name__, "torchrun" if torchrun else "plain", workers]
        self._folder, self._workers = Path(folder), workers
        self.result = run([*loopback_only(), *start, functions[0].__module__, *names], cwd=folder)
        self.output = self.result.stdout + self.result.stderr

    def check(self, function):
        """Asserts that a function returned on every worker."""
        paths = [self._folder / f"{function.__name__}.{rank}" for rank in range(self._workers)]
        outcomes = [path.read_text() if path.exists() else self.output for path in paths]
        assert outcomes == ["returned"] * self._workers, "\n".join(outcomes)

    @property
    def exit_codes(self):
        return json.loads((self._folder / "exit_codes").read_text())


def launch(launcher, workers, *arguments):
    variables = {
        **os.environ,
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": PORT,
        "WORLD_SIZE": workers,
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
        # With too few threads for its devices' collectives, XLA hangs, also under stock Keras.
        "PJRT_NPROC": "8",
        "XLA_FLAGS": f"--xla_force_host_platform_device_count={DEVICES_A_PROCESS}",
    }
    worker = ["-m", __spec__.name, "worker", *arguments]
    if launcher == "torchrun":
        where = ["--master-addr", "127.0.0.1", "--master-port", PORT, "--nproc-per-node", workers]
        command = [sys.executable, "-m", "torch.distributed.run", *where, *worker]
        children = [subprocess.Popen(command, env=variables)]
    else:
        ranks = ({**variables, "RANK": str(rank)} for rank in range(int(workers)))
        children = [subprocess.Popen([sys.executable, *worker], env=each) for each in ranks]
    codes = []
    for child in children:
        try:
            codes.append(child.wait(20 if codes else 400))
        except subprocess.TimeoutExpired:
            child.kill()
            codes.append(None)
    Path("exit_codes").write_text(json.dumps(codes))


def join():
    if os.environ["KERAS_BACKEND"] == "torch":
        import torch.distributed

        torch.distributed.init_process_group("gloo")
    elif SIZE > 1:
        import jax

        address = f"127.0.0.1:{PORT}"
        jax.distributed.initialize(address, SIZE, RANK, coordinator_bind_address=address)


def work(module, *names):
    join()
    for name in names:
        outcome = Path(f"{name}.{RANK}").absolute()
        try:
            getattr(importlib.import_module(module), name)()
        except BaseException:
            outcome.write_text(traceback.format_exc())
            if name == names[-1]:
                raise
        else:
            outcome.write_text("returned")


if __name__ == "__main__":
    work(*sys.argv[2:]) if sys.argv[1] == "worker" else launch(*sys.argv[1:])
