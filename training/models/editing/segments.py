"""Consecutive calls with a backward pass of their own: recomputed, or on a device.

A segment runs as a pure function of its inputs and of its variables' values. So a second run draws
the same dropout masks, and what it would do to batch norm's statistics can be thrown away.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf

from ....callbacks.core.errors import BadInputError
from ...compat.graph import Call, Graph, Values, standardized, uncast_value
from ...compat.private_names import mask_of


class Segment:
    """The calls at `span`, which `steps` runs. Subclasses say how gradients are found."""

    key: str

    def __init__(self, graph: Graph, span: range, steps: Sequence[Call | Segment]) -> None:
        calls = graph.calls[span.start : span.stop]
        self.span, self._steps = span, steps
        self._title = f"{self.key}, from {calls[0].name!r} to {calls[-1].name!r},"
        self._inputs = sorted(graph.crossing(span.start) & {x for c in calls for x in c.inputs})
        self._outputs = sorted(graph.crossing(span.stop) & {x for c in calls for x in c.outputs})
        self._layers = [call.layer for call in calls if call.layer is not None]
        for slot in self._inputs + self._outputs:
            if mask_of(graph.tensors[slot]) is not None:
                raise BadInputError(f"{self._title} would lose a Keras mask at one of its ends.")
        for layer in self._layers:
            if layer.activity_regularizer is not None:
                raise BadInputError(f"{self._title} would lose the activity loss of {layer.name}.")

    def run(self, values: Values, training: bool | None) -> None:
        if not training:
            self._run_steps(values, training)
            return
        variables = list({id(v): v for layer in self._layers for v in layer.variables}.values())
        with self._placed():
            state = [tf.convert_to_tensor(uncast_value(variable)) for variable in variables]
        count = len(self._inputs)
        updates: dict[int, Any] = {}

        def function(arguments: Sequence[Any]) -> list[Any]:
            inner = dict(zip(self._inputs, arguments[:count], strict=True))
            mapping = list(zip(variables, arguments[count:], strict=True))
            with keras.StatelessScope(mapping, collect_losses=True) as scope:
                before = dict(scope.state_mapping)
                self._run_steps(inner, training)
            self._check(scope, before)
            updates.update({k: v for k, v in scope.state_mapping.items() if v is not before[k]})
            return [tf.identity(inner[slot]) for slot in self._outputs]

        def differentiable(*arguments: Any) -> tuple[list[Any], Any]:
            # Cut off, or the outer tape would hold on to every tensor in between.
            cut = [tf.stop_gradient(x) for x in arguments]
            learns = [True] * count + [variable.trainable for variable in variables]
            watched = [i for i, x in enumerate(cut) if learns[i] and x.dtype.is_floating]
            return self._differentiate(function, cut, watched)

        with self._placed():
            outputs = tf.custom_gradient(differentiable)(*[values[x] for x in self._inputs], *state)
            # Only the forward pass has run by now, so a recomputation's updates are never applied.
            for variable in variables:
                if id(variable) in updates:
                    variable.assign(updates[id(variable)])
        values.update(zip(self._outputs, outputs, strict=True))

    def _run_steps(self, values: Values, training: bool | None) -> None:
        with self._placed():
            for step in self._steps:
                step.run(values, training)

    def _placed(self) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext()

    def _differentiate(
        self, function: Any, arguments: list[Any], watched: list[int]
    ) -> tuple[list[Any], Any]:
        """Return the outputs, and the function from their gradients to the arguments'."""
        raise NotImplementedError

    def _check(self, scope: keras.StatelessScope, before: dict[int, Any]) -> None:
        if scope.losses:
            raise BadInputError(f"{self._title} would lose what a layer gives to add_loss.")
        if scope.state_mapping.keys() - before.keys():
            raise BadInputError(
                f"{self._title} changes a variable that none of its layers owns. A layer that "
                "draws random numbers needs a keras.random.SeedGenerator of its own."
            )


class Recomputed(Segment):
    """Keeps only its inputs, and runs again when its gradients are due."""

    key = "model.recompute"

    def _differentiate(
        self, function: Any, arguments: list[Any], watched: list[int]
    ) -> tuple[list[Any], Any]:
        def backward(*upstream: Any) -> list[Any]:
            with tf.name_scope("recompute"):
                # The inputs hold back all that follows. Token ids cannot, so then the weights do.
                held = [i for i in watched if i < len(self._inputs)] or watched
                zero = _zero_after(upstream)
                again = [
                    x + tf.cast(zero, x.dtype) if i in held else x for i, x in enumerate(arguments)
                ]
                tape, outputs = _taped(function, again, watched)
                return _gradients(tape, outputs, upstream, again, watched)

        with self._refusing_unrepeatable():
            return function(arguments), backward

    @contextlib.contextmanager
    def _refusing_unrepeatable(self) -> Iterator[None]:
        graph = tf.compat.v1.get_default_graph() if tf.inside_function() else None
        known = len(graph.get_operations()) if graph else 0
        yield
        for operation in graph.get_operations()[known:] if graph else ():
            if operation.op_def.is_stateful and "seed2" in operation.node_def.attr:
                raise BadInputError(
                    f"{self._title} would draw other random numbers the second time, in "
                    f"{operation.name}. Use keras.random with a SeedGenerator."
                )


class Stage(Segment):
    """Runs on one device, backward too: a tape would put all gradients on the default device."""

    key = "model.pipeline_splits"

    def __init__(
        self, graph: Graph, span: range, steps: Sequence[Call | Segment], device: str
    ) -> None:
        super().__init__(graph, span, steps)
        self._device = device

    def _placed(self) -> contextlib.AbstractContextManager[Any]:
        placed: contextlib.AbstractContextManager[Any] = tf.device(self._device)
        return placed

    def _differentiate(
        self, function: Any, arguments: list[Any], watched: list[int]
    ) -> tuple[list[Any], Any]:
        tape, outputs = _taped(function, arguments, watched)

        def backward(*upstream: Any) -> list[Any]:
            with self._placed():
                return _gradients(tape, outputs, upstream, arguments, watched)

        return [tf.identity(x) for x in outputs], backward


def grouped(graph: Graph, span: range, segments: Sequence[Segment]) -> list[Call | Segment]:
    """Return the calls at `span`, with each of the segments there in place of its calls."""
    steps: list[Call | Segment] = list(graph.calls[span.start : span.stop])
    for segment in reversed([each for each in segments if each.span.start in span]):
        steps[segment.span.start - span.start : segment.span.stop - span.start] = [segment]
    return steps


def run_by_steps(model: keras.Model, graph: Graph, steps: Sequence[Call | Segment]) -> None:
    """Make this one model run the steps. Its layers, and so its saved weights, stay the same."""

    def call(inputs: Any, training: bool | None = None, mask: Any = None) -> Any:
        if any(each is not None for each in keras.tree.flatten(mask)):
            raise BadInputError("model.recompute and model.pipeline_splits take no masked input.")
        values = dict(zip(graph.inputs, standardized(model, inputs), strict=True))
        for step in steps:
            step.run(values, training)
        return graph.result(values)

    # A trace finds what a segment must refuse, now and not in the first step.
    specs = [tf.TensorSpec(x.shape, x.dtype) for x in model.inputs]
    with keras.StatelessScope():
        tf.function(lambda x: call(x, True), autograph=False).get_concrete_function(
            specs if len(specs) > 1 else specs[0]
        )
    vars(model)["call"] = call  # Keras would track what passes `__setattr__`.


def _zero_after(upstream: Sequence[Any]) -> Any:
    """Return a 0 that no compiler can know before the gradients have arrived.

    Without it the second run would be merged with the first, or be run as early, and save nothing.
    """
    known = (x for x in upstream if x is not None and x.dtype.is_floating)
    one = tf.reduce_sum(tf.reshape(tf.convert_to_tensor(next(known, 0.0)), [-1])[:1])
    return tf.where(tf.math.is_nan(one), one, tf.zeros_like(one))


def _taped(function: Any, arguments: list[Any], watched: list[int]) -> tuple[Any, list[Any]]:
    with tf.GradientTape(persistent=True, watch_accessed_variables=False) as tape:
        tape.watch([arguments[i] for i in watched])
        return tape, function(arguments)


def _gradients(
    tape: Any, outputs: list[Any], upstream: Sequence[Any], arguments: list[Any], watched: list[int]
) -> list[Any]:
    used = [i for i, x in enumerate(outputs) if x.dtype.is_floating and upstream[i] is not None]
    if not used or not watched:
        return [None] * len(arguments)
    found = tape.gradient(
        [outputs[i] for i in used],
        {i: arguments[i] for i in watched},
        [tf.convert_to_tensor(upstream[i]) for i in used],
    )
    return [found.get(i) for i in range(len(arguments))]
