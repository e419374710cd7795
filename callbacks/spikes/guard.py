"""Acting on a step whose loss or gradient norm spikes, or is not finite."""

from __future__ import annotations

import math
import time
from typing import Any, Callable, Mapping

from ..compat.optimizers import all_optimizers, scales_loss, torch_optimizers
from ..core.errors import DivergedError
from ..core.executions import Execution, is_among
from ..core.messages import logger
from ..core.settings import RunSettings
from ..loop.data_position import DataPosition
from ..loop.loop import Loop
from ..loop.rollback import Rollback, Steps, TakenBack
from ..recording.optimizer_taps import GRADIENT_NORM
from ..storage.run_directory import RunDirectory
from .incidents import add_incident, batch_as_arrays, save_batch
from .rule import STEPS_BETWEEN_INCIDENTS, Baseline, Rule, Spike

_GOOD_STEPS_FOR_A_SKIP = 4
_LINES_AT_ONCE, _SECONDS_FOR_A_LINE = 5, 60.0


class Guard:
    """Judges each step, and does what `on_spike` says. docs/spikes.md describes it all.

    With "warn", the guard sees the steps after the callbacks have. With "skip" and "stop", it sees
    them first, through a `Rollback`. A loss that is not finite, and is not skipped, ends the run.
    That is the loss before any scaling, so gradients that overflow under loss scaling do not count.
    """

    _state_key = "SpikeCallback"

    def __init__(self, settings: RunSettings, directory: RunDirectory) -> None:
        self._action = settings.on_spike
        self._rule = Rule(settings.spike_factor, settings.spike_window)
        self._most_tries = settings.spike_max_skips
        self._directory = directory
        self._rollback: Rollback | None = None
        self._lines = _Lines()
        self._begin_run()

    def _begin_run(self) -> None:
        self._baselines: dict[str, Baseline] = {}
        self._last_spike: int | None = None
        self._tries = 0.0
        self._skips = self._skips_of_last_step = 0

    def begin(self, loop: Loop, data: DataPosition, save: Callable[[], None]) -> None:
        """Begin a call to `fit`. `save` saves the step before a spike, for the action "stop"."""
        self._loop, self._cluster, self._save = loop, loop.state.cluster, save
        if loop.state.fit_number == 1:
            self._begin_run()
        self._baselines = {}  # Another call may have other data, or another loss.
        if self._action in ("skip", "stop") and data.why_unsupported is None:
            self._rollback = Rollback(loop, data, self._judge)
        elif self._action in ("skip", "stop"):
            self._say_it_cannot(data.why_unsupported)

    def check(self, execution: Execution) -> None:
        """Record an execution's spikes, and raise `DivergedError` if the run must not go on."""
        unobserved = self._loop.train_meter.why_unobserved
        if self._rollback is not None and unobserved is not None:
            self._say_it_cannot(f"the model's steps cannot be recorded: {unobserved}")
        if self._action != "ignore" and (self._rollback is None or unobserved is not None):
            self._check_for_spikes(execution)
        self._check_that_the_loss_is_finite(execution)

    def end(self) -> None:
        rollback, self._rollback = self._rollback, None
        if rollback is not None:
            rollback.close()
        self._lines.close(self._directory.name)

    def get_state(self) -> dict[str, Any]:
        return {
            "baselines": {key: each.get_state() for key, each in self._baselines.items()},
            "last_spike": self._last_spike,
            "tries": self._tries,
            "skips": self._skips,
            "skips_of_last_step": self._skips_of_last_step,
        }

    def set_state(self, state: Mapping[str, Any]) -> None:
        self._baselines = {}
        for key, each in state["baselines"].items():
            self._baseline(key).set_state(each)
        self._last_spike, self._tries = state["last_spike"], state["tries"]
        self._skips, self._skips_of_last_step = state["skips"], state["skips_of_last_step"]

    def _check_for_spikes(self, execution: Execution) -> None:
        values = {
            key: reading.per_step()
            for key, reading in execution.readings.items()
            if key == "loss" or key.startswith(GRADIENT_NORM)
        }
        # Where steps are not recorded, an execution's mean stands for its last step.
        count = len(next(iter(values.values()), ()))
        samples = execution.samples if count == execution.steps else None
        steps = Steps(self._loop.progress.step - count + 1, values, samples or [1.0] * count)
        for key, spike in self._spikes_in(steps):
            step, is_fatal = (
                steps.first + spike.at,
                key == "loss" and not math.isfinite(spike.value),
            )
            if is_fatal or self._action == "stop":
                self._record(key, spike, steps, "stop")
                if is_fatal:  # The check that follows raises.
                    return
                self._cluster.raise_together(DivergedError(step, _described(key, spike)))
            if self._last_spike is None or step - self._last_spike > STEPS_BETWEEN_INCIDENTS:
                self._record(key, spike, steps, "warn")
            self._last_spike = step

    def _check_that_the_loss_is_finite(self, execution: Execution) -> None:
        losses = execution.readings["loss"].values if "loss" in execution.readings else ()
        if math.isfinite(sum(losses)) or all(map(math.isfinite, losses)):
            return
        at = next(at for at, loss in enumerate(losses) if not math.isfinite(loss))
        step, problem = self._loop.progress.step, f"the loss is {losses[at]}"
        if len(losses) == execution.steps:
            step -= execution.steps - at - 1
        else:
            problem += f" in the {execution.steps} steps that end there"
        # The workers' losses have been combined, so every worker is here.
        self._cluster.raise_together(DivergedError(step, problem))

    def _baseline(self, key: str) -> Baseline:
        if key not in self._baselines:
            rule = self._rule.for_gradients() if is_among(key, [GRADIENT_NORM]) else self._rule
            self._baselines[key] = Baseline(rule)
        return self._baselines[key]

    def _spikes_in(self, steps: Steps) -> list[tuple[str, Spike]]:
        """Take the steps into the baselines, and return their spikes in order, the loss first."""
        found = []
        for key, values in steps.values.items():
            is_norm = key.startswith(GRADIENT_NORM)
            if key == "loss" or is_norm:
                spikes = self._baseline(key).judge(values, steps.samples)
            else:  # Such as a GAN's losses, which may well jump.
                bad = (at for at, value in enumerate(values) if not math.isfinite(value or 0.0))
                spikes = [Spike(at, values[at] or 0.0, None) for at in bad]
            if spikes and is_norm and self._scales_loss():  # The optimizer skips an overflow.
                spikes = [spike for spike in spikes if math.isfinite(spike.value)]
            found += [(key, spike) for spike in spikes]
        return sorted(found, key=lambda pair: (pair[1].at, pair[0] != "loss")) if found else found

    def _scales_loss(self) -> bool:
        model = self._loop.model
        has_scaler = any(hasattr(each, "get_scale") for each in torch_optimizers(model))
        return has_scaler or any(map(scales_loss, all_optimizers(model)))

    def _judge(self, steps: Steps) -> None:
        assert self._rollback is not None
        before = self.get_state()
        spikes = self._spikes_in(steps)
        if not spikes:
            return
        self.set_state(before)  # The steps before the spike will be shown again.
        (key, spike), started = spikes[0], time.perf_counter()
        step, last = steps.first + spike.at, self._last_spike
        repaid = 0.0 if last is None else (step - last) / _GOOD_STEPS_FOR_A_SKIP
        tries = max(self._tries - repaid, 0.0) + 1
        number = self._skips_of_last_step + 1 if step == last else 1

        def record(action: str) -> None:
            name = f"step_{step:08d}{f'_{number}' * (number > 1)}.npz"
            self._record(key, spike, steps, action, (name, taken), time.perf_counter() - started)

        def stop() -> None:
            problem = _described(key, spike)
            if self._action == "stop":
                self._cluster.on_all(self._save)
                problem += f". The state of step {step - 1:,} is saved" * (step > 1)
            else:
                problem += f". {self._likely_cause(key, spike)}"
            record("stop")
            self._cluster.raise_together(DivergedError(step, problem))

        if self._action == "stop" or tries > self._most_tries:
            taken = self._rollback.stop_before(step, stop)
            return
        with self._loop.time_spent.on("rollbacks"):
            taken = self._rollback.skip(step)
        self._last_spike, self._tries, self._skips_of_last_step = step, tries, number
        self._skips += 1
        record("skip")

    def _likely_cause(self, key: str, spike: Spike) -> str:
        """Tell bad data from a damaged model, by a batch that the model has just done well on."""
        assert self._rollback is not None
        tried = f"Skipping {self._most_tries} batches has not helped"
        again = self._rollback.try_last_good_batch()
        if again is None:
            return (
                f"{tried}, and none has been good. Check the data, the loss and the first weights"
            )
        value, limit = again.values[key][0] or 0.0, spike.limit
        if not math.isfinite(value) or (limit and value > limit.expected + limit.rise / 2):
            return (
                f"{tried}, and a batch that was good before now fails too. So the learning rate "
                "seems too high, and not the data bad"
            )
        return (
            f"{tried}, though a batch that was good before still is. So the data seems to be bad "
            "from here on, or to have changed, and not the learning rate too high"
        )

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
            }
            add_incident(self._directory, row)
            self._loop.tell_members("on_incident", row)
            if action != "stop":  # The error describes the spike.
                outcome = f" Its batch is left out, and saved as {row['batch']}." if batch else ""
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
