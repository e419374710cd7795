"""Finds out what each execution really did. Keras's batch index and logs do not say."""

from __future__ import annotations

import time
from typing import Any, Callable, ContextManager, Iterator, Mapping, Sequence

from ..backends import device
from ..compat import metrics
from ..compat.patches import Patches
from ..compat.version import keras, steps_per_execution
from ..core.executions import Execution, Logs
from ..core.layer_stats import LayerStats
from ..core.progress import Progress
from ..core.readings import Mean, Reading
from .calls import Call, Fetched, fetch
from .layer_norms import by_layer
from .probes import Probe, Unobservable, function_name
from .recorder import OPTIMIZER_PREFIX, SAMPLES, Table
from .taps import LayerTap


class Meter:
    """Measures the executions of one call to `fit` or `evaluate`.

    The model carries the recording function only from an execution's begin hook until Keras calls
    it, so nothing is attached while callbacks run, or after an exception.

    Attributes:
        probe: What records the steps; None where they cannot be recorded.
        why_unobserved: Why the steps cannot be recorded.
        extras: What to record beside the metrics and the learning rate.
        steps_per_execution: What the model was compiled with.
        steps_reported: Steps that have been reported, in all.
        steps_in_epoch: Steps that have been reported since Keras's epoch began.
        steps_run: Steps that have been sent to the device, in all.
        steps_held: How many of those have yet to be reported.
        executions_run: In how many executions they were sent.
        batches_skipped: Batches that were read, and are no steps because they were taken back.
        waits: Whether to fetch an execution's values as soon as it has been sent. If not, the owner
            uses `take_call` and, before the end hook, `present`.
        before_next_call: If set, it is called once with the train function's arguments.
        around_call: If set, it is given the probe and those arguments, and makes each call.
        on_compile: Called before a compilation that the back end announces.
        while_tracing: Each returns a context for the moments in which the step is being traced.
        arguments: The train function's arguments, while a call to that function is under way.
        layer_steps: Is given two steps, and returns those after the first and up to the second
            whose layers are to be measured.
        is_profiled: Whether a profiler is slowing the steps.
        samples_per_step: The size of every step, where that is known without recording it.
    """

    def __init__(
        self,
        model: Any,
        training: bool,
        capacity: int,
        progress: Progress,
        on_error: Callable[[BaseException], None],
    ) -> None:
        self.probe: Probe | None = None
        self.why_unobserved: str | None = None
        self.extras: set[str | LayerTap] = set()
        self.samples_per_step: float | None = None
        self.steps_per_execution = steps_per_execution(model)
        self._model = model
        self._training = training
        self._capacity = capacity
        self._on_error = on_error
        self._name = function_name(training)
        self._original: Any = self
        self._patches = Patches()
        self._running_means = RunningMeans(model)
        self._table: Table = {}
        self._unread = False
        self._call: Call | None = None
        self._fetched: Fetched | None = None
        self._read_seconds: float | None = None
        self._first = True
        self.steps_in_epoch = self.steps_run = self.steps_held = self.executions_run = 0
        self.batches_skipped = self.steps_reported = 0
        self.waits = self._records = True
        self.around_call: Callable[[Probe, tuple[Any, ...]], Any] | None = None
        self._last_was_taken_back = False
        self.before_next_call: Callable[..., None] | None = None
        self.on_compile: Callable[[], None] | None = None
        self.while_tracing: list[Callable[[], ContextManager[None]]] = []
        self.arguments: tuple[Any, ...] | None = None
        self.layer_steps: Callable[[int, int], Sequence[int]] | None = None
        self.is_profiled = False
        self._progress = progress
        self._expected_steps: int | None = None
        self._since: float | None = None

    @property
    def since(self) -> float:
        """When the last execution that was reported ended, or else its epoch began."""
        assert self._since is not None
        return self._since

    @property
    def seconds_reading(self) -> float:
        """How long the train function has spent reading batches in Python, if that is timed."""
        return 0.0 if self.probe is None else self.probe.input_timer.seconds_reading

    @property
    def is_compiling(self) -> bool:
        return self.probe is not None and self.probe.is_compiling

    def do_not_record(self, reason: str) -> None:
        self._records, self.why_unobserved = False, reason

    def begin_epoch(self, expected_steps: int | None, steps_done: int = 0) -> None:
        self._running_means.begin_epoch()
        self.steps_in_epoch = steps_done
        self._expected_steps = expected_steps
        self._since = None
        if self.probe is not None:
            self.probe.recorder.clear()

    def begin_execution(self, read_seconds: float | None = None) -> None:
        """Get ready to record. `read_seconds` is how long the loop took to get the batches."""
        is_first = self._since is None
        if is_first:
            self._since = time.perf_counter()
        self._read_seconds = None if is_first else read_seconds
        self._patches.undo()
        original = getattr(self._model, self._name, None)
        # The first time, or a callback has compiled again.
        if original is not self._original and self._records:
            self._original = original
            self._find_probe()
        if self.probe is not None:
            self._patches.set(self._model, self._name, self._run)

    def take_call(self) -> Call | None:
        """Return the execution that has just been sent, if it was recorded."""
        self._patches.undo()
        call, self._call = self._call or self._note_call(), None
        return call

    def present(self, fetched: Fetched) -> None:
        """Have the next end hook report these fetched values."""
        self._fetched = fetched

    def end_execution(self, batch: int, logs: Logs) -> Execution:
        """Return the execution that has just ended, with readings for the keys of its logs."""
        fetched = self._take_fetched()
        if fetched is not None:
            return self._finish(fetched.execution, logs, fetched.ended_at)
        if self.probe is not None and self.why_unobserved is None:
            self.why_unobserved = "its train function does not call `train_step`"
        # Keras 3 reports a short last execution as if it were whole.
        end = min(batch + 1, self._expected_steps or batch + 1)
        execution = Execution(max(end - self.steps_in_epoch, 1))
        execution.compiled, execution.input_seconds = self._first, self._read_seconds
        if self.samples_per_step:
            execution.samples = [self.samples_per_step] * execution.steps
        self._count(execution.steps)
        return self._finish(execution, logs)

    def unreported(self, logs: Logs) -> Execution | None:
        """Return the steps that ran with no end hook, as when data runs out on Keras 2.6."""
        fetched = self._take_fetched()
        return fetched and self._finish(fetched.execution, logs, fill_logs=True)

    def leave_out(self, seconds: float) -> None:
        """Do not count some time that has just passed as time spent training."""
        if self._since is not None:
            self._since += seconds

    def optimizer_column(self, key: str) -> list[float] | None:
        """Return what each step of the last execution recorded of the optimizer, if anything."""
        return self._table.get((OPTIMIZER_PREFIX + key, "value"))

    def optimizer_updates(self, key: str) -> tuple[list[float], list[float]] | None:
        """Return, for each step, the total of a key over its updates, and their number."""
        totals = self._table.get((OPTIMIZER_PREFIX + key, "total"))
        return None if totals is None else (totals, self._table[OPTIMIZER_PREFIX + key, "count"])

    def last_batch(self) -> Any:
        """Return the tensors of the latest step's batch, if `extras` asks for them."""
        if self._last_was_taken_back:
            return None
        return self.probe and self.probe.last_batch and self.probe.last_batch.get()

    def take_back(self, steps: int, batches_skipped: int) -> None:
        """Do not count the last steps that were sent. They have not been reported."""
        self.steps_run -= steps
        self.steps_held -= steps
        self.batches_skipped += batches_skipped
        self._last_was_taken_back = True

    def choose_layer_steps(self, steps_done: int) -> None:
        """Have the probe's next call, which follows this step, measure the steps that are due."""
        if self.layer_steps is not None:
            due = self.layer_steps(steps_done, steps_done + self._capacity)
            self.measure_layers_at([step - steps_done - 1 for step in due])

    def measure_layers_at(self, places: Sequence[int]) -> None:
        """Have the probe's next call measure the layers at these of its steps, from 0."""
        if self.probe is not None and self.probe.recorder.layers is not None:
            self.probe.recorder.layers.due = places

    def layers_in(self, calls: Sequence[Call]) -> dict[int, LayerStats]:
        """Return what some calls in a row have measured, by the step's place among theirs."""
        found, first = {}, 0
        for call in calls:
            if call.recorded.squares:
                measured = by_layer(self._model, call.recorded.squares)
                found.update({first + at: stats for at, stats in measured.items() if stats.names})
            first += call.recorded.steps
        return found

    def get_state(self) -> dict[str, Any]:
        """Return the running means, which a resume inside an epoch needs."""
        return self._running_means.get_state()

    def set_state(self, state: Mapping[str, Any]) -> None:
        self._running_means.set_state(state)

    def _find_probe(self) -> None:
        try:
            extras = frozenset(self.extras)
            self.probe = Probe.of(self._model, self._training, self._capacity, extras)
        except Unobservable as reason:
            self.probe, self.why_unobserved = None, str(reason)
        else:
            self.why_unobserved = None
            self.probe.recorder.clear()

    def _run(self, *args: Any, **kwargs: Any) -> Any:
        self._patches.undo()
        assert self.probe is not None
        self._unread, self.probe.on_compile = True, self.on_compile
        self._last_was_taken_back, self.probe.while_tracing = False, self.while_tracing
        try:
            if self.before_next_call is not None:
                prepare, self.before_next_call = self.before_next_call, None
                prepare(*args)
            if self.layer_steps is not None:
                self.choose_layer_steps(self._progress.step + self.steps_held)
            around, self.arguments = self.around_call, args
            result = self.probe(*args, **kwargs) if around is None else around(self.probe, args)
            self.arguments = None
            self._call = self._note_call()
            if self.waits:  # In the end hook, the wait would count as time spent in callbacks.
                self._fetched = self._fetch_call()
        except device.end_of_data:
            raise
        except BaseException as error:
            self._on_error(error)
            raise
        finally:
            self.probe.on_compile = self.arguments = None
            self.probe.while_tracing = ()
        return result

    def _note_call(self) -> Call | None:
        probe = self.probe
        if not self._unread or probe is None:
            return None
        self._unread = False
        call, input_seconds = Call(probe.recorder.take()), probe.input_timer.take()
        call.compiled, call.tracing_seconds = probe.compiled, probe.tracing_seconds
        call.input_seconds = self._read_seconds if input_seconds is None else input_seconds
        self._count(call.recorded.steps)
        return call if call.recorded.steps else None

    def _count(self, steps: int) -> None:
        self.executions_run += 1
        self.steps_run += steps
        self.steps_held += steps

    def _fetch_call(self) -> Fetched | None:
        call = self.take_call()
        return None if call is None else fetch(call)

    def _take_fetched(self) -> Fetched | None:
        fetched, self._fetched = self._fetched or self._fetch_call(), None
        self._table = {} if fetched is None else fetched.table
        if fetched is not None and self.layer_steps is not None:
            fetched.execution.layers = self.layers_in(fetched.calls)
        return fetched

    def _finish(
        self,
        execution: Execution,
        logs: Logs,
        ended_at: float | None = None,
        fill_logs: bool = False,
    ) -> Execution:
        now = time.perf_counter() if ended_at is None else ended_at
        execution.seconds = 0.0 if self._since is None else now - self._since
        self._since = now
        self._first, execution.profiled = False, self.is_profiled
        self.steps_in_epoch += execution.steps
        self.steps_reported += execution.steps
        self.steps_held -= execution.steps
        if not self._training:
            return execution
        for key, reading in readings_in(self._table, self._model):
            if key in logs or fill_logs:
                execution.publish(logs, key, reading, shown=logs.get(key))
        self._running_means.fill_in(execution, logs)
        return execution


def readings_in(table: Table, model: Any) -> Iterator[tuple[str, Reading]]:
    """Yield a reading for each key of the logs that the steps have recorded."""
    for (key, part), values in table.items():
        if part == "count" or key.startswith(OPTIMIZER_PREFIX):
            continue
        if part == "total":
            yield key, Mean(values, table[key, "count"])
        elif part == "own":
            yield key, Mean.of(values, table[SAMPLES])
        elif device.replicas(model) == 1:  # A mean of the replicas' AUCs is not the AUC.
            yield key, Reading(values)


class RunningMeans:
    """Works out each execution's own means from Keras's running means of the epoch.

    Keras's means are float32, so this loses digits as an epoch grows long.
    """

    def __init__(self, model: Any) -> None:
        self._model = model
        self._is_mean: dict[str, bool] = {}
        self.begin_epoch()

    def begin_epoch(self) -> None:
        self._weight = 0.0
        self._before: Logs = {}
        self._appeared_at: dict[str, float] = {}

    def get_state(self) -> dict[str, Any]:
        means = {key: value for key, value in self._before.items() if isinstance(value, float)}
        return {"weight": self._weight, "means": means, "appeared_at": dict(self._appeared_at)}

    def set_state(self, state: Mapping[str, Any]) -> None:
        self._weight, self._before = state["weight"], dict(state["means"])
        self._appeared_at = dict(state["appeared_at"])

    def fill_in(self, execution: Execution, logs: Logs) -> None:
        """Give a reading to each mean in the logs that has none."""
        weight = sum(execution.samples) if execution.samples else execution.steps
        for key, value in logs.items():
            # A key that appears late has been averaged since it appeared.
            earlier = self._weight - self._appeared_at.setdefault(key, self._weight)
            if key not in execution.readings and isinstance(value, float) and self._means(key):
                total = value * (earlier + weight) - self._before.get(key, 0.0) * earlier
                execution.publish(logs, key, Mean([total], [weight]), shown=value)
        self._weight += weight
        self._before = dict(logs)

    def _means(self, key: str) -> bool:
        if key not in self._is_mean:
            if isinstance(self._model, keras.Model):
                metric = metrics.metric_named(key, metrics.all_metrics(self._model))
                self._is_mean[key] = metric is not None and metrics.is_mean(metric)
            else:
                self._is_mean[key] = key.endswith(("loss", "accuracy"))
        return self._is_mean[key]
