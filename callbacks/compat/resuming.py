"""Getting Keras's own `fit` ready to carry on from a checkpoint."""

from __future__ import annotations

import contextlib
from typing import Any, Iterable, Sequence

from .optimizers import all_optimizers
from .patches import Patches
from .random_state import global_states, restore_global
from .version import BACKEND, IS_KERAS_2, keras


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
    with scope_of(model):
        if IS_KERAS_2:
            optimizer._create_all_weights(model.trainable_variables)
        elif not optimizer.built:
            optimizer.build(model.trainable_variables)


def what_optimizers_train(model: Any) -> list[list[int] | None]:
    """Return, for each optimizer that is built, where its variables are among the model's."""
    places = {id(variable): place for place, variable in enumerate(model.variables)}
    trained: list[list[int] | None] = []
    for optimizer in all_optimizers(model):
        own = getattr(optimizer, "_trainable_variables", ())
        is_known = getattr(optimizer, "built", False) and all(id(each) in places for each in own)
        trained.append([places[id(each)] for each in own] if is_known else None)
    return trained


def build_optimizers(model: Any, trained: Sequence[Sequence[int] | None]) -> None:
    """Build each optimizer as it was. A custom step, such as a GAN's, does that only as it runs."""
    known = model.variables
    with scope_of(model):
        for optimizer, places in zip(all_optimizers(model), trained):
            if places and not optimizer.built:
                optimizer.build([known[place] for place in places])


def first_values_of(optimizer: Any) -> list[tuple[Any, Any]]:
    """Return each variable of an optimizer, with the value that it was built with."""
    if not optimizer.built:
        return []
    twin = type(optimizer).from_config(optimizer.get_config())
    twin.build(optimizer._trainable_variables)
    return list(zip(optimizer.variables, twin.variables))


def trace_step(model: Any, dataset: Any) -> None:
    """Trace the step without running it: on TensorFlow, only that makes the late variables."""
    if dataset is None or BACKEND != "tensorflow":
        return
    import tensorflow as tf

    def step(batch: Any) -> None:
        model.distribute_strategy.run(model.train_step, args=(batch,))

    with Patches() as patches:
        if model.distribute_strategy.num_replicas_in_sync > 1:
            # An update makes no variables, and Keras cannot trace one that replicas accumulate.
            for optimizer in all_optimizers(model):
                if getattr(optimizer, "built", False):
                    patches.set(optimizer, "apply", lambda *args, **kwargs: None)
        tf.function(step, autograph=IS_KERAS_2).get_concrete_function(dataset.element_spec)


def rehearse_ddp(model: Any, batch: Any, changing: Iterable[Any]) -> None:
    """Run a trial step through PyTorch's DDP, and then restore what the step has changed.

    DDP groups the gradients anew after its first step. With three workers or more, that decides in
    which order they are added, and so how a resumed run's first step is rounded.

    Args:
        model: The model, which Keras has wrapped.
        batch: Any of its batches.
        changing: The variables that a forward pass may change.
    """
    is_stock = type(model).train_step is keras.Model.train_step
    if getattr(model, "ddp_model", None) is None or not is_stock:
        return
    tensors = [*(variable.value for variable in changing), *model.buffers()]
    values, drawn = [tensor.detach().clone() for tensor in tensors], global_states()
    x, y, weights = keras.utils.unpack_x_y_sample_weight(batch)
    with keras.SymbolicScope():  # So that an `OutfeedQueue` takes no entry.
        predicted = model.ddp_model(x, training=True)
        model.compute_loss(x=x, y=y, y_pred=predicted, sample_weight=weights).backward()
    model.zero_grad()
    for tensor, value in zip(tensors, values):
        tensor.detach().copy_(value)
    restore_global(drawn)


def scope_of(model: Any) -> Any:
    """Return the context in which a model's variables must be made."""
    is_tensorflow = BACKEND == "tensorflow"
    return model.distribute_strategy.scope() if is_tensorflow else contextlib.nullcontext()
