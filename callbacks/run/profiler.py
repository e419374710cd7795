"""Tracing a window of steps into the run's `profiles/`."""

from __future__ import annotations

import contextlib
import itertools
import shlex
import shutil
from pathlib import Path
from typing import Iterator

from ..backends.profilers import tracing_into
from ..core.messages import console, logger, show
from ..loop.loop import Loop
from ..storage.run_directory import RunDirectory
from .requests import Requests

_STEPS_ON_REQUEST = 10


class Profiler:
    """Starts and stops the profiler between executions, so a window grows to whole executions.

    Every worker follows the window, and the chief traces it. A profiler that fails costs only its
    trace.

    Args:
        window: The first and the last step to trace, if any.
        directory: The run directory.
        requests: Takes the answer to `fitrig request RUN profile`.
    """

    def __init__(
        self, window: tuple[int, int] | None, directory: RunDirectory, requests: Requests
    ) -> None:
        self._given, self._directory, self._requests = window, directory, requests
        self._windows: list[tuple[int, int]] = []
        self._tracing: contextlib.ExitStack | None = None
        self._first = 0

    def begin(self, loop: Loop) -> None:
        """Take up the steps of the window that this call has yet to train."""
        self._loop, given = loop, self._given
        self._windows = [given] if given and given[1] > loop.progress.step else []
        self.start_if_due()

    def request(self) -> None:
        step = self._loop.progress.step
        self._windows = sorted([*self._windows, (step + 1, step + _STEPS_ON_REQUEST)])

    def next_step(self) -> int | None:
        """Return the step after which the profiler is next started or stopped."""
        if not self._windows:
            return None
        return self._windows[0][0] - 1 if self._tracing is None else self._windows[0][1]

    def can_wait(self, step: int) -> bool:
        """Return whether the profiler has nothing to do after the execution that ends at a step."""
        if not self._windows:
            return True
        first, last = self._windows[0]
        return step + self._next_length < first if self._tracing is None else step < last

    def start_if_due(self) -> None:
        loop, step = self._loop, self._loop.progress.step
        if self._tracing is not None or self.can_wait(step):
            return
        self._tracing, self._first = contextlib.ExitStack(), step + 1
        loop.train_meter.is_profiled = True
        if loop.state.cluster.is_chief:
            with self._beside_training():
                shutil.rmtree(self._partial, ignore_errors=True)
                self._partial.mkdir()
                self._tracing.enter_context(self._traced())

    def stop_if_due(self) -> None:
        if self._tracing is not None and not self.can_wait(self._loop.progress.step):
            self._stop()

    def end(self, error: BaseException | None) -> None:
        """Keep what has been traced of a window that the call has cut short."""
        if self._tracing is not None:
            self._stop()
        elif error is None and self._given in self._windows:
            step = self._loop.progress.step
            message = f"profile_steps begins after step {step:,}, at which `fit` has ended."
            self._loop.notices.warn("profile", message)
        self._windows = []

    @property
    def _next_length(self) -> int:
        return 1 if self._loop.pacer else self._loop.train_meter.steps_per_execution

    @property
    def _partial(self) -> Path:
        return self._directory.private / "profile"

    def _stop(self) -> None:
        assert self._tracing is not None
        tracing, self._tracing, self._loop.train_meter.is_profiled = self._tracing, None, False
        self._windows = [each for each in self._windows if each[1] > self._loop.progress.step]
        with self._beside_training():
            tracing.close()

    @contextlib.contextmanager
    def _traced(self) -> Iterator[None]:
        with tracing_into(self._partial):
            yield
        directory, last = self._directory, self._loop.progress.step
        if last < self._first:
            return
        directory.check_ownership()
        directory.profiles.mkdir(exist_ok=True)
        name = f"steps_{self._first:08d}-{last:08d}"
        names = (name + f"_{number}" * (number > 1) for number in itertools.count(1))
        folder = next(e for e in map(directory.profiles.joinpath, names) if not e.exists())
        self._partial.replace(folder)
        told = f"steps {self._first:,} to {last:,}. {self._how_to_open(folder)}"
        show(console, f"Profiled {told}", self._loop.watch.draws_progress_bar)
        self._requests.done("profile", last, profiled=told)

    def _how_to_open(self, folder: Path) -> str:
        def shown(path: Path) -> str:
            inside = path.relative_to(self._directory.path).as_posix()
            return f"{self._directory.name.rstrip('/')}/{inside}"

        for trace in sorted(folder.rglob("*trace.json.gz"), key=lambda e: "perfetto" not in e.name):
            return f"Open {shown(trace)} at https://ui.perfetto.dev"
        return f"To see them: pip install xprof; tensorboard --logdir {shlex.quote(shown(folder))}"

    @contextlib.contextmanager
    def _beside_training(self) -> Iterator[None]:
        with self._loop.paused():
            try:
                yield
            except Exception as error:  # Such as when the script has a profiler of its own.
                logger.warning("fitrig: the steps are not profiled: %s", error)
                self._requests.done("profile", self._loop.progress.step, refused=str(error))
