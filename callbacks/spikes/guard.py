"""Acting on a step whose loss or gradient norm spikes, or is not finite."""

from __future__ import annotations

import math
import time
from typing import Any, Callable, Mapping

from ..compat.optimizers import skips_overflows
from ..compat.version import keras
from ..core.errors import DivergedError
from ..core.executions import Execution, is_among
from ..core.messages import logger
from ..core.readings import Mean
from ..core.settings import RunSettings
from ..loop.data_position import DataPosition
from ..loop.loop import Loop
from ..loop.rollback import Rollback, Steps, TakenBack
from ..recording.optimizer_taps import GRADIENT_NORM
from ..recording.recorder import LEVERAGE
from ..storage.run_directory import RunDirectory
from .divergence import Divergence
from .growth import Grown, Growth
from .incidents import add_incident, batch_as_arrays, save_batch
from .rule import STEPS_BETWEEN_INCIDENTS, Baseline, Rule, Spike, WeightAllowance
from .skip_budget import STEPS_FOR_A_FINITE_SKIP, SkipBudget

_LINES_AT_ONCE, _SECONDS_FOR_A_LINE = 5, 60.0


class Guard:
    """Judges each step, and does what `on_spike` says. docs/spikes.md describes it all.

    With "warn", the guard sees the steps after the callbacks have. With "skip" and "stop", it sees
    them first, through a `Rollback`.

    Attributes:
        divergence: Ends the present call for a loss that is not finite, and is not skipped.
    """

    _state_key = "SpikeCallback"
    divergence: Divergence
    _baselines: dict[str, Baseline]

    def __init__(self, settings: RunSettings, directory: RunDirectory) -> None:
        self._action = settings.on_spike
        self._rule = Rule(settings.spike_factor, settings.spike_window)
        self._budget = SkipBudget(settings.spike_max_skips)
        self._directory = directory
        self._rollback: Rollback | None = None
        self._lines = _Lines()
        self._grown: dict[int, Grown | None] = {}  # For the latest execution's measured steps.
        self._forget_the_level()

    def begin(self, loop: Loop, data: DataPosition, save: Callable[[], None]) -> None:
        """Begin a call to `fit`. `save` saves the step before a spike, for the action "stop"."""
        self._loop, self._cluster, self._save = loop, loop.state.cluster, save
        self.divergence = Divergence(loop)
        self._verdict: str | None = None
        self._new_level: tuple[int, str] | None = None
        if loop.state.fit_number == 1:
            self._budget = SkipBudget(self._budget.most_tries)
        self._forget_the_level()  # Another call may have other data, or another loss.
        # The third part of a custom step's batch may be anything.
        is_stock = getattr(type(loop.model), "train_step", None) is keras.Model.train_step
        if self._action != "ignore" and (is_stock or loop.call.class_weight):
            loop.train_meter.extras.add(LEVERAGE)
        if self._action in ("skip", "stop") and data.why_unsupported is None:
            self._rollback = Rollback(loop, data, self._judge)
        elif self._action in ("skip", "stop"):
            self._say_it_cannot(data.why_unsupported)

    def check(self, execution: Execution) -> None:
        """Record an execution's spikes, and raise `DivergedError` if the run must not go on."""
        unobserved = self._loop.train_meter.why_unobserved
        self._grown = {}
        for at, stats in execution.layers.items():
            step = self._loop.progress.step - execution.steps + at + 1
            self._grown[step] = self._growth.greatest_in(stats)
            self._growth.note(stats)
        if self._rollback is not None and unobserved is not None:
            self._say_it_cannot(f"the model's steps cannot be recorded: {unobserved}")
        if self._action != "ignore" and (self._rollback is None or unobserved is not None):
            self._check_for_spikes(execution)
        self.divergence.check_loss(execution)

    def note_bad_weights(self, error: DivergedError) -> None:
        self.divergence.note_bad_weights(error)

    def end(self) -> None:
        rollback, self._rollback = self._rollback, None
        if rollback is not None:
            rollback.close()
        self._lines.close(self._directory.name)

    def get_state(self) -> dict[str, Any]:
        return {
            "baselines": {key: each.get_state() for key, each in self._baselines.items()},
            "leverages": list(self._allowance.recent),
            **self._budget.get_state(),
        }

    def set_state(self, state: Mapping[str, Any]) -> None:
        self._baselines = {}
        for key, each in state["baselines"].items():
            self._baseline(key).set_state(each)
        self._allowance.recent = list(state.get("leverages", ()))
        self._budget.set_state(state)

    def _forget_the_level(self) -> None:
        self._baselines = {}
        self._allowance = WeightAllowance(self._rule.window)
        self._growth = Growth()

    def _check_for_spikes(self, execution: Execution) -> None:
        values = {
            key: reading.per_step()
            for key, reading in execution.readings.items()
            if key == "loss" or key.startswith(GRADIENT_NORM)
        }
        # Where steps are not recorded, an execution's mean stands for its last step.
        count = len(next(iter(values.values()), ()))
        samples = execution.samples if count == execution.steps else None
        if samples and (leverages := self._loop.train_meter.optimizer_updates(LEVERAGE)):
            values[LEVERAGE] = Mean(*leverages).per_step()
        steps = Steps(self._loop.progress.step - count + 1, values, samples or [1.0] * count)
        for key, spike in self._spikes_in(steps):
            is_overflow = not math.isfinite(spike.value) and self.divergence.tolerates_overflows
            if not is_overflow and key == "loss" and not math.isfinite(spike.value):
                self._record(key, spike, steps, "stop")
                return  # The check that follows ends the run.
            if not is_overflow and self._action == "stop":
                self._record(key, spike, steps, "stop")
                error = DivergedError(steps.first + spike.at, _described(key, spike))
                self._cluster.raise_together(error)
            self._only_record(key, spike, steps)

    def _only_record(self, key: str, spike: Spike, steps: Steps) -> None:
        step, last = steps.first + spike.at, self._budget.last_spike
        if last is None or step - last > STEPS_BETWEEN_INCIDENTS:
            self._record(key, spike, steps, "warn")
        self._budget.last_spike = step

    def _baseline(self, key: str) -> Baseline:
        if key not in self._baselines:
            rule = self._rule.for_gradients() if is_among(key, [GRADIENT_NORM]) else self._rule
            self._baselines[key] = Baseline(rule)
        return self._baselines[key]

    def _spikes_in(self, steps: Steps) -> list[tuple[str, Spike]]:
        """Take the steps into the baselines, and return their spikes in order, the loss first."""
        found, factors = [], self._allowance.factors(steps.values.get(LEVERAGE, ()))
        for key, values in steps.values.items():
            is_norm = key.startswith(GRADIENT_NORM)
            if key == "loss" or is_norm:
                judged = [v and v / f for v, f in zip(values, factors)] if factors else values
                spikes = self._baseline(key).judge(judged, steps.samples)
                spikes = [each._replace(value=values[each.at] or 0.0) for each in spikes]
            else:  # Such as a GAN's losses, which may well jump.
                bad = (at for at, value in enumerate(values) if not math.isfinite(value or 0.0))
                spikes = [Spike(at, values[at] or 0.0, None) for at in bad if key != LEVERAGE]
            if spikes and is_norm and skips_overflows(self._loop.model):
                spikes = [spike for spike in spikes if math.isfinite(spike.value)]
            found += [(key, spike) for spike in spikes]
        return sorted(found, key=lambda pair: (pair[1].at, pair[0] != "loss")) if found else found

    def _judge(self, steps: Steps) -> None:
        """Act on the first spike that calls for it. Steps that are taken back are shown again."""
        before = self.get_state()
        if self._new_level is not None and self._new_level[0] < steps.first + len(steps.samples):
            steps = self._from_the_new_level(steps)
        spikes = self._spikes_in(steps)
        first = next((pair for pair in spikes if self._calls_for_action(pair[1])), None)
        if first is None:
            for key, spike in spikes:
                self._only_record(key, spike, steps)
            self._begin_any_new_level(steps)
            return
        self.set_state(before)
        (key, spike), budget = first, self._budget
        step, is_finite = steps.first + spike.at, math.isfinite(spike.value)
        if self._action == "stop" or self._verdict is not None:
            self._stop(key, spike, steps)
        elif budget.is_in_a_burst(step):
            self._find_the_cause(key, spike, step)
        elif is_finite and budget.is_used_up(step):
            budget.skips_finite_spikes = False
            self._say(
                f"by step {step:,}, over one step in {STEPS_FOR_A_FINITE_SKIP} has been a spike. "
                "That seems to be the nature of the data, so from here on a batch is left out "
                "only if its loss is not finite."
            )
            self._judge(steps)
        else:
            self._skip(key, spike, steps)

    def _calls_for_action(self, spike: Spike) -> bool:
        if math.isfinite(spike.value):
            return self._budget.skips_finite_spikes
        return self._action == "skip" or not self.divergence.tolerates_overflows

    def _skip(self, key: str, spike: Spike, steps: Steps) -> None:
        assert self._rollback is not None
        step, started = steps.first + spike.at, time.perf_counter()
        with self._loop.time_spent.on("rollbacks"):
            batch = self._batch_name(step), self._rollback.skip(step)
        self._budget.count_skip(step, math.isfinite(spike.value))
        self._record(key, spike, steps, "skip", batch, time.perf_counter() - started)

    def _stop(self, key: str, spike: Spike, steps: Steps) -> None:
        assert self._rollback is not None
        step, started = steps.first + spike.at, time.perf_counter()

        def stop() -> None:
            problem = _described(key, spike)
            if self._action == "stop":
                self._cluster.on_all(self._save)
                problem += f". The state of step {step - 1:,} is saved" * (step > 1)
            else:
                problem += f". Skipping {self._budget.most_tries} batches has not helped, "
                problem += str(self._verdict)
            self._record(key, spike, steps, "stop", batch, time.perf_counter() - started)
            self._cluster.raise_together(DivergedError(step, problem))

        batch = self._batch_name(step), self._rollback.stop_before(step, stop)

    def _find_the_cause(self, key: str, spike: Spike, step: int) -> None:
        """Tell other data from a damaged model, by a batch that the model has just done well on."""
        assert self._rollback is not None
        with self._loop.time_spent.on("rollbacks"):
            again = self._rollback.try_last_good_batch(step)
        value, limit = (again and again.values[key][0]) or 0.0, spike.limit
        if again is None:
            self._verdict = "and none has been good. Check the data, the loss and the first weights"
        elif not math.isfinite(value) or (limit and value > limit.expected + limit.rise / 2):
            self._verdict = (
                "and a batch that was good before now fails too. So the learning rate seems too "
                "high, and not the data bad"
            )
        elif not math.isfinite(spike.value):
            self._verdict = (
                "though a batch that was good before still is. So the data seems to be bad from "
                "here on, and not the learning rate too high"
            )
        else:
            self._new_level = step, _described(key, spike)
            self._budget.forgive_the_burst()

    def _from_the_new_level(self, steps: Steps) -> Steps:
        """Return the steps from the new level's first on, and begin the baselines anew there."""
        assert self._new_level is not None
        self._forget_the_level()
        at = max(self._new_level[0] - steps.first, 0)
        values = {key: each[at:] for key, each in steps.values.items()}
        return Steps(steps.first + at, values, steps.samples[at:])

    def _begin_any_new_level(self, steps: Steps) -> None:
        if self._new_level is not None and self._new_level[0] <= steps.first:
            (step, what), self._new_level = self._new_level, None
            self._say(
                f"at step {step:,}, {what}, and skipping has not helped. The model still does "
                "well on earlier data, so the data seems to have changed. Training goes on at "
                "the new level."
            )

    def _batch_name(self, step: int) -> str:
        number = self._budget.attempt_at(step)
        return f"step_{step:08d}{f'_{number}' * (number > 1)}.npz"

    def _say(self, line: str) -> None:
        self._loop.notices.warn(line, line)

    def _record(
        self,
        key: str,
        spike: Spike,
        steps: Steps,
        action: str,
        batch: tuple[str, TakenBack] | None = None,
        seconds: float = 0.0,
    ) -> None:
        step, losses = steps.first + spike.at, steps.values.get("loss")
        arrays = batch and batch_as_arrays(batch[1].parts, batch[1].place, self._cluster)

        grown = self._grown.get(step)
        if batch is not None and batch[1].layers is not None:
            grown = self._growth.greatest_in(batch[1].layers)

        def write() -> None:
            row = {
                "step": step,
                "key": key,
                "value": spike.value,
                "expected": spike.limit and spike.limit.expected,
                "action": action,
                "batch": batch and save_batch(self._directory, batch[0], arrays or {}),
                "loss": losses and losses[spike.at],
                "samples": round(steps.samples[spike.at]),
                "seconds": seconds,
                **({"layer": grown.layer, "layer_growth": grown.factor} if grown else {}),
            }
            add_incident(self._directory, row)
            # An error describes the spike, and one line has covered those that keep coming.
            if action == "skip" or (action == "warn" and self._budget.skips_finite_spikes):
                outcome = f" {grown}." if grown else ""
                outcome += f" Its batch is left out, and saved as {row['batch']}." if batch else ""
                self._lines.say(f"at step {step:,}, {_described(key, spike)}.{outcome}")

        if batch is not None:
            self._cluster.from_chief(write)
        elif self._cluster.is_chief:
            write()

    def _say_it_cannot(self, reason: str | None) -> None:
        instead = "only be warned of" if self._action == "skip" else "stop the run, with no save"
        message = f"on_spike cannot take a step back, because {reason}. A spike will {instead}."
        self._loop.notices.warn("on_spike", message)


class _Lines:
    """Gives a few warnings at once, and after that one a minute."""

    def __init__(self) -> None:
        self._credit, self._at, self._unsaid = float(_LINES_AT_ONCE), time.monotonic(), 0

    def say(self, line: str) -> None:
        now = time.monotonic()
        earned = (now - self._at) / _SECONDS_FOR_A_LINE
        self._credit, self._at = min(self._credit + earned, _LINES_AT_ONCE), now
        if self._credit < 1:
            self._unsaid += 1
            return
        more = f" Incidents since the last line: {self._unsaid:,} more." if self._unsaid else ""
        logger.warning("fitrig: %s%s", line, more)
        self._credit, self._unsaid = self._credit - 1, 0

    def close(self, run: str) -> None:
        if self._unsaid:
            logger.warning("fitrig: %s/incidents.jsonl has %d more, not shown.", run, self._unsaid)
        self._unsaid = 0


def _described(key: str, spike: Spike) -> str:
    name = "the loss" if key == "loss" else key
    expected = f", where about {spike.limit.expected:.4g} was expected" if spike.limit else ""
    return f"{name} is {spike.value:.4g}{expected}"
