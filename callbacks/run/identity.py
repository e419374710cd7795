"""Finding out which experiment a call to `fit` belongs to, and which of its calls it is."""

from __future__ import annotations

import contextlib
from typing import Any, Mapping

from ..backends.saved_state import sync
from ..checkpoint.callback_states import named
from ..compat.optimizer_settings import variable_names
from ..core.continuation import Description, differences_between
from ..core.secrets import without_secrets
from ..loop.loop import Loop
from ..storage.run_directory import RunDirectory
from .calls import Calls, calls_of, first_weights_in, numbered
from .description import CallDescription, describe_model, first_weights_of, id_of
from .validation_sets import ValidationSets

# The keys of the state that lasts for a whole run, and that a new list therefore takes over.
_CARRIED = ("RunSummaryCallback", "SpikeCallback", "TokensCallback")
_NEW, _NEXT, _AGAIN = "a new model's first call", "the next call", "the last call again"


class Identity:
    """Describes each call, fills in `{id}`, and numbers the calls of one model.

    A model that comes back to its run's folder makes the run's next call, with any list. But with
    `resume`, a call that an exception ended and that is made again goes on from its checkpoint.

    Args:
        directory: The run.
        hyperparams: The script's hyperparameters, as plain data.
        resumes: Whether `resume` is set.
        validation_sets: The data sets that each call validates on, beside its own.

    Attributes:
        calls: The present model's calls in this run.
        description: The present call's. Only the chief has one.
        is_new_list: Whether another list made the call before this one.
    """

    calls: Calls

    def __init__(
        self,
        directory: RunDirectory,
        hyperparams: Mapping[str, Any],
        resumes: bool,
        validation_sets: ValidationSets,
    ) -> None:
        self._sets = validation_sets
        self.description: CallDescription | None = None
        self.is_new_list = False
        self._directory, self.hyperparams, self._resumes = directory, hyperparams, resumes
        self._run_dir = directory.place
        self._is_accepted = False
        self._last_call: tuple[Calls, int] | None = None

    def begin(self, loop: Loop, has_another_model: bool) -> None:
        """Number the call in `loop.state.fit_number`. Nothing is remembered before `accept`."""
        self._loop, self._is_accepted = loop, False
        # A slower worker may still be making its list, and would find this run half written.
        loop.state.cluster.sum([0])
        if has_another_model and not self._directory.is_named:
            self._directory.for_another_run()
            self._run_dir = self._directory.place
        known = calls_of.get(loop.progress)
        known = known if known is not None and known.run_dir == self._run_dir else None
        last_calls, last_count = self._last_call or (None, 0)
        self.is_new_list = not (known and known is last_calls and known.count == last_count)
        self.calls = Calls(self._run_dir, awaits_resume=self._resumes)
        kind, run_id = loop.state.cluster.from_chief(lambda: self._identify(known))
        if known is not None and kind != _NEW:
            self.calls = known
        self.calls.id = run_id
        self._directory.fill_in(run_id)
        loop.state.fit_number = self.calls.count + (kind != _AGAIN)
        if kind == _AGAIN:
            self.calls.go_back_to_the_checkpoint()

    def accept(self) -> None:
        """The call has not been refused. Give a new list the state that lasts for a whole run."""
        calls, loop, self._is_accepted = self.calls, self._loop, True
        calls.count, calls.can_be_repeated = loop.state.fit_number, False
        calls_of[loop.progress], self._last_call = calls, (calls, calls.count)
        for key, part in named(loop.callbacks) if self.is_new_list else ():
            if key in _CARRIED and key in calls.carried:
                part.set_state(calls.carried[key])

    def end(self, error: BaseException | None, has_checkpoint: bool) -> None:
        if not self._is_accepted:
            return
        calls, loop, self._is_accepted = self.calls, self._loop, False
        was_refused = error is not None and calls.awaits_resume
        calls.can_be_repeated = was_refused or (
            error is not None and (has_checkpoint or calls.count == 1)
        )
        calls.summary = self._directory.last_summary
        if not was_refused and (run_id := calls.summary.get("run_id")) and not calls.awaits_resume:
            first_weights_in[run_id] = calls.first_weights
        states = ((key, part) for key, part in named(loop.callbacks) if key in _CARRIED)
        calls.carried.update({key: part.get_state() for key, part in states})
        if self.description is not None:
            calls.described = self.description.whole()
            calls.model_at_end = {}
            # A step that has failed on JAX may have taken the variables' values with it.
            with contextlib.nullcontext() if error is None else contextlib.suppress(Exception):
                sync(loop.model)
                calls.model_at_end = describe_model(loop.model)

    def whole_description(self) -> Description:
        assert self.description is not None
        return self.description.whole()

    def data_ids(self) -> Mapping[str, str]:
        assert self.description is not None
        return self.description.data_ids()

    def parts_to_log(self) -> Description:
        """Return the parts of the description that this process has not logged as they are."""
        names = {"optimizer_variables": {"names": variable_names(self._loop.model)}}
        whole, logged = {**self.whole_description(), **names}, self.calls.logged
        self.calls.logged = whole
        return {name: part for name, part in whole.items() if part != logged.get(name)}

    def _identify(self, known: Calls | None) -> tuple[str, str]:
        """Return what kind of call this is, and what stands for `{id}`."""
        description = CallDescription(self._loop, self.hyperparams, self._sets.data)
        self.description = description
        if known is not None:
            self._directory.fill_in(known.id)
        if known is not None and (not self.is_new_list or self._is_as_left(known)):
            description.of_model = known.as_the_script_has_it(description.of_model)
            if not (known.can_be_repeated and self._resumes):
                return _NEXT, known.id
            changes = differences_between(known.described, description.whole())
            is_the_same = known.awaits_resume or all(each.is_adjustment for each in changes)
            return _AGAIN if is_the_same else _NEXT, known.id
        self.calls.first_weights = first_weights_of(self._loop.model)
        has_id = "{id}" in self._run_dir
        if not has_id:
            return _NEW, ""
        fork_from = without_secrets(self.hyperparams.get("fork_from"))
        origin = {"parent": {"fork_from": fork_from}} if fork_from else {}
        return _NEW, numbered(self.calls, id_of({**description.whole(), **origin}))

    def _is_as_left(self, known: Calls) -> bool:
        """Return whether nobody has deleted or trained the run since the model's last call."""
        self._directory.refresh()
        found = (self._directory.holds_any_run and self._directory.surviving_summary()) or {}
        is_same = all(found.get(key) == known.summary.get(key) for key in ("run_id", "steps"))
        return known.awaits_resume or (bool(found) and is_same)
