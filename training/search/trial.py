"""The process of one trial: it trains, or watches a script, and asks the sweep after each result.

Its job is a line of JSON on standard input. A question is a line on standard output, and its answer
a byte on standard input: 1 to stop. What the run prints goes to standard error.
"""

from __future__ import annotations

import contextlib
import json
import os
import queue
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ...callbacks.core.errors import BadInputError
from ...callbacks.core.settings import RUN_DIR_VARIABLE
from ...callbacks.scores.ledger import ValidationRow
from ...callbacks.scores.results import scored
from ...callbacks.storage.run_directory import RunDirectory
from ..config.loading import load_config
from ..process.exits import DIVERGED, FAILED, exiting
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

    def should_stop(iteration: int, value: float | None) -> bool:
        try:
            print(json.dumps([iteration, value]), file=questions, flush=True)
        except BrokenPipeError:
            return False
        return bool(answers.get())

    def stop_rule(rows: Sequence[ValidationRow]) -> str | None:
        value = objective.latest(rows, load_config(directory.config).validation)
        return objective.why_stopped if should_stop(len(scored(rows)), value) else None

    with exiting():
        deadline = time.monotonic() + _SECONDS_FOR_AN_ORPHAN_TO_SAVE
        while directory.is_live and time.monotonic() < deadline:
            time.sleep(0.1)
        if job["runs_script"]:
            _run_script(job, directory, objective, should_stop if job["may_stop"] else None)
        else:
            arguments = [*job["arguments"], f"--run_dir={job['run_dir']}"]
            train(arguments, resume=True, threads=job["threads"], stop_rule=stop_rule)


def _run_script(
    job: Mapping[str, Any],
    run: RunDirectory,
    objective: Objective,
    should_stop: Callable[[int, float | None], bool] | None,
) -> None:
    """Run it to its end, or until the sweep has it stop, and exit as `fitrig train` would."""
    variables = {"OMP_NUM_THREADS": str(job["threads"]), **os.environ, RUN_DIR_VARIABLE: run.name}
    script = subprocess.Popen(job["arguments"], stdin=subprocess.DEVNULL, env=variables)
    asked, is_running, is_behind = 0, True, False
    try:
        while is_running and not is_behind:
            is_running, started = script.poll() is None, time.monotonic()
            values = objective.values_in(run) if should_stop else []
            seconds_reading = time.monotonic() - started
            while should_stop and asked < len(values) and not is_behind:
                asked += 1
                is_behind = should_stop(asked, values[asked - 1]) and is_running
            with contextlib.suppress(subprocess.TimeoutExpired):
                script.wait(0 if is_behind else max(0.2, 20 * seconds_reading))
    finally:
        script.terminate()  # It saves, and then ends.
        code = script.wait()
    if run.holds_run and run.read_summary().get("status") == "diverged":
        sys.exit(DIVERGED)
    if code and is_behind:
        run.update_summary(status="finished", stopped_early=objective.why_stopped)
    elif code:
        sys.exit(f"killed by signal {-code}" if code < 0 else FAILED)
    elif not run.holds_run:
        raise BadInputError("The script made no run. Give `fit` a list from from_hyperparams.")
    elif not objective.values_in(run):
        raise BadInputError(f"The script's run has recorded no value of {objective.name}.")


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
