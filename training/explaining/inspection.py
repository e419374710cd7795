"""Running one step uncompiled, to see each layer's output and gradients, and each sample's loss."""

from __future__ import annotations

import collections
import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import numpy as np

from ...callbacks.backends import device
from ...callbacks.backends.copies import Copier
from ...callbacks.backends.saved_state import SavedState, jax_variables
from ...callbacks.backends.variables import view
from ...callbacks.compat import fit_loop
from ...callbacks.compat.layers import all_layers
from ...callbacks.compat.optimizers import all_optimizers, scales_loss, variables_trained_by
from ...callbacks.compat.patches import Patches
from ...callbacks.compat.random_state import host_generators, restore, states_of
from ...callbacks.compat.version import BACKEND
from ...callbacks.run.replay import Reached
from ..compat.private_names import one_sample_of
from .result import Replay, worst_first

_RELATIVE_TOLERANCE = 1e-4


def explain(model: keras.Model, step: int, reached: Reached) -> Replay:
    """Explain the step that a model is about to take. That changes the model."""
    batch = fit_loop.around_step(model, lambda batch: batch)(reached.batch)
    names = _layer_names(model)
    findings = [
        f"The batch's {name} has {count:,} values that are not finite."
        for name, array in reached.arrays.items()
        if array.dtype.kind == "f" and (count := np.count_nonzero(~np.isfinite(array)))
    ]
    if bad := [each.path for each in model.trainable_weights if not _is_finite(view(each))]:
        findings.append(f"{bad[0]} was not finite even before the step. Replay step {step - 1:,}.")
    with _undone(model):
        losses = _sample_losses(model, batch)
    with _undone(model):
        outputs, squares = _watch_step(model, batch, list(names))
    norms = _norms_by_layer(names, squares)
    first = next((names[layer] for layer, is_finite in outputs if not is_finite), None)
    if first is not None:
        findings.append(f"The first layer whose output is not finite is {first}.")
    else:
        backwards = [*(names[layer] for layer, _ in reversed(outputs)), *norms]
        first = next((name for name in backwards if not math.isfinite(norms.get(name, 0))), None)
        if first is not None:
            findings.append(f"Going backwards, the first gradient that is not finite is {first}'s.")
    return Replay(
        step=step,
        checkpoint=reached.checkpoint,
        was_skipped=reached.was_skipped,
        batch=reached.arrays,
        loss=reached.loss,
        logged_loss=reached.logged_loss,
        reproduced=_agree(reached.loss, reached.logged_loss),
        sample_losses=sorted(enumerate(losses), key=lambda pair: worst_first(pair[1])),
        gradient_norms=norms,
        first_not_finite=first,
        findings=findings,
    )


def _agree(loss: float | None, logged: float | None) -> bool | None:
    if loss is None or logged is None:
        return None
    return bool(np.isclose(loss, logged, rtol=_RELATIVE_TOLERANCE, atol=0, equal_nan=True))


@contextlib.contextmanager
def _undone(model: keras.Model) -> Iterator[None]:
    """Put the model back after the block, so that the next drops out the same units."""
    saved, drawn = SavedState(model, Copier()), states_of(host_generators())
    yield
    saved.restore()
    restore(host_generators(), drawn)


def _layer_names(model: keras.Model) -> dict[Any, str]:
    """Return each layer's name or, where two have the same, its path."""
    layers = [each for each in all_layers(model) if not isinstance(each, keras.layers.InputLayer)]
    counts = collections.Counter(each.name for each in layers)
    return {e: e.name if counts[e.name] == 1 else e.path or e.name for e in layers}


def _sample_losses(model: keras.Model, batch: Any) -> list[float]:
    x, y, weights = keras.utils.unpack_x_y_sample_weight(batch)
    weights = None if hasattr(model, "samples_in") else weights  # That step has extras there.
    count = int(device.length(keras.tree.flatten(x)[0]))
    losses = []
    try:
        # With no targets, the layers add the loss themselves, and only for the batch as a whole.
        predicted = None if y is None else model(x, training=True)
        for at in range(count):
            own_x, own_y, own, own_weights = one_sample_of((x, y, predicted, weights), at)
            own = model(own_x, training=True) if y is None else own
            loss = model.compute_loss(x=own_x, y=own_y, y_pred=own, sample_weight=own_weights)
            losses.append(float(view(loss)))
    except (NotImplementedError, TypeError, ValueError):
        if type(model).train_step is keras.Model.train_step:
            raise
        return []
    return losses


def _watch_step(
    model: keras.Model, batch: Any, layers: Sequence[Any]
) -> tuple[list[tuple[Any, bool]], dict[int, float]]:
    """Take the step.

    Returns:
        Each layer as it gives an output, with whether that is finite; and the sum of the squares of
        each variable's gradient, by the variable's id.
    """
    outputs: list[tuple[Any, bool]] = []
    squares: dict[int, float] = {}

    def note_output(layer: Any, result: Any) -> None:
        outputs.append((layer, True))
        at = len(outputs) - 1

        def note(array: Any) -> None:
            outputs[at] = layer, outputs[at][1] and _is_finite(array)

        for tensor in filter(keras.ops.is_tensor, keras.tree.flatten(result)):
            _when_computed(tensor, note)

    def note_gradients(scale: float, gradients: Any, variables: Sequence[Any]) -> None:
        def note(variable: Any, array: Any) -> None:
            squares.setdefault(id(variable), float(np.square(array.astype(float) / scale).sum()))

        for gradient, variable in zip(gradients, variables, strict=False):
            if gradient is not None:
                _when_computed(gradient, functools.partial(note, variable))

    with Patches() as patches, np.errstate(all="ignore"):
        for layer in layers:
            patches.set(layer, "call", _then(layer.call, functools.partial(note_output, layer)))
        for optimizer in all_optimizers(model):
            _tap_gradients(optimizer, note_gradients, patches)
        if BACKEND == "jax":
            import jax

            state = tuple([each.value for each in group] for group in jax_variables(model))
            model.train_step(state, batch)
            jax.effects_barrier()
        else:
            model.train_step(batch)
        if BACKEND == "torch":  # PyTorch's own optimizers take the gradients from the variables.
            trained = model.trainable_variables
            note_gradients(1.0, [each.value.grad for each in trained], trained)
    return outputs, squares


def _then(call: Callable[..., Any], listen: Callable[[Any], None]) -> Callable[..., Any]:
    @functools.wraps(call, updated=())  # Keras reads the signature of a layer's `call`.
    def tapped(*arguments: Any, **named: Any) -> Any:
        result = call(*arguments, **named)
        listen(result)
        return result

    return tapped


def _tap_gradients(optimizer: Any, note: Callable[..., None], patches: Patches) -> None:
    scale = float(view(optimizer.scale_loss(1.0))) if scales_loss(optimizer) else 1.0
    apply, stateless_apply = optimizer.apply, optimizer.stateless_apply

    def tapped_apply(grads: Any, trainable_variables: Any = None) -> Any:
        note(scale, grads, trainable_variables or variables_trained_by(optimizer))
        return apply(grads, trainable_variables)

    def tapped_stateless_apply(
        optimizer_variables: Any, grads: Any, *rest: Any, **named: Any
    ) -> Any:
        note(scale, grads, variables_trained_by(optimizer))
        return stateless_apply(optimizer_variables, grads, *rest, **named)

    if BACKEND == "jax":
        patches.set(optimizer, "stateless_apply", tapped_stateless_apply)
    else:
        patches.set(optimizer, "apply", tapped_apply)


def _when_computed(tensor: Any, receive: Callable[[Any], None]) -> None:
    """Give a tensor to a function as an array. Inside JAX's `grad` it has no value yet."""
    if BACKEND == "jax":
        import jax

        jax.debug.callback(lambda value: receive(np.asarray(value)), tensor)
    elif BACKEND == "torch" or device.scope() is None:  # Not inside a layer's own `tf.function`.
        receive(keras.ops.convert_to_numpy(tensor))


def _is_finite(array: Any) -> bool:
    return "float" not in array.dtype.name or bool(np.isfinite(array).all())


def _norms_by_layer(names: dict[Any, str], squares: dict[int, float]) -> dict[str, float]:
    """Give each variable's gradient to the innermost layer that holds the variable."""
    owners = {id(variable): name for layer, name in names.items() for variable in layer.weights}
    trained = {owners.get(variable) for variable in squares}
    totals = {name: 0.0 for name in names.values() if name in trained}
    for variable, square in squares.items():
        if variable in owners:
            totals[owners[variable]] += square
    return {name: math.sqrt(total) for name, total in totals.items()}
