"""What training has changed in a script's own objects: its callbacks and its model's layers."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from typing import Any, Iterator, Mapping

from ..backends import variables
from ..callback import Callback, Sink
from ..compat import stock_callbacks
from ..compat.fit_loop import notes_on_train_function
from ..compat.layers import all_layers, public_attributes
from ..compat.optimizers import all_optimizers, torch_optimizers
from ..compat.traced_shapes import traced_shapes
from ..core.by_value import is_users_class
from ..loop.loop import Loop
from .attributes import Attributes, attributes_of, paths_in
from .callback_states import keeps_state, keyed
from .growing_lists import GrowingLists
from .late_variables import LateVariables
from .values import SCALARS, Packer

_OF_EVERY_CALLBACK = ("model", "_model", "params", "validation_data", "_dispatcher", "_view")
# These are kept on the train function, so that compiling the model again forgets them.
_FIRST_TRACE, _IS_RESTORED = "_fitrig_first_trace", "_fitrig_first_trace_is_restored"


@dataclasses.dataclass
class RunMemory:
    """What one call's `ScriptState` leaves to that of the run's next call.

    Attributes:
        changed: The paths of the attributes that have changed. Later calls go on
            saving them, since retention may delete those calls' checkpoints.
    """

    lists: GrowingLists = dataclasses.field(default_factory=GrowingLists)
    changed: set[str] = dataclasses.field(default_factory=set)


class ScriptState:
    """Saves and restores the attributes that have changed since the callbacks' `on_train_begin`.

    A traced step keeps the values that it read when it was traced, whatever a callback sets later.
    So a resumed run traces its step with those values too.

    Args:
        loop: A call to `fit`, whose callbacks have all had `on_train_begin`.
        memory: That of the run. With None, a checkpoint holds each list whole.

    Attributes:
        late_variables: The variables that the model has yet to make.
    """

    def __init__(self, loop: Loop, memory: RunMemory | None = None) -> None:
        self._loop, self._memory = loop, memory
        is_keras = hasattr(loop.model, "layers") and hasattr(loop.model, "trainable")
        self._layers = all_layers(loop.model) if is_keras else []
        self.late_variables = LateVariables(loop.model)
        ignored = _Ignored(loop, self._layers)
        callbacks = {
            key: Attributes(callback, ignored, _attributes_of_callback)
            for key, callback in keyed(loop.callbacks)
            if _is_watched(callback)
        }
        layers = {
            str(number): Attributes(layer, ignored, _other_than_scalars)
            for number, layer in enumerate(self._layers)
            if is_users_class(type(layer))
        }
        self._watched = {"callbacks": callbacks, "layers": layers}
        self._changed = set() if memory is None else memory.changed
        self._first_scalars = self._scalars()
        loop.train_meter.while_tracing.append(self._as_first_traced)

    def get_state(self) -> dict[str, Any]:
        keep = None if self._memory is None else self._memory.lists.keep
        packer, state = Packer(_Ignored(self._loop, self._layers), keep), {}
        for kind, watched in self._watched.items():
            found = {key: each.changes(packer, key, self._changed) for key, each in watched.items()}
            state[kind] = {key: changes for key, changes in found.items() if changes}
        traced = notes_on_train_function(self._loop.model).get(_FIRST_TRACE)
        state = {**state, "scalars": self._since_the_beginning(self._scalars())}
        self._remember(state)
        return {
            **state,
            "traced": None if traced is None else self._since_the_beginning(traced),
            "traced_shapes": list(traced_shapes(self._loop.model)),
            "unsaved": self._name_the_unsaved(),
        }

    def take_added_items(self) -> dict[str, list[Any]]:
        """After `get_state`, return the lists' items that the history log must gain."""
        return {} if self._memory is None else self._memory.lists.take_added()

    def set_state(self, state: Mapping[str, Any], lists: Mapping[str, Any]) -> None:
        """Take what `get_state` returned, and the lists' items from the history log."""
        ignored = _Ignored(self._loop, self._layers)
        for kind, watched in self._watched.items():
            for key, each in watched.items():
                each.restore(state[kind].get(key, []), lists, ignored)
        self._remember(state)
        self._set_scalars(self._with_changes(state["scalars"]))
        traced_shapes(self._loop.model)[:] = state["traced_shapes"]
        if state["traced"] is not None:
            first_trace = self._with_changes(state["traced"])
            notes = notes_on_train_function(self._loop.model)
            notes.update({_FIRST_TRACE: first_trace, _IS_RESTORED: True})

    def _name_the_unsaved(self) -> list[str]:
        """Return the callbacks' attributes that were left out, and warn of any that may matter."""
        watched = self._watched["callbacks"].values()
        found = {k.replace("/", "."): v for each in watched for k, v in each.unsaved.items()}
        for name in (name for name, matters in found.items() if matters and self._memory):
            self._loop.notices.warn(
                name,
                f"{name} is of a kind that a checkpoint cannot hold. If training "
                "depends on it, give that callback `get_state` and `set_state`.",
            )
        return list(found)

    def _remember(self, state: Mapping[str, Any]) -> None:
        for key, changes in (*state["callbacks"].items(), *state["layers"].items()):
            self._changed.update(paths_in(changes, key))
        self._changed.update(f"{n}/{name}" for n, each in state["scalars"].items() for name in each)

    @contextlib.contextmanager
    def _as_first_traced(self) -> Iterator[None]:
        notes, present = notes_on_train_function(self._loop.model), self._scalars()
        first = notes.setdefault(_FIRST_TRACE, present)
        if not notes.get(_IS_RESTORED):
            yield
            return
        self._set_scalars(first)
        try:
            yield
        finally:
            self._set_scalars(present)

    def _scalars(self) -> dict[int, dict[str, Any]]:
        """Return each layer's numbers, texts and flags, by the layer's id."""
        return {id(layer): _scalars_of(layer) for layer in self._layers}

    def _set_scalars(self, scalars: Mapping[int, Mapping[str, Any]]) -> None:
        for layer in self._layers:  # Outer ones first, since they pass `trainable` on.
            for name, value in scalars.get(id(layer), {}).items():
                present = getattr(layer, name, None)
                # Building a layer replaces a None, and that must not be undone.
                if type(present) in SCALARS and present != value and value is not None:
                    setattr(layer, name, value)

    def _since_the_beginning(self, scalars: Mapping[int, Mapping[str, Any]]) -> dict[str, Any]:
        changed = {}
        for number, layer in enumerate(self._layers):
            first, now = self._first_scalars[id(layer)], scalars.get(id(layer), {})
            own = {
                k: v
                for k, v in now.items()
                if first.get(k) != v or f"{number}/{k}" in self._changed
            }
            if own:
                changed[str(number)] = own
        return changed

    def _with_changes(self, changed: Mapping[str, Any]) -> dict[int, dict[str, Any]]:
        return {
            id(layer): {**self._first_scalars[id(layer)], **changed.get(str(number), {})}
            for number, layer in enumerate(self._layers)
        }


class _Ignored:
    """The ids of the objects that are saved in other ways. They are found at the first question."""

    def __init__(self, loop: Loop, layers: list[Any]) -> None:
        self._loop, self._layers = loop, layers

    def __contains__(self, number: object) -> bool:
        return number in self._ids

    @functools.cached_property
    def _ids(self) -> set[int]:
        model, held = self._loop.model, [*self._loop.callbacks, *self._layers]
        if self._layers:
            held += [*all_optimizers(model), *torch_optimizers(model)]
            with contextlib.suppress(ValueError):  # Keras 2.6 refuses before a model is built.
                groups = variables.state_variables(model).values()
                held += [variable for group in groups for variable in group]
        return set(map(id, held))


def _is_watched(callback: Any) -> bool:
    """Return whether a callback leaves it to fitrig to find its state."""
    package = Callback.__module__.partition(".")[0]
    kinds = (kind for kind in type(callback).__mro__ if kind not in (Callback, Sink))
    is_ours = any(kind.__module__.startswith(f"{package}.") for kind in kinds)
    is_plain_sink = isinstance(callback, Sink) and type(callback).get_state is Sink.get_state
    return not is_ours and (is_plain_sink or not keeps_state(callback))


def _attributes_of_callback(callback: Any) -> dict[str, Any]:
    left_out = (*_OF_EVERY_CALLBACK, *stock_callbacks.not_state_of(callback))
    return {k: v for k, v in attributes_of(callback).items() if k not in left_out}


def _scalars_of(layer: Any) -> dict[str, Any]:
    return {k: v for k, v in public_attributes(layer).items() if type(v) in SCALARS}


def _other_than_scalars(layer: Any) -> dict[str, Any]:
    return {k: v for k, v in public_attributes(layer).items() if type(v) not in SCALARS}
