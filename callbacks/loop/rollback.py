"""Taking a step back, before any callback has heard of it.

The model's state is copied about once a second, and the batches since then are kept. To take a step
back, the state is restored and the batches are trained on again without it. So the input is never
read twice, and no log has to be changed.
"""

from __future__ import annotations

import functools
import itertools
import math
import time
from typing import Any, Callable, NamedTuple, Sequence

from ..backends.copies import Copier
from ..backends.saved_state import SavedState
from ..compat import super_batches
from ..compat.inputs.passes import DrawWatch
from ..compat.layers import all_layers
from ..compat.random_state import States, host_generators, restore, states_of
from ..compat.resuming import trace_step
from ..compat.version import BACKEND
from ..core.layer_stats import LayerStats
from ..core.readings import Mean
from ..recording.calls import Call, Fetched, fetch
from ..recording.meter import readings_in
from ..recording.optimizer_taps import GRADIENT_NORM
from ..recording.probes import Probe
from ..recording.recorder import LEVERAGE, OPTIMIZER_PREFIX
from ..recording.tapes import SUPER_BATCHES, TAPE, Tape
from .data_position import DataPosition
from .loop import Loop
from .run_ahead import Redone

# A larger state is copied less often, so that copying takes about 1% of the time.
_LEAST_SECONDS_BETWEEN_COPIES = 1.0
_BYTES_COPIED_A_SECOND = 50e6
_MOST_BYTES_OF_BATCHES = 2**28
_JUDGED_BESIDE_THE_LOSSES = OPTIMIZER_PREFIX + GRADIENT_NORM, OPTIMIZER_PREFIX + LEVERAGE


class Steps(NamedTuple):
    """Steps that have run, over all workers.

    Attributes:
        first: The number of the first.
        values: Each step's value for each loss, each gradient norm and any `LEVERAGE`; None where
            the step has none.
        samples: The size of each step's batch.
    """

    first: int
    values: dict[str, Sequence[float | None]]
    samples: Sequence[float]


class TakenBack(NamedTuple):
    """The batch of a step that has been taken back.

    Attributes:
        batch: As the train function was given it.
        parts: This worker's parts of it, as NumPy arrays.
        place: Where it came from, such as `indices`, as far as the input tells.
        layers: Its step's statistics by layer, if the run records any.
    """

    batch: Any
    parts: list[Any]
    place: dict[str, Any]
    layers: LayerStats | None


class _Kept:
    """An execution since the last copy. `random` has the generators that its steps drew from."""

    __slots__ = ("batches", "random", "start")

    def __init__(self, start: int, random: States, batches: Sequence[Any] | None = None) -> None:
        self.start, self.random, self.batches = start, random, batches


class Rollback:
    """Shows the steps to a judge, who may call `skip` or `stop_before`.

    Every worker must decide alike, since the steps that are run again need them all.

    Args:
        loop: A call to `fit`, whose first step is still to come.
        data: Its place in the data.
        judge: Is given the steps before they are reported. After taking one back it is given the
            same first step again.
    """

    def __init__(self, loop: Loop, data: DataPosition, judge: Callable[[Steps], None]) -> None:
        self._loop, self._data, self._judge = loop, data, judge
        self._meter = meter = loop.train_meter
        self._copier = Copier()
        self._saved: SavedState | None = None
        self._saved_at = 0
        self._kept: list[_Kept] = []
        self._last_good: Sequence[Any] = ()
        self._probe: Probe | None = None
        self._is_due, self._is_disturbed = True, False
        self._steps_between_copies = 1.0
        self._batch_bytes = 0
        self._unreported: Callable[[], list[Call]] = list
        self._redone: Redone | None = None
        # On PyTorch, dropout and the input may draw from the same generators.
        self._generators = host_generators() if BACKEND == "torch" else {}
        self._draws = DrawWatch(self._generators)
        is_grouped = super_batches.are_used(meter.steps_per_execution) and not loop.pacer
        meter.extras |= {TAPE, SUPER_BATCHES} if is_grouped else {TAPE}
        meter.around_call = self._call
        loop.rules.judge = self
        data.allow_taking_back()

    def skip(self, step: int) -> TakenBack:
        """Go back to before a step, and on with the batches that followed its own."""
        return self._redo(step, None)

    def stop_before(self, step: int, then: Callable[[], None]) -> TakenBack:
        """Go back to before a step, and call `then` once the callbacks are there. It must raise."""
        return self._redo(step, then)

    def try_last_good_batch(self, step: int) -> Steps | None:
        """Return what the last good batch gives in a step's place, and then train the steps again.

        Nothing is left out, and the judge is given the same steps once more.
        """
        started, calls = time.perf_counter(), self._unreported()
        kept, tried = self._back_to_last_report(len(calls)), None
        batches = [batch for each in kept for batch in each.batches or ()]
        before = batches[: step - self._loop.progress.step - 1]
        if good := before or self._last_good:
            tried = self._steps_of(fetch(self._try(before, good[-1])), [])[0]
        self._train_again(calls, kept, batches, math.inf, started)
        return tried

    def begin_epoch(self) -> None:
        self._is_due = True

    def can_wait(self, step: int) -> bool:
        """Return whether the execution that ends at a step may be reported later."""
        since = step - (self._loop.progress.step if self._is_due else self._saved_at)
        is_in_time = since < self._steps_between_copies and not self._is_disturbed
        return is_in_time and not self._data.ends_pass(step - self._sent)

    def check(self, fetched: Fetched, unreported: Callable[[], list[Call]]) -> Redone | None:
        """Have some steps judged. Return what takes the place of the unreported calls, if any."""
        loop, execution = self._loop, fetched.execution
        # Callbacks that cannot wait may change the model, which running steps again would not.
        is_due = execution.steps == self._meter.steps_held and (
            self._sent - self._saved_at >= self._steps_between_copies
            or loop.rules.may_change_model_at(self._sent)
        )
        steps, (votes, between) = self._steps_of(fetched, [is_due, self._steps_to_keep(fetched)])
        self._steps_between_copies = between / loop.state.cluster.size
        self._unreported, self._redone = unreported, None
        if steps is not None:
            self._judge(steps)
        self._is_due |= bool(votes)
        return self._redone

    @property
    def _sent(self) -> int:
        """The number of the last step that has been sent to the device."""
        return self._loop.progress.step + self._meter.steps_held

    @property
    def _tape(self) -> Tape:
        assert self._probe is not None
        assert self._probe.tape is not None
        return self._probe.tape

    def _call(self, probe: Probe, arguments: tuple[Any, ...]) -> Any:
        if self._is_due and not self._meter.steps_held:
            self._begin_again(probe, arguments)
        self._kept.append(kept := _Kept(self._sent, {}))
        train = functools.partial(probe, *self._tape.recording(arguments))
        if BACKEND != "torch":
            return train()
        self._data.note_end_of_data()
        return self._noting_draws(kept, train)

    def _noting_draws(self, kept: _Kept, train: Callable[[], Any]) -> Any:
        self._draws.before_call()
        result = train()
        kept.random, disturbed = self._draws.after_call()
        self._is_disturbed = bool(disturbed)
        return result

    def _begin_again(self, probe: Probe, arguments: tuple[Any, ...]) -> None:
        model = self._loop.model
        if self._probe is not None:
            self._last_good = self._tape.clear() or self._last_good
        elif BACKEND == "tensorflow" and not all(layer.built for layer in all_layers(model)):
            trace_step(model, arguments[0])  # The first step would draw the weights.
        self._probe = probe
        if self._last_good and not self._batch_bytes:
            self._batch_bytes = self._tape.bytes_of(self._last_good[-1])
        self._copy_state(arguments[0] if BACKEND == "jax" else None)
        self._kept, self._is_due = [], False

    def _copy_state(self, jax_state: Any = None) -> None:
        self._saved = None  # Let go of the old one first.
        self._saved = SavedState(self._loop.model, self._copier, jax_state)
        self._saved_at = self._loop.progress.step

    def _steps_to_keep(self, fetched: Fetched) -> float:
        """Return after how many steps the next copy should be made."""
        if fetched.execution.compiled or self._saved is None or fetched.ended_at is None:
            return self._steps_between_copies
        seconds = max(_LEAST_SECONDS_BETWEEN_COPIES, self._saved.bytes / _BYTES_COPIED_A_SECOND)
        a_step = max(fetched.ended_at - self._meter.since, 1e-6) / fetched.execution.steps
        return min(seconds / a_step, _MOST_BYTES_OF_BATCHES / max(self._batch_bytes, 1))

    def _steps_of(self, fetched: Fetched, more: list[float]) -> tuple[Steps | None, list[float]]:
        """Return the steps, if they were recorded, and the workers' sums of some more numbers."""
        loop, table, count = self._loop, fetched.table, fetched.execution.steps
        means = {
            key: reading
            for key, reading in readings_in(table, loop.model)
            if key.endswith("loss") and isinstance(reading, Mean)
        }
        for (key, part), totals in table.items():
            if part == "total" and key.startswith(_JUDGED_BESIDE_THE_LOSSES):
                means[key[len(OPTIMIZER_PREFIX) :]] = Mean(totals, table[key, "count"])
        samples = fetched.execution.samples or ()
        if loop.state.cluster.size > 1:
            columns = [
                samples,
                *(c for mean in means.values() for c in (mean.values, mean.weights)),
            ]
            sums = iter(loop.state.cluster.sum([*itertools.chain(*columns), *more]).tolist())
            summed, *rest = (list(itertools.islice(sums, len(column))) for column in columns)
            samples = samples if loop.state.cluster.counts_all_samples else summed
            means, more = dict(zip(means, map(Mean, rest[::2], rest[1::2]))), list(sums)
        values = {key: mean.per_step() for key, mean in means.items()}
        is_recorded = len(samples) == count
        return Steps(loop.progress.step + 1, values, samples) if is_recorded else None, more

    def _redo(self, step: int, then: Callable[[], None] | None) -> TakenBack:
        loop, started, calls = self._loop, time.perf_counter(), self._unreported()
        kept, at = self._back_to_last_report(len(calls)), step - loop.progress.step - 1
        batches = [batch for each in kept for batch in each.batches or ()]
        bad, place = batches.pop(at), self._data.place_of(self._meter.steps_held - at)
        self._last_good, layers = batches[:at] or self._last_good, None
        if self._meter.layer_steps is not None:
            layers = self._meter.layers_in([self._try(batches[:at], bad)]).get(0)
        if then is None:
            batches += self._data.replace_batch(self._tape.read_one)
            loop.state.count_skip(step)
        else:
            del batches[at:]
            self._data.give_back(self._meter.steps_held - at)
        self._meter.take_back(self._meter.steps_held - len(batches), int(then is None))
        self._train_again(calls, kept, batches, step, started, then)
        return TakenBack(bad, self._tape.on_host(bad), place, layers)

    def _try(self, before: Sequence[Any], batch: Any) -> Call:
        """Train on some batches and then on one more, which is measured. Take them all back."""
        saved, drawn = SavedState(self._loop.model, self._copier), states_of(self._generators)
        for each in before:
            self._run([each])
        self._meter.measure_layers_at([0])
        call = self._run([batch])
        saved.restore()
        restore(self._generators, drawn)
        return call

    def _train_again(
        self,
        calls: list[Call],
        kept: list[_Kept],
        batches: list[Any],
        first_other_step: float,
        started: float,
        then: Callable[[], None] | None = None,
    ) -> None:
        """Fill the unreported calls with these batches, which differ from some step on."""
        loop = self._loop
        loop.tell_members("forget_steps")
        redone, logs, rest = [], loop.state.last_logs, iter(batches)
        for call, each in zip(calls, kept):
            each.batches = list(itertools.islice(rest, call.recorded.steps))
            restore(self._generators, each.random if each.start < first_other_step else {})
            if each.batches:
                self._meter.choose_layer_steps(each.start)
                again = self._noting_draws(each, functools.partial(self._run, each.batches))
                call.recorded, logs = again.recorded, again.logs
                redone.append(call)
            _replace(call.logs, logs)
        self._kept = kept[: len(redone)]
        self._redone = Redone(redone, time.perf_counter() - started, then)

    def _back_to_last_report(self, unreported: int) -> list[_Kept]:
        """Bring the model to the callbacks' step, and return the executions that followed it."""
        ends = [*(each.start for each in self._kept[1:]), self._sent]
        spans = [
            (each, end - each.start) for each, end in zip(self._kept, ends) if end > each.start
        ]
        on_tape = [(each, length) for each, length in spans if each.batches is None]
        for (each, _), batches in zip(on_tape, self._tape.take([n for _, n in on_tape])):
            each.batches = batches
        kept = [each for each, _ in spans]
        assert self._saved is not None
        self._saved.restore()
        for each in kept[:-unreported]:
            restore(self._generators, each.random)
            self._last_good = each.batches or ()
            self._run(self._last_good)
        if len(kept) > unreported:
            self._copy_state()
        return kept[-unreported:]

    def _run(self, batches: Sequence[Any]) -> Call:
        probe, pacer = self._probe, self._loop.pacer
        assert probe is not None
        train = functools.partial(self._tape.run, probe, batches)
        logs = train() if pacer is None else pacer.with_steps(len(batches), train)
        probe.input_timer.take()
        call = Call(probe.recorder.take())
        call.logs = logs
        return call

    def close(self) -> None:
        if self._probe is not None:
            self._tape.close()
        self._saved, self._kept, self._last_good, self._unreported = None, [], (), list


def _replace(logs: Any, new: Any) -> None:
    """Change logs in place. Keras's loop holds those of the last execution, to end the epoch."""
    if isinstance(logs, dict) and isinstance(new, dict):
        logs.update({key: new[key] for key in logs.keys() & new.keys()})
