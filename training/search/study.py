"""The trials of a sweep in Optuna's database, which several processes and machines may share."""

from __future__ import annotations

import os
import socket
import time
import uuid
from dataclasses import dataclass
from typing import Any

import optuna
import psutil
import sqlalchemy
from optuna.trial import FrozenTrial, TrialState

from ...callbacks.core.errors import BadInputError
from ...callbacks.core.secrets import HIDDEN, without_secrets
from .plan import Plan, grid_point

SECONDS_BETWEEN_HEARTBEATS = 20
_SECONDS_UNTIL_LOST = 120
# Of two processes that claim one trial at once, the later to write has it.
_SECONDS_FOR_RIVALS = 0.3
_RANDOM_TRIALS_FIRST = 5
_STATES = {"stopped": TrialState.PRUNED, "failed": TrialState.FAIL}


@dataclass(frozen=True)
class Trial:
    number: int
    parameters: dict[str, Any]
    state: str = "running"
    value: float | None = None
    error: str | None = None


class Study:
    """Hands out trials: first those whose process has died, then new ones.

    Optuna is told costs, which are always minimized. The values are kept beside them.
    """

    def __init__(self, plan: Plan, url: str) -> None:
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        self._plan = plan
        self._storage = _connect(url)
        self._study = optuna.create_study(
            storage=self._storage,
            study_name=plan.name,
            direction="minimize",
            load_if_exists=True,
            sampler=optuna.samplers.TPESampler(
                n_startup_trials=_RANDOM_TRIALS_FIRST, constant_liar=True
            )
            if plan.file.method == "bayes"
            else optuna.samplers.RandomSampler(),
        )
        self._id = self._storage.get_study_id_from_name(plan.name)
        self._me = {
            "id": uuid.uuid4().hex,
            "host": socket.gethostname(),
            "pid": os.getpid(),
            "started": psutil.Process().create_time(),
        }

    def trials(self) -> list[Trial]:
        """Return the trials, best first."""
        trials = [
            Trial(each.number, each.user_attrs["parameters"], **each.user_attrs.get("outcome", {}))
            for each in self._frozen()
            if "parameters" in each.user_attrs
        ]
        cost, last = self._plan.objective.cost, ("diverged", "running", "failed")
        return sorted(trials, key=lambda t: (t.state in last, cost(t.value), t.number))

    def claim(self, count: int) -> Trial | None:
        """Return a trial for this process to run, or None if the first `count` are all taken."""
        while True:
            frozen = self._frozen()
            number = next((t.number for t in frozen[:count] if _is_abandoned(t)), None)
            if number is None:
                number = self._study.ask().number if len(frozen) < count else count
            if number >= count:
                return None
            self._set_owner(number)
            time.sleep(_SECONDS_FOR_RIVALS)
            if self.keep(number):
                return Trial(number, self._parameters(number))

    def keep(self, number: int) -> bool:
        """Send a heartbeat for a trial. Return False if another process has taken it over."""
        trial = self._get(number)
        if (
            trial.state.is_finished()
            or (trial.user_attrs["owner"] or {}).get("id") != self._me["id"]
        ):
            return False
        self._set_owner(number)
        return True

    def release(self, number: int) -> None:
        """Leave an unfinished trial for whoever comes next."""
        if self.keep(number):
            self._handle(number).set_user_attr("owner", None)

    def should_stop(self, number: int, iteration: int, value: float | None) -> bool:
        """Take in a trial's value after some checkpoints, and compare it with the others' there."""
        cost, hyperband = self._plan.objective.cost(value), self._plan.file.early_terminate
        self._storage.set_trial_intermediate_value(self._trial_id(number), iteration, cost)
        if hyperband is None or not hyperband.is_bracket(iteration):
            return False
        others = (each.intermediate_values for each in self._frozen() if each.number != number)
        own = sorted(self._get(number).intermediate_values.items())
        return hyperband.is_behind(
            [cost for at, cost in own if at <= iteration],
            [costs[iteration] for costs in others if iteration in costs],
        )

    def finish(self, trial: Trial) -> None:
        if not self.keep(trial.number):
            return
        outcome = {"state": trial.state, "value": trial.value, "error": trial.error}
        outcome = without_secrets(outcome, also_those_in=trial.parameters)
        self._handle(trial.number).set_user_attr("outcome", outcome)
        state = _STATES.get(trial.state, TrialState.COMPLETE)
        cost = self._plan.objective.cost(trial.value) if state == TrialState.COMPLETE else None
        self._study.tell(trial.number, cost, state)

    def _parameters(self, number: int) -> dict[str, Any]:
        """Return a trial's parameters. The database gets them without their secrets.

        A trial that is taken up again finds a secret from the sweep file, by Optuna's choice.
        """
        trial, file = self._handle(number), self._plan.file
        recorded = trial.user_attrs.get("parameters")
        if recorded is not None and HIDDEN not in str(recorded):
            return dict(recorded)
        if file.method == "grid":
            parameters = grid_point(file, number)
        else:
            parameters = {name: self._suggest(trial, name) for name in file.parameters}
        trial.set_user_attr("parameters", without_secrets(parameters))
        return parameters

    def _suggest(self, trial: optuna.Trial, name: str) -> Any:
        """Return a trial's parameters.

        Optuna picks a position or a quantile, which serves every kind of value alike.
        """
        parameter = self._plan.file.parameters[name]
        if parameter.distribution == "constant":
            return parameter.value
        if parameter.values and not parameter.probabilities:
            positions = list(range(len(parameter.values)))
            return parameter.values[trial.suggest_categorical(name, positions)]
        return parameter.at(trial.suggest_float(name, 0, 1))

    def _set_owner(self, number: int) -> None:
        owner = {**self._me, "seen": time.time()}
        self._storage.set_trial_user_attr(self._trial_id(number), "owner", owner)

    def _frozen(self) -> list[FrozenTrial]:
        return self._study.get_trials(deepcopy=False)

    def _get(self, number: int) -> FrozenTrial:
        return self._storage.get_trial(self._trial_id(number))

    def _handle(self, number: int) -> optuna.Trial:
        return optuna.Trial(self._study, self._trial_id(number))

    def _trial_id(self, number: int) -> int:
        return self._storage.get_trial_id_from_study_id_trial_number(self._id, number)


def _is_abandoned(trial: FrozenTrial) -> bool:
    owner = trial.user_attrs.get("owner")
    if trial.state != TrialState.RUNNING or owner is None:
        return trial.state == TrialState.RUNNING
    if owner["host"] != socket.gethostname():
        return bool(time.time() - owner["seen"] > _SECONDS_UNTIL_LOST)
    try:
        process = psutil.Process(owner["pid"])
        is_the_same = abs(process.create_time() - owner["started"]) < 2
        return not is_the_same or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def _connect(url: str) -> optuna.storages.RDBStorage:
    options = (
        {"connect_args": {"timeout": 60}} if url.startswith("sqlite") else {"pool_pre_ping": True}
    )
    for tries_left in (2, 1, 0):  # Two processes that start together both try to make the tables.
        try:
            return optuna.storages.RDBStorage(url, engine_kwargs=options)
        except (sqlalchemy.exc.SQLAlchemyError, ImportError, RuntimeError, ValueError) as error:
            problem = str(error).splitlines()[0]
            time.sleep(0.5 * tries_left)
    raise BadInputError(without_secrets(f"Cannot use the storage {url}: {problem}"))
