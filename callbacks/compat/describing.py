"""A model's layers, loss, metrics and seed as plain data that is the same in every process."""

from __future__ import annotations

import contextlib
import sys
import warnings
from typing import Any, Iterator, Mapping

from ..core.by_value import by_value, code_of_methods, is_a_setting, is_users_function
from ..core.plain_data import plain_data
from .layers import all_layers, global_state_of_this_thread
from .metrics import all_metrics
from .patches import Patches
from .version import IS_KERAS_2

# Keys of a config that hold automatic names, addresses or pickled code.
_UNSTABLE = {"name", "module", "registered_name", "shared_object_id", "function", "output_shape"}
_UNSTABLE |= {"build_config", "compile_config", "build_input_shape", "layers_with_keys"}
_WIRING = ("inbound_nodes", "input_layers", "output_layers")


def describe_layers(model: Any) -> list[dict[str, Any]]:
    """Return the class and the settings of the model and of each layer in it, without any name."""
    layers = all_layers(model)
    with serializing() as patches:
        for layer in layers:  # Each layer is described once, and not again inside its model.
            patches.set(layer, "get_config", dict)
        return list(map(_describe_layer, layers))


def describe_loss(model: Any) -> dict[str, Any]:
    """Return what the model was compiled with. Outputs go by position: their names may vary."""
    compiled = getattr(model, "compiled_loss" if IS_KERAS_2 else "_compile_loss", None)
    given = {
        "loss": getattr(model, "loss", None),
        "loss_weights": getattr(compiled, "_user_loss_weights", None),
    }
    lists = {k: list(v.values()) if isinstance(v, Mapping) else v for k, v in given.items()}
    return {key: by_value(value) for key, value in lists.items()}


def describe_metrics(model: Any) -> list[Any]:
    """Return the settings of each metric, with a hash of any code of the user's in it."""

    def described(metric: Any) -> Any:
        own = {k: v for k, v in vars(metric).items() if is_a_setting(k) or k == "_fn"}
        methods = (getattr(type(metric), name) for name in ("update_state", "result"))
        code = [by_value(each) for each in methods if is_users_function(each)]
        return [type(metric).__name__, code, by_value(own)]

    return list(map(described, all_metrics(model)))


def global_seed() -> int | None:
    """Return what `keras.utils.set_random_seed` was given or, on Keras 2.6, TensorFlow's seed."""
    if IS_KERAS_2:
        seed = sys.modules["tensorflow.python.eager.context"].global_seed()
    else:
        seed = global_state_of_this_thread().get("global_random_seed")
    return None if seed is None else int(seed)


def _describe_layer(layer: Any) -> dict[str, Any]:
    config: Any = {}
    with contextlib.suppress(Exception):  # A custom layer need not have a `get_config` that works.
        config = type(layer).get_config(layer)
        config = _stable(_with_numbered_wiring(config))
    functions = {k: by_value(v) for k, v in sorted(vars(layer).items()) if is_users_function(v)}
    return {
        **(config if isinstance(config, dict) else {}),
        "class": type(layer).__name__,
        "trainable": bool(layer.trainable),
        **code_of_methods(layer),
        **functions,
    }


def _with_numbered_wiring(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return a model's config, in which each connection names a layer by its position."""
    listed = config.get("layers")
    if not isinstance(listed, list) or not all(isinstance(each, dict) for each in listed):
        return dict(config)
    if not any(key in config for key in _WIRING):  # A Sequential's layers follow it anyway.
        return {key: value for key, value in config.items() if key != "layers"}
    numbers = {each.get("name"): f"#{number}" for number, each in enumerate(listed)}

    def numbered(value: Any) -> Any:
        if isinstance(value, dict):
            return numbered(value.get("keras_history", list(value.values())))
        if isinstance(value, (list, tuple)):
            return list(map(numbered, value))
        return numbers.get(value, value) if isinstance(value, str) else value

    wiring = {str(n): [e["class_name"], numbered(e["inbound_nodes"])] for n, e in enumerate(listed)}
    return {"wiring": {**wiring, **{key: numbered(config[key]) for key in _WIRING[1:]}}}


def _stable(value: Any, key: str = "") -> Any:
    if isinstance(value, Mapping):
        if value.get("class_name") in ("__lambda__", "SeedGenerator"):  # Its seed may be drawn.
            return value["class_name"]
        if key == "dtype":
            return value.get("config", {}).get("name")
        return {str(k): _stable(v, k) for k, v in value.items() if k not in _UNSTABLE}
    if isinstance(value, (list, tuple)) and any(isinstance(e, (Mapping, list)) for e in value):
        return plain_data([_stable(each) for each in value])
    return plain_data(value)


@contextlib.contextmanager
def serializing() -> Iterator[Patches]:
    """Let configs be taken with no warning, and with no import of TensorFlow."""
    with Patches() as patches, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Keras warns that a lambda cannot be loaded safely.
        # To serialize an initializer, Keras would import TensorFlow wherever that is installed.
        lazy = getattr(sys.modules.get("keras.src.utils.module_utils"), "tensorflow", None)
        if lazy is not None and "tensorflow" not in sys.modules:
            patches.set(lazy, "_available", False)
        yield patches
