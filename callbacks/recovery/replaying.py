"""Bringing a model to just before one of a run's steps, and writing nothing into the run."""

from __future__ import annotations

import collections
import contextlib
from pathlib import Path
from typing import Any, Callable, NamedTuple

from ..backends.copies import Copier
from ..backends.saved_state import SavedState
from ..base import Callback
from ..checkpoint.callback_states import state_key_of
from ..checkpoint.choice import resume_points, resumes_exactly
from ..checkpoint.format import DamagedCheckpointError, step_in_name, verify
from ..checkpoint.restorer import Restorer
from ..checkpoint.restoring import decoded
from ..compat.optimizers import has_been_used
from ..core.errors import BadInputError
from ..core.executions import Execution, Logs
from ..core.messages import logger
from ..session.data_position import DataPosition
from ..session.rollback import Rollback, Steps
from ..storage.json_files import lines_backwards, parse_row
from ..storage.run_directory import RunDirectory
from .incidents import batch_as_arrays, read_incidents
from .spikes import SpikeCallback


class Reached(NamedTuple):
    """The step that was asked for. The model is as it was just before.

    Attributes:
        batch: Its batch, as the train step takes it.
        arrays: The same as NumPy arrays by name, with any `indices`.
        loss: The loss that it gives now.
        logged_loss: The loss that the run has recorded for it, if any.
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


class ReplayCallback(Callback):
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
        self.checkpoint, self._metadata = _checkpoint_before(directory, step, len(skips))
        self._skips = collections.Counter(skips[_skips_in(self._metadata) :])
        self._directory, self._step, self._explain = directory, step, explain
        self._before: SavedState | None = None
        self._explanation: Any = None

    @property
    def is_of_own_loop(self) -> bool:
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

    def begin(self) -> None:
        session = self.session
        if not session.training:
            return
        data = self._data = DataPosition(session)
        session.at_close(lambda error: data.close())
        if data.why_unsupported is not None:
            raise BadInputError(f"A step cannot be replayed, because {data.why_unsupported}.")
        session.restart_progress()
        self._rollback = Rollback(session, data, self._screen)
        self._restorer = Restorer(session, data, lambda text: logger.warning("fitrig: %s", text))
        session.after_hook(self._restore)

    def before_training(self) -> None:
        self._restorer.before_training()

    def after_execution(self, execution: Execution, logs: Logs) -> None:
        self._data.after_execution()
        if reason := self.session.train_meter.why_unobserved:
            raise BadInputError(f"A step of this model cannot be replayed, because {reason}.")

    def after_epoch(self, logs: Logs) -> None:
        self._data.after_epoch()
        if not self.session.train_meter.steps_in_epoch + self.session.skipped_in_epoch:
            raise self._ended_early()

    def _restore(self) -> None:
        if self.checkpoint is not None:
            metadata = decoded(self.checkpoint, self._metadata)
            self._restorer.restore(self.checkpoint, metadata, {}, lambda *_: None, lambda: None)
        elif has_been_used(self.session.model.optimizer):
            raise BadInputError(
                f"{self._directory.name} has no checkpoint before step {self._step:,}, so the "
                "replay begins at the first step. This model has been trained already. Build it "
                "anew, with the seed that the run had."
            )

    def _screen(self, steps: Steps) -> None:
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
            before = SavedState(self.session.model, Copier())
            arrays = batch_as_arrays(taken.parts, taken.place, self.session.cluster)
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
            f"Training ended at step {self.session.progress.step:,}, before step {self._step:,}. "
            "Give replay the data and the arguments that `fit` had. A generator must be a new one."
        )


def _logged_row(directory: RunDirectory, step: int) -> dict[str, Any] | None:
    with contextlib.suppress(FileNotFoundError), directory.steps.open("rb") as file:
        start = b'{"step": %d,' % step
        lines = (line for _, line in lines_backwards(file) if line.startswith(start))
        return next(map(parse_row, lines), None)
    return None


def _checkpoint_before(directory: RunDirectory, step: int, skips: int) -> tuple[Path | None, Logs]:
    """Return the newest one that is whole, and at which the step's batch was yet to be read."""
    for path in reversed(resume_points(directory)):
        with contextlib.suppress(DamagedCheckpointError):
            whole = verify(directory.fetch(path)) if (step_in_name(path) or 0) < step else None
            metadata = whole.metadata if whole else {"resumable": False}
            if metadata["resumable"] and resumes_exactly(metadata) and _skips_in(metadata) <= skips:
                return path, metadata
    return None, {}


def _skips_in(metadata: Logs) -> int:
    return int(metadata.get("callbacks", {}).get(state_key_of(SpikeCallback), {}).get("skips", 0))
