"""Opening the run directory for a call to `fit`, and keeping its summary.json up to date."""

from __future__ import annotations

import shlex
import time
from pathlib import Path
from typing import Any, Mapping

from ..backends.environment import describe_environment
from ..checkpoint.model_definition import definition_of
from ..compat.inputs.by_step import batches_by_step_in
from ..compat.layers import all_layers
from ..compat.stock_callbacks import why_stopped
from ..compat.version import IS_KERAS_2
from ..core.errors import DivergedError
from ..core.messages import console, logger, show
from ..core.script_process import this_process
from ..loop.loop import Loop
from ..storage.files import read_if_present, write_bytes
from ..storage.run_directory import RunDirectory, is_url, trainer_of
from .description import brief
from .identity import Identity
from .source import record_source

# A resume cuts these back with the steps, whose loss it records as `lost_steps`.
_OF_STEPS = {"steps", "input", "callbacks"}
_SECONDS_BETWEEN_UPDATES = 10.0
_BATCHING = ("batch_size", "shuffle", "seed", "steps_per_epoch", "validation_split")


class RunRecord:
    """Opens and closes the run directory, and updates its summary.

    Args:
        directory: The run directory.
        config: The run's config, as plain data. With None the caller opens and closes the folder,
            because its run goes on after `fit`.
        resume: Whether to continue a run that the folder holds.

    Attributes:
        says_where: Whether `fit` ends by saying where the run is, and how to see its report.
    """

    _state_key = "RunSummaryCallback"

    def __init__(
        self, directory: RunDirectory, config: Mapping[str, Any] | None, resume: bool = False
    ) -> None:
        self.directory = directory
        self.config = config
        self.says_where = True
        self._resume = resume
        self._is_open = self._lacks_model = False
        self._updated_at = 0.0
        self._earlier_seconds: Mapping[str, float] = {}

    def open(self, loop: Loop, identity: Identity) -> None:
        """Have the chief lock the folder and mark the run as live."""
        self._loop, self._identity, self._calls = loop, identity, identity.calls
        state, cluster = loop.state, loop.state.cluster
        path, token = cluster.from_chief(self._open_folder)
        if not cluster.is_chief:
            loop.notices.is_quiet = True
            loop.watch.hide_progress_bar()
            # This worker's folder may have a random name, or be a bucket's copy on another disk.
            is_local = not is_url(self.directory.location)
            if cluster.has_own_state and (is_local or trainer_of(Path(path)) == token):
                self.directory.move_to(path)
        if state.fit_number == 1:
            self._earlier_seconds = {}
        if self.config is not None and state.fit_number == 1:
            state.restart()

    def before_training(self) -> None:
        """Record the config and the source, now that a step is going to be trained with them."""
        if not self._earlier_seconds and self._loop.progress.seconds:  # Run format 1 has no times.
            self._earlier_seconds = {"steps": self._loop.progress.seconds}
        if self._is_open and self.config is not None:
            self.directory.write_config(self.config)
            self.directory.write_config_copy(self.config)
            self._lacks_model = not IS_KERAS_2
            if self._lacks_model and all(layer.built for layer in all_layers(self._loop.model)):
                self._record_model()
        if self._is_open and not self._calls.has_source:
            self._calls.has_source = True
            self._add_source(record_source(self.directory))

    def update(self) -> None:
        """Write the steps and the seconds so far, every few seconds."""
        if self._lacks_model and not self._loop.is_behind:  # The first step has built it.
            self._record_model()
        if self._is_open and time.monotonic() - self._updated_at > _SECONDS_BETWEEN_UPDATES:
            self.directory.update_summary(**self._progress())
            self._updated_at = time.monotonic()

    def note_checkpoint(self, metadata: Mapping[str, Any]) -> None:
        """On the writer's thread, count a checkpoint's steps, so that a kill cannot hide them."""
        if metadata["step"] > (self.directory.last_summary.get("steps") or 0):
            fields = {"steps": metadata["step"], "seconds": metadata["seconds"]}
            self.directory.update_summary(**fields, **self._description())

    def close(self, error: BaseException | None, divergence: DivergedError | None = None) -> None:
        """Record how the call ended, and unlock the folder.

        Args:
            error: The exception that is ending the call, if any.
            divergence: One that was not raised, since a callback of the user's deals with it.
        """
        outcome = error or divergence
        if isinstance(outcome, DivergedError) and not IS_KERAS_2:
            outcome.advice = self._how_to_replay(outcome.step)
        if self._is_open:
            self._is_open = False
            if outcome is not error:
                logger.warning("fitrig: %s", outcome)
            self._close_folder(outcome)
        elif self.config is not None:  # A resume locks the folder to compare, before `open`.
            self.directory.unlock()

    def get_state(self) -> dict[str, Any]:
        return {"time_spent": self._loop.time_spent.totals(self._earlier_seconds)}

    def set_state(self, state: Mapping[str, Any]) -> None:
        """Take the checkpoint's times, and the pauses that the run went on to record after it."""
        later = self.directory.read_summary().get("time_spent", {}) if self._is_open else {}
        seconds = dict(state["time_spent"])
        for activity in later.keys() - _OF_STEPS:
            seconds[activity] = max(seconds.get(activity, 0.0), later[activity])
        self._earlier_seconds = seconds

    def _open_folder(self) -> tuple[str, str]:
        loop, config, calls = self._loop, self.config, self._calls
        if config is not None and (calls.awaits_resume or loop.state.fit_number == 1):
            self.directory.open(config, self._resume, keeps_config=True)
        elif config is not None:
            self.directory.given_config = config
            self.directory.reopen(loop.progress.step, calls.summary)
        self._is_open = True
        environment = describe_environment(loop.model, loop.state.cluster.size)
        if config is not None:  # `fitrig train` makes only one call.
            environment["process"] = this_process()
        self.directory.update_summary(
            status="running", stopped_early=None, batching=self._batching(), **environment
        )
        self._updated_at = time.monotonic()
        return str(self.directory.path), trainer_of(self.directory.path)

    def _record_model(self) -> None:
        self._lacks_model, path = False, self.directory.model_definition
        with self._loop.paused():
            content = definition_of(self._loop.synced_model)
        if content != read_if_present(path):
            self.directory.check_ownership()
            write_bytes(path, content)

    def _add_source(self, source: Mapping[str, Any]) -> None:
        """The summary keeps the first start's source. A resume's row gets any other."""
        summary = self.directory.surviving_summary() or {}
        first, resumes = summary.get("source"), summary.get("resumes")
        if not first or not resumes:
            self.directory.update_summary(source=source)
        elif {**first, "started": None} != {**source, "started": None}:
            self.directory.update_summary(
                resumes=[*resumes[:-1], {**resumes[-1], "source": source}]
            )

    def _description(self) -> dict[str, Any]:
        description = self._identity.description
        has_trained = self._loop.train_meter.steps_run > 0
        is_known = description is not None and description.is_ready and has_trained
        return {"description": brief(self._identity.whole_description())} if is_known else {}

    def _batching(self) -> dict[str, Any]:
        """Return the arguments of `fit` that decide on its batches, for a replay to repeat."""
        by_step = batches_by_step_in(self._loop.call.x)
        given = self._loop.call.batching if by_step is None else by_step.identity()
        return {"own_loop": by_step is not None, **{k: given[k] for k in _BATCHING if k in given}}

    def _progress(self) -> dict[str, Any]:
        progress = self._loop.progress
        fields = {
            "steps": progress.step,
            "seconds": progress.seconds,
            **self.get_state(),
            **self._description(),
        }
        return fields if progress.step else {}

    def _how_to_replay(self, step: int) -> str:
        run = self.directory.name
        if self.config is None:
            return f" To see why, run: fitrig replay {shlex.quote(run)} {step}"
        return (
            " To see why, build and compile the model anew, and call "
            f"fitrig.training.replay(model, {run!r}, {step}, x, y) with the data of `fit`."
        )

    def _close_folder(self, error: BaseException | None) -> None:
        fields = self._progress()
        self._earlier_seconds = fields.get("time_spent", {})  # For the next call to `fit`.
        is_halted = self._loop.pacer and self._loop.pacer.is_halted  # The validator has said why.
        if error is None and self._loop.state.has_stopped_early and not is_halted:
            fields["stopped_early"] = why_stopped(self._loop.callbacks)
        if self.config is None:
            self.directory.update_summary(**fields)
        elif self._calls.awaits_resume and self.directory.as_found:  # The resume is still to come.
            self.directory.back_out()
        else:
            self.directory.close(error, **fields)
            if error is None and self.says_where:
                self._say_where()

    def _say_where(self) -> None:
        name = self.directory.name
        show(console, f"The run is in {name}")
        if not IS_KERAS_2:  # The Poplar stack has no command line.
            show(console, f"To see its report: fitrig report {shlex.quote(name)}")
