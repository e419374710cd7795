"""Running trials side by side, each in a process of its own."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
import queue
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from typing import IO, Any

from ...callbacks.core.process import available_cores
from ...callbacks.scores.ledger import Ledger
from ..distributed.placement import without_a_cluster
from ..evaluation.results import reason_to_stop
from ..process.exits import DIVERGED
from .folder import SweepFolder
from .plan import Plan
from .script import command_of_trial
from .study import SECONDS_BETWEEN_HEARTBEATS, Study, Trial


class Runner:
    """Runs a sweep's trials.

    Only its own thread talks to the study. A thread for each trial passes on its questions.
    """

    def __init__(self, plan: Plan, study: Study, folder: SweepFolder, jobs: int) -> None:
        self._plan = plan
        self._study = study
        self._folder = folder
        self._jobs = jobs
        self._running: dict[int, tuple[Trial, subprocess.Popen[bytes]]] = {}
        self._events: queue.Queue[tuple[int, Any]] = queue.Queue()
        self._beat_at = time.monotonic()

    def run(self, count: int, on_end: Callable[[Trial], None]) -> None:
        """Run trials until the first `count` have ended or are being run elsewhere."""
        try:
            self._fill(count)
            while self._running:
                with contextlib.suppress(queue.Empty):
                    number, question = self._events.get(timeout=1)
                    if question is not None:
                        self._answer(number, self._study.should_stop(number, *question))
                    else:
                        on_end(self._conclude(number))
                        self._fill(count)
                self._beat()
        finally:
            self._stop_all()

    def _fill(self, count: int) -> None:
        while len(self._running) < self._jobs and not self._is_good_enough():
            trial = self._study.claim(count)
            if trial is None:
                break
            self._start(trial)
            self._beat()
        self._folder.record(self._study.trials())

    def _is_good_enough(self) -> bool:
        metric, cost = self._plan.file.metric, self._plan.objective.cost
        if metric is None or metric.target is None:
            return False
        values = (trial.value for trial in self._study.trials() if trial.state != "diverged")
        return any(cost(value) <= cost(metric.target) for value in values)

    def _start(self, trial: Trial) -> None:
        plan, run_dir = self._plan, self._folder.run_of(trial.number).name
        if plan.runs_script:
            json_file = self._folder.log_of(trial.number).with_suffix(".json")
            arguments = command_of_trial(plan.base, trial.parameters, run_dir, json_file)
        else:
            arguments = plan.arguments(trial.parameters)
        job = {
            "arguments": arguments,
            "runs_script": plan.runs_script,
            "may_stop": plan.file.early_terminate is not None,
            "run_dir": run_dir,
            "objective": self._plan.objective,
            "threads": max(1, available_cores() // self._jobs),
        }
        with self._folder.log_of(trial.number).open("ab") as log:
            # In a session of its own, Ctrl-C reaches it once, from here, and it gets to save.
            process = subprocess.Popen(
                [sys.executable, "-m", f"{__package__}.trial"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                env=without_a_cluster(os.environ),
                bufsize=0,
                start_new_session=True,
            )
        self._running[trial.number] = trial, process
        self._send(trial.number, f"{json.dumps(job)}\n".encode())
        threading.Thread(
            target=self._listen, args=(trial.number, process.stdout), daemon=True
        ).start()

    def _listen(self, number: int, questions: IO[bytes]) -> None:
        with questions:
            for line in questions:
                with contextlib.suppress(ValueError):  # An import may have printed something.
                    iteration, value = json.loads(line)
                    self._events.put((number, (iteration, value)))
        self._events.put((number, None))

    def _answer(self, number: int, stop: bool) -> None:
        self._send(number, b"1" if stop else b"0")

    def _send(self, number: int, message: bytes) -> None:
        pipe = self._running[number][1].stdin
        with contextlib.suppress(OSError, ValueError):  # It has ended, or has been dismissed.
            assert pipe is not None
            pipe.write(message)

    def _beat(self) -> None:
        if time.monotonic() - self._beat_at > SECONDS_BETWEEN_HEARTBEATS:
            self._beat_at = time.monotonic()
            for number, (_, process) in self._running.items():
                if not self._study.keep(number):
                    _dismiss(process)

    def _conclude(self, number: int) -> Trial:
        trial, process = self._running.pop(number)
        code = process.wait()
        _dismiss(process)
        trial = dataclasses.replace(trial, **self._outcome(trial, code))
        self._study.finish(trial)
        return trial

    def _outcome(self, trial: Trial, code: int) -> dict[str, Any]:
        objective, run = self._plan.objective, self._folder.run_of(trial.number)
        if code != 0:
            error = (
                self._folder.last_words(trial.number) if code > 0 else f"killed by signal {-code}"
            )
            if code == DIVERGED:
                return {"state": "diverged", "value": objective.if_diverged, "error": error}
            return {"state": "failed", "error": error}
        if self._plan.runs_script:
            by_us = run.read_summary()["stopped_early"] == objective.why_stopped
            value = objective.score_of(objective.values_in(run))
            return {"state": "stopped" if by_us else "finished", "value": value}
        rows, validation = Ledger(run).rows(), self._plan.config(trial.parameters).validation
        by_us = run.read_summary()["stopped_early"] and not reason_to_stop(rows, validation)
        state = "stopped" if by_us else "finished"
        return {"state": state, "value": objective.value(rows, validation)}

    def _stop_all(self) -> None:
        for _, process in self._running.values():
            _dismiss(process)
        while self._running:
            number, (_, process) = self._running.popitem()
            process.wait()
            self._study.release(number)


def _dismiss(process: subprocess.Popen[bytes]) -> None:
    assert process.stdin is not None
    process.stdin.close()
