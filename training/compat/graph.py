"""A model as a flat list of calls, read from Keras's private graph."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import keras
from keras.src.backend.common import global_state
from keras.src.models import functional

from ...callbacks.core.errors import BadInputError

# Before Keras 3.16, a model's `training` overrides the one that a layer was first called with.
_OUTER_TRAINING_WINS = hasattr(functional, "operation_fn")

# The tensors of one forward pass, by slot.
Values = dict[int, Any]


def is_graph(layer: Any) -> bool:
    """Return whether all that a layer does is to run a graph of other layers."""
    if type(layer).call is keras.Sequential.call:
        return layer._functional is not None
    return type(layer).call is functional.Functional.call


def require_graph(model: keras.Model, who: str) -> None:
    if not is_graph(model):
        raise BadInputError(
            f"{who} needs a Functional model, or a Sequential one that is built. "
            f"{model.name!r} is a {type(model).__name__} whose graph of layers is not known."
        )


@contextlib.contextmanager
def fresh_names() -> Iterator[None]:
    """Number unnamed layers from the start, so that a name does not depend on earlier models."""
    before = global_state.get_global_attribute("object_name_uids")
    global_state.set_global_attribute("object_name_uids", None)
    try:
        yield
    finally:
        global_state.set_global_attribute("object_name_uids", before)


@dataclasses.dataclass(frozen=True)
class Call:
    """One call of a layer or an operation, or the entry into a nested model.

    Attributes:
        within: The names of the nested models around it, outermost first.
        training: What the graph fixes it at, if anything.
    """

    operation: Any
    node: Any
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    within: tuple[str, ...]
    training: bool | None

    @property
    def name(self) -> str:
        return str(self.operation.name)

    @property
    def layer(self) -> keras.Layer | None:
        """The layer whose weights this call uses."""
        is_leaf = isinstance(self.operation, keras.Layer) and not is_graph(self.operation)
        return self.operation if is_leaf else None

    def run(self, values: Values, training: bool | None) -> None:
        known = zip(self.node.arguments.keras_tensors, self.inputs, strict=True)
        args, kwargs = self.node.arguments.fill_in({id(x): values[slot] for x, slot in known})
        if self.layer is not None:
            # Said outright, since a backward pass runs outside the model's call.
            training = training if self.training is None else self.training
            if training is not None:
                kwargs["training"] = training
        if isinstance(self.operation, keras.Layer) and self.layer is None:
            results = standardized(self.operation, args[0] if args else kwargs["inputs"])
        else:
            results = keras.tree.flatten(self.operation(*args, **kwargs))
        values.update(zip(self.outputs, results, strict=True))


class Graph:
    """A model's calls in the order in which they run, with those of nested models in line.

    Tensors are numbered by slot, since a nested model that is called twice repeats its own.
    """

    def __init__(self, model: keras.Model) -> None:
        self.calls: list[Call] = []
        self.tensors: list[keras.KerasTensor] = []
        self.inputs = self._new_slots(_functional(model).inputs)
        self.outputs = self._add(model, self.inputs, (), None)
        self._structure = _functional(model)._outputs_struct

    def crossing(self, position: int) -> set[int]:
        """Return the slots that are filled before this call, and needed from it on."""
        made = itertools.chain(self.inputs, *(call.outputs for call in self.calls[:position]))
        used = itertools.chain(self.outputs, *(call.inputs for call in self.calls[position:]))
        return set(made) & set(used)

    def result(self, values: Values) -> Any:
        outputs = [values[slot] for slot in self.outputs]
        return functional.unpack_singleton(keras.tree.pack_sequence_as(self._structure, outputs))

    def _new_slots(self, tensors: Sequence[keras.KerasTensor]) -> tuple[int, ...]:
        self.tensors += tensors
        return tuple(range(len(self.tensors) - len(tensors), len(self.tensors)))

    def _add(
        self, model: keras.Model, inputs: Sequence[int], within: tuple[str, ...], mode: bool | None
    ) -> tuple[int, ...]:
        graph = _functional(model)
        slots = dict(zip(map(id, graph.inputs), inputs, strict=True))
        for depth in sorted(graph._nodes_by_depth, reverse=True):
            for node in graph._nodes_by_depth[depth]:
                if node.is_input:
                    continue
                operation = node.operation
                fixed = None if _OUTER_TRAINING_WINS else node.arguments.kwargs.get("training")
                fixed = mode if fixed is None else fixed
                is_nested = isinstance(operation, keras.Layer) and is_graph(operation)
                taken = tuple(slots[id(x)] for x in node.arguments.keras_tensors)
                made = self._new_slots(_functional(operation).inputs if is_nested else node.outputs)
                self.calls.append(Call(operation, node, taken, made, within, fixed))
                if is_nested:
                    made = self._add(operation, made, (*within, operation.name), fixed)
                slots.update(zip(map(id, node.outputs), made, strict=True))
        return tuple(slots[id(x)] for x in graph.outputs)


def standardized(model: keras.Model, inputs: Any) -> list[Any]:
    """Return a model's inputs as it would pass them to its layers."""
    return list(_functional(model)._standardize_inputs(inputs))


def uncast_value(variable: keras.Variable) -> Any:
    """Return a variable's present value, which `variable.value` rounds under mixed precision."""
    scope = global_state.get_global_attribute("stateless_scope")
    value = None if scope is None else scope.get_current_value(variable)
    return variable._value if value is None else value


def _functional(model: keras.Model) -> Any:
    return model._functional if isinstance(model, keras.Sequential) else model
