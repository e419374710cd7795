"""`fitrig train --workers N`: the workers of one machine, started and ended together."""

from __future__ import annotations

import json
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Sequence

from ...callbacks.harness_api import StopHandler
from .placement import LOOPBACK, free_ports

_LAUNCHED = "FITRIG_LAUNCHED"
# Once a worker has failed: how long the chief has to close the run, and the others after it.
_SECONDS_FOR_THE_CHIEF, _SECONDS_FOR_THE_REST = 30, 3


def launch(arguments: Sequence[str], count: int) -> int:
    """Run `fitrig train` in each of `count` processes. Return the job's exit code."""
    cluster = {"worker": [f"{LOOPBACK}:{port}" for port in free_ports(count)]}
    workers: list[subprocess.Popen[bytes]] = []

    def pass_on(number: int) -> None:
        for worker in workers:
            worker.send_signal(number)

    handler = StopHandler(pass_on)
    try:
        for rank in range(count):
            config = json.dumps({"cluster": cluster, "task": {"type": "worker", "index": rank}})
            # In a session of its own, Ctrl-C reaches it once, from here.
            worker = subprocess.Popen(
                [sys.executable, "-m", "fitrig.training", "train", *arguments],
                env={**os.environ, "TF_CONFIG": config, _LAUNCHED: "1"},
                stdin=subprocess.PIPE,
                start_new_session=True,
            )
            workers.append(worker)
        handler.install()
        return _wait(workers)
    finally:
        for worker in workers:
            worker.kill()
            worker.communicate()
        handler.remove()


def stop_with_the_launcher() -> None:
    """In a launched worker: save and stop when the launcher dies, which ends standard input."""

    def watch() -> None:
        os.read(0, 1)
        os.kill(os.getpid(), signal.SIGTERM)

    if os.environ.pop(_LAUNCHED, None):
        threading.Thread(target=watch, daemon=True).start()


def _wait(workers: Sequence[subprocess.Popen[bytes]]) -> int:
    deadline = float("inf")
    while None in (codes := [worker.poll() for worker in workers]) and time.monotonic() < deadline:
        if any(codes):
            grace = _SECONDS_FOR_THE_CHIEF if codes[0] is None else _SECONDS_FOR_THE_REST
            deadline = min(deadline, time.monotonic() + grace)
        time.sleep(0.05)
    for rank, code in enumerate(codes):
        if code is None or code < 0:
            fate = (
                "did not stop, and is being killed" if code is None else f"died of signal {-code}"
            )
            print(f"fitrig: worker {rank} {fate}.", file=sys.stderr)
    # A worker that has only lost the others exits with 1, and says least.
    return next(
        (code for code in codes if code and code > 1), int(any(code != 0 for code in codes))
    )
