"""Single private names of Keras's, each behind a function that says what it is for."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import keras
from keras.src.backend.common.masking import get_keras_mask, set_keras_mask
from keras.src.optimizers.base_optimizer import BaseOptimizer
from keras.src.trainers import data_adapters

from ...callbacks.compat.patches import Patches
from ...callbacks.core.errors import BadInputError

# Keras's versions for TensorFlow would have the replicas meet, which they cannot inside a `cond`.
_UPDATE_METHODS = (
    "_apply_weight_decay",
    "_backend_increment_gradient_accumulators",
    "_backend_maybe_overwrite_model_variables",
    "_backend_update_step",
    "_overwrite_model_variables_with_average_value",
)


def is_tf_dataset(x: Any) -> bool:
    return bool(data_adapters.is_tf_dataset(x))


def is_torch_or_grain_loader(x: Any) -> bool:
    return bool(data_adapters.is_torch_dataloader(x) or data_adapters.is_grain_dataset(x))


def evaluation_dataset(x: Any) -> Any:
    """Return the `tf.data.Dataset` that `model.evaluate` would make of an input."""
    try:
        return data_adapters.get_data_adapter(x, batch_size=32, shuffle=False).get_tf_dataset()
    except (TypeError, ValueError) as error:
        raise BadInputError(f"Cannot read the data: {error}") from None


def mask_of(tensor: Any) -> Any:
    return getattr(tensor, "_keras_mask", None)


def one_sample_of(batch: Any, at: int) -> Any:
    """Return one sample as a batch. Each tensor keeps its mask, and a softmax its logits."""

    def take(tensor: Any) -> Any:
        if not getattr(tensor, "shape", ()):
            return tensor
        sample = tensor[at : at + 1]
        if (mask := get_keras_mask(tensor)) is not None:
            set_keras_mask(sample, mask[at : at + 1])
        if is_probabilities(tensor):
            sample._keras_logits = tensor._keras_logits[at : at + 1]
        return sample

    return keras.tree.map_structure(take, batch)


def is_probabilities(tensor: Any) -> bool:
    """Return whether a softmax or a sigmoid has given this tensor."""
    return hasattr(tensor, "_keras_logits")


def batch_moments(layer: keras.layers.BatchNormalization, inputs: Any, mask: Any) -> Any:
    """Return the mean and the variance that a batch norm would use in training."""
    return layer._moments(inputs, mask)


def move_to_current_device(variable: keras.Variable) -> None:
    variable._initialize(variable.numpy())


def build_for_training(model: keras.Model, batch: Any) -> None:
    """Make the variables of the model, its losses, its metrics and its optimizer."""
    model._symbolic_build(data_batch=batch)


def skip_build_in_fit(model: keras.Model, patches: Patches) -> None:
    """Keep `fit` on TensorFlow from reading a batch to build the model under a strategy."""
    patches.set(model, "_maybe_symbolic_build", lambda **named: None)


def update_each_replica_alone(optimizer: keras.Optimizer, patches: Patches) -> None:
    """Have an optimizer update its variables as it would without a strategy."""
    for name in _UPDATE_METHODS:
        module = getattr(getattr(optimizer, name, None), "__module__", "")
        if module.startswith("keras.src.backend.") and hasattr(BaseOptimizer, name):
            patches.set(optimizer, name, getattr(BaseOptimizer, name).__get__(optimizer))
    if hasattr(optimizer, "_tf_apply"):
        patches.set(optimizer, "_tf_apply", optimizer._common_apply)


@functools.cache
def patch_models_under(
    strategies: tuple[type, ...], make_function: Callable[..., Any], build: Callable[..., None]
) -> None:
    """Replace two methods of the class `keras.Model`, for models under these types of strategy.

    A strategy is never shown the model, so no single model can be patched instead.

    Args:
        strategies: Under any other, the methods do what they did.
        make_function: Takes the model and its step, and returns its train or test function.
        build: Takes Keras's method that builds a model from its data, and then its arguments.
    """

    def replace(name: str, replacement: Callable[..., Any]) -> None:
        stock = getattr(keras.Model, name)

        @functools.wraps(stock)
        def method(model: Any, *args: Any, **kwargs: Any) -> Any:
            if isinstance(model.distribute_strategy, strategies):
                return replacement(stock, model, *args, **kwargs)
            return stock(model, *args, **kwargs)

        setattr(keras.Model, name, method)

    replace("_make_function", lambda _, model, step: make_function(model, step))
    replace("_maybe_symbolic_build", build)
