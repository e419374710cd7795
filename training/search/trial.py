"""The process of one trial: `fitrig train`, which asks the sweep after each checkpoint.

Its job is a line of JSON on standard input. A question is a line on standard output, and its answer
a byte on standard input: 1 to stop. What the run prints goes to standard error.
"""

from __future__ import annotations

import json
import os
import queue
import signal
import sys
import threading
import time
from collections.abc import Sequence
from typing import Any

from ...callbacks.harness_api import RunDirectory, ValidationRow, scored
from ..config.loading import load_config
from ..process.exits import exiting
from ..run.starting import train
from .objective import Objective

_SECONDS_FOR_AN_ORPHAN_TO_SAVE = 120


def main() -> None:
    job = json.loads(sys.stdin.readline())
    questions = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    answers: queue.Queue[Any] = queue.Queue()
    threading.Thread(target=_listen, args=(answers,), daemon=True).start()
    objective, directory = Objective(*job["objective"]), RunDirectory(job["run_dir"])

    def stop_rule(rows: Sequence[ValidationRow]) -> str | None:
        value = objective.value(rows, load_config(directory.config).validation)
        try:
            print(json.dumps([len(scored(rows)), value]), file=questions, flush=True)
        except BrokenPipeError:
            return None
        return f"its {objective.name} has fallen behind other trials'" if answers.get() else None

    with exiting():
        deadline = time.monotonic() + _SECONDS_FOR_AN_ORPHAN_TO_SAVE
        while directory.is_live and time.monotonic() < deadline:
            time.sleep(0.1)
        arguments = [*job["arguments"], f"--run_dir={job['run_dir']}"]
        train(arguments, resume=True, threads=job["threads"], stop_rule=stop_rule)


def _listen(answers: queue.Queue[Any]) -> None:
    """Pass on the sweep's answers from standard input.

    The input ends when the sweep stops or dies. The trial then saves and stops too.
    """
    # Not `sys.stdin`, whose lock a blocked thread would still hold as Python exits.
    while answer := os.read(0, 1):
        answers.put(answer == b"1")
    os.kill(os.getpid(), signal.SIGTERM)
    while True:
        answers.put(False)
        time.sleep(0.1)


if __name__ == "__main__":
    main()
