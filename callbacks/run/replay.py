"""Bringing a model to just before one of a run's steps, and writing nothing into the run."""

from __future__ import annotations

import collections
import contextlib
import functools
from typing import Any, Callable, NamedTuple

from ..backends.copies import Copier
from ..backends.saved_state import SavedState
from ..callback import Controller
from ..checkpoint.callback_states import LISTS, read_calls, state_key_of
from ..checkpoint.choice import Metadata, choose_checkpoint, resumes_exactly
from ..checkpoint.loading import decoded
from ..checkpoint.restorer import Restorer
from ..checkpoint.script_state import ScriptState
from ..compat.optimizers import has_been_used
from ..core.errors import BadInputError
from ..core.executions import Execution, Logs
from ..core.messages import logger
from ..loop.data_position import DataPosition
from ..loop.loop import Loop
from ..loop.rollback import Rollback, Steps
from ..spikes.guard import Guard
from ..spikes.incidents import batch_as_arrays, read_incidents
from ..storage.json_files import lines_backwards, parse_row
from ..storage.run_directory import RunDirectory


class Reached(NamedTuple):
    """The step that was asked for. The model is as it was just before.

    Attributes:
        batch: The step's batch, as the train step takes it.
        arrays: That batch as NumPy arrays by name, with any `indices`.
        loss: The loss that the batch gives now.
        logged_loss: The loss that the run has recorded for the step, if any.
        checkpoint: The name of the checkpoint that training began from, if any.
        was_skipped: Whether the run left this batch out.
    """

    batch: Any
    arrays: dict[str, Any]
    loss: float | None
    logged_loss: float | None
    checkpoint: str | None
    was_skipped: bool


class _ArrivedError(Exception):
    """Ends the call to `fit` without its end hooks."""


class ReplayCallback(Controller):
    """Restores the last checkpoint before a step, and leaves out the batches that the run did.

    Args:
        directory: The run.
        step: The step.
        attempt: Which of the batches that were tried as that step is meant, as an index.
        explain: Is called at that step, inside `fit`. It may change the model.

    Attributes:
        checkpoint: The checkpoint; None if training has to begin at the first step.
    """

    def __init__(
        self, directory: RunDirectory, step: int, attempt: int, explain: Callable[[Reached], Any]
    ) -> None:
        super().__init__()
        directory.refresh(all_logs=True)
        incidents = read_incidents(directory)
        skips = [row["step"] for row in incidents if row.get("action") == "skip"]
        tried = [row for row in incidents if row["step"] == step and row.get("batch")]
        logged = _logged_row(directory, step)
        if logged is not None or not tried:
            tried.append(logged or next((r for r in incidents if r["step"] == step), {}))
        last = max([directory.read_summary()["steps"], *(row["step"] for row in incidents)])
        if step > last and logged is None:
            raise BadInputError(f"{directory.name} has {last:,} steps, and no step {step:,}.")
        if not -len(tried) <= attempt < len(tried):
            raise BadInputError(
                f"attempt must be below {len(tried)}, the number of batches that were tried as "
                f"step {step:,}, and is {attempt}."
            )
        self._row = tried[attempt]
        skips = [each for each in skips if each < step] + [step] * (attempt % len(tried))

        def suits(metadata: Metadata) -> bool:
            """Return whether the step's batch was yet to be read at a checkpoint."""
            return resumes_exactly(metadata) and _skips_in(metadata) <= len(skips)

        chosen = choose_checkpoint(directory, before_step=step, suits=suits)
        self.checkpoint, self._metadata = chosen.checkpoint, chosen.metadata
        self._skips = collections.Counter(skips[_skips_in(self._metadata) :])
        self._directory, self._step, self._explain = directory, step, explain
        self._before: SavedState | None = None
        self._explanation: Any = None

    @property
    def read_batches_by_step(self) -> bool:
        """Whether `fitrig.training.fit` saved the checkpoint, in its own order of samples."""
        return self._metadata.get("loop") is not None

    def run(self, fit: Callable[[], Any]) -> Any:
        """Make a call to `fit` that has this callback, and return what `explain` returns."""
        with contextlib.suppress(_ArrivedError):
            fit()
        if self._before is None:
            raise self._ended_early()
        self._before.restore()  # JAX's `fit` puts moving averages in the weights, however it ends.
        return self._explanation

    def before_begin(self, loop: Loop) -> None:
        self._loop, self._until_end = loop, contextlib.ExitStack()
        if not loop.training:
            return
        data = self._data = DataPosition(loop)
        self._until_end.callback(data.close)
        if data.why_unsupported is not None:
            raise BadInputError(f"A step cannot be replayed, because {data.why_unsupported}.")
        loop.state.restart()
        self._rollback = Rollback(loop, data, self._judge)
        self._until_end.callback(self._rollback.close)

    def begin(self) -> None:
        if self._loop.training:
            warn = functools.partial(logger.warning, "fitrig: %s")
            self._restorer = Restorer(self._loop, self._data, ScriptState(self._loop), warn)
            self._until_end.callback(self._restorer.close)
            self._restore()

    def before_training(self) -> None:
        self._restorer.before_training()

    def after_execution(self, execution: Execution, logs: Logs) -> None:
        self._data.after_execution()
        if reason := self._loop.train_meter.why_unobserved:
            raise BadInputError(f"A step of this model cannot be replayed, because {reason}.")

    def after_epoch(self, logs: Logs) -> None:
        self._data.after_epoch()
        if not self._loop.train_meter.steps_in_epoch + self._loop.state.skipped_in_epoch:
            raise self._ended_early()

    def end(self, error: BaseException | None) -> None:
        self._until_end.close()

    def _restore(self) -> None:
        if self.checkpoint is not None:
            metadata = decoded(self.checkpoint, self._metadata)
            log = self._directory.history
            size = metadata.get("log_sizes", {}).get(log.name, 0)
            call = read_calls(log, metadata["step"], size)[0].get(metadata.get("fit", 1))
            self._restorer.restore(self.checkpoint, metadata, {LISTS: call.lists if call else {}})
        elif has_been_used(self._loop.model.optimizer):
            raise BadInputError(
                f"{self._directory.name} has no checkpoint before step {self._step:,}, so the "
                "replay begins at the first step. This model has been trained already. Build it "
                "anew, with the seed that the run had."
            )

    def _judge(self, steps: Steps) -> None:
        for at in range(len(steps.samples)):
            step = steps.first + at
            if self._skips[step]:
                self._skips[step] -= 1
                self._rollback.skip(step)
                return
            if step == self._step:
                losses = steps.values.get("loss")
                self._stop(losses[at] if losses else None)
                return

    def _stop(self, loss: float | None) -> None:
        def arrive() -> None:
            before = SavedState(self._loop.model, Copier())
            arrays = batch_as_arrays(taken.parts, taken.place, self._loop.state.cluster)
            logged = None if self._row.get("loss") is None else float(self._row["loss"])
            name = None if self.checkpoint is None else self.checkpoint.name
            reached = Reached(
                taken.batch, arrays, loss, logged, name, self._row.get("action") == "skip"
            )
            self._explanation, self._before = self._explain(reached), before
            raise _ArrivedError

        taken = self._rollback.stop_before(self._step, arrive)

    def _ended_early(self) -> BadInputError:
        return BadInputError(
            f"Training ended at step {self._loop.progress.step:,}, before step {self._step:,}. "
            "Give replay the data and the arguments that `fit` had. A generator must be a new one."
        )


def _logged_row(directory: RunDirectory, step: int) -> dict[str, Any] | None:
    with contextlib.suppress(FileNotFoundError), directory.steps.open("rb") as file:
        start = b'{"step": %d,' % step
        lines = (line for _, line in lines_backwards(file) if line.startswith(start))
        return next(map(parse_row, lines), None)
    return None


def _skips_in(metadata: Metadata) -> int:
    return int(metadata.get("callbacks", {}).get(state_key_of(Guard), {}).get("skips", 0))
