"""Finding a model's layers, and the variables and other objects that they hold."""

from __future__ import annotations

import itertools
import sys
from typing import Any, Callable, Iterable, Iterator

from ..core.errors import BadInputError, did_you_mean
from .missing import private
from .version import BACKEND, IS_KERAS_2, keras

_SET_BY_KERAS = {"built", "compiled", "history", "input_spec", "loss", "optimizer", "training"}
_SET_BY_KERAS |= {"stop_training", "stop_evaluating", "stop_predicting", "steps_per_execution"}
_SET_BY_KERAS |= {"train_function", "test_function", "predict_function", "train_tf_function"}


def all_layers(model: Any) -> list[Any]:
    """Return the model and each layer in it, at any depth, once."""
    return _layers_of(model, recursive=True)


def children_of(layer: Any) -> list[Any]:
    """Return the layers that a layer holds itself."""
    return _layers_of(layer, recursive=False)[1:]


def named_layers_with_weights(model: Any) -> dict[str, list[Any]]:
    """Return each layer's own trainable variables, by a path such as `block_1/dense`.

    A layer or a variable that is shared counts where it is first found.
    """
    found: dict[str, list[Any]] = {}
    seen: set[int] = set()

    def visit(layer: Any, path: str) -> None:
        seen.add(id(layer))
        for child in children_of(layer):
            if id(child) not in seen:
                visit(child, child.name if layer is model else f"{path}/{child.name}")
        if own := [each for each in layer.trainable_variables if id(each) not in seen]:
            seen.update(map(id, own))
            names = (f"{path}_{number}" if number else path for number in itertools.count())
            found[next(name for name in names if name not in found)] = own

    visit(model, model.name)
    return found


def _layers_of(layer: Any, recursive: bool) -> list[Any]:
    """Return a layer, and then the layers inside it."""
    lost = "what the inner layers of a custom layer hold beside their weights is not saved"
    if flatten := private(layer, "_flatten_layers", lost):
        return list(flatten(recursive=recursive))
    inner = getattr(layer, "layers", ())
    return unique(
        [layer, *(e for part in inner for e in (all_layers(part) if recursive else [part]))]
    )


def public_attributes(layer: Any) -> dict[str, Any]:
    """Return the attributes of a layer that a script may set, and none that Keras's loop sets."""
    own = {k: v for k, v in vars(layer).items() if k[0] != "_" and k not in _SET_BY_KERAS}
    return {**own, "trainable": layer.trainable}


def find_layer(model: Any, name: str) -> Any:
    """Return the one layer of this name, at any depth."""
    layers = all_layers(model)[1:]
    found = [layer for layer in layers if layer.name == name]
    if not found:
        hint = did_you_mean(name, (layer.name for layer in layers))
        raise BadInputError(f"The model has no layer named {name!r}.{hint}")
    if len(found) > 1:
        raise BadInputError(f"The model has {len(found)} layers named {name!r}. Rename one.")
    return found[0]


def is_variable(value: Any) -> bool:
    return hasattr(value, "assign") if IS_KERAS_2 else isinstance(value, keras.Variable)


def held_by(model: Any) -> Iterator[tuple[str, Any]]:
    """Yield the attributes of a model and its inner models, and their items, with a name each."""
    for part in all_layers(model):
        for name, value in sorted(vars(part).items()) if isinstance(part, keras.Model) else ():
            if isinstance(value, dict):
                yield from ((str(key), item) for key, item in value.items())
            elif isinstance(value, (list, tuple)):
                yield from ((f"{name}_{number}", item) for number, item in enumerate(value))
            else:
                yield part.name if name == "optimizer" and part is not model else name, value


def recurrent_states(model: Any) -> list[Any]:
    """Return the variables in which stateful layers carry their state from batch to batch."""
    held = (getattr(e, "states", None) for e in all_layers(model) if getattr(e, "stateful", False))
    return [each for states in held for each in states or () if is_variable(each)]


def untracked_variables(model: Any) -> list[Any]:
    """Return variables that layers hold, and of which Keras 3 may not know.

    They are plain TensorFlow variables, and recurrent layers' states.
    """
    if BACKEND != "tensorflow":
        return recurrent_states(model)
    import tensorflow as tf

    held = [value for layer in all_layers(model) for _, value in sorted(vars(layer).items())]
    held = [value.state if isinstance(value, tf.random.Generator) else value for value in held]
    # Keras 2.6 counts batches in variables of the model, which each call resets.
    own = {id(value) for name, value in vars(model).items() if IS_KERAS_2 and name[0] == "_"}
    plain = unique(v for v in held if isinstance(v, tf.Variable) and id(v) not in own)
    return plain if IS_KERAS_2 else plain + recurrent_states(model)


def global_seed_state() -> list[Any]:
    generator = global_state_of_this_thread().get("global_seed_generator")
    return [] if generator is None else [generator.state]


def unique(items: Iterable[Any]) -> list[Any]:
    return list({id(item): item for item in items}.values())


def keras_state_of_this_thread() -> Callable[[], None]:
    """Return a function that gives another thread this thread's global seeds and distribution.

    Keras keeps those for each thread apart.
    """
    own = global_state_of_this_thread()
    return lambda: global_state_of_this_thread().update(own)


def global_state_of_this_thread() -> dict[str, Any]:
    if IS_KERAS_2:
        return {}
    module = sys.modules.get("keras.src.backend.common.global_state")
    tracker = private(module, "GLOBAL_STATE_TRACKER", "Keras's global seed is not saved")
    return {} if tracker is None else vars(tracker)
