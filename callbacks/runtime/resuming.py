"""Getting Keras's own `fit` ready to carry on from a checkpoint."""

from __future__ import annotations

from typing import Any, Mapping

from .patches import Patches
from .stack import BACKEND, IS_KERAS_2


def start_at_epoch(model: Any, epoch: int, patches: Patches) -> None:
    """Make the `fit` that is beginning skip to an epoch, as `BackupAndRestore` does."""
    if IS_KERAS_2:
        patches.set(model, "_maybe_load_initial_epoch_from_ckpt", lambda given: max(given, epoch))
    else:
        patches.set(model, "_initial_epoch", epoch)


def build_optimizer(model: Any) -> None:
    """Make the optimizer's variables. Weights loaded before that would leave its state behind."""
    optimizer = model.optimizer
    if optimizer is None or not model.built:
        return
    with model.distribute_strategy.scope() if BACKEND == "tensorflow" else Patches():
        if IS_KERAS_2:
            optimizer._create_all_weights(model.trainable_variables)
        elif not optimizer.built:
            optimizer.build(model.trainable_variables)


def data_of_fit(fit_locals: Mapping[str, Any]) -> Any:
    """Return the tf.data.Dataset that `fit` is reading, or None. Callbacks are not given it."""
    if IS_KERAS_2:
        return getattr(fit_locals.get("data_handler"), "_dataset", None)
    return getattr(fit_locals.get("epoch_iterator"), "_distributed_dataset", None)


def trace_step(model: Any, dataset: Any) -> None:
    """Trace the step without running it: on TensorFlow, only that makes the late variables."""
    if dataset is None or BACKEND != "tensorflow":
        return
    import tensorflow as tf

    def step(batch: Any) -> None:
        model.distribute_strategy.run(model.train_step, args=(batch,))

    tf.function(step, autograph=IS_KERAS_2).get_concrete_function(dataset.element_spec)
