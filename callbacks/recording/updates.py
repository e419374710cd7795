"""Tapping an optimizer's update, for its gradients and for its weights before and after."""

from __future__ import annotations

import contextlib
from typing import Any, Callable, NamedTuple, Optional, Sequence

from ..backends import device
from ..backends.base import Tensor
from ..backends.variables import native
from ..compat import optimizers
from ..compat.patches import Patches
from ..compat.version import BACKEND, IS_KERAS_2, keras

# fitrig's strategies sum the replicas' gradients first, and give the sum to this method.
SUMMED_APPLY = "_fitrig_apply_summed"

Weights = Callable[[], Sequence[Tensor]]


class Update(NamedTuple):
    """An update that an optimizer is about to make.

    Attributes:
        variables: What it changes.
        gradients: One for each variable, or None. They are the whole batch's, and not yet clipped.
        scale: The loss scale by which the gradients must be divided, if any.
        weights: Returns the variables' values, which the update may overwrite.
    """

    variables: Sequence[Any]
    gradients: Sequence[Tensor | None]
    scale: Tensor | None
    weights: Weights


# It may return a function, which is called after the update with what returns the new weights.
Listener = Callable[[Update], Optional[Callable[[Weights], None]]]


def tap_updates(
    optimizer: Any, listen: Listener, patches: Patches, until: contextlib.ExitStack
) -> None:
    """Show each of an optimizer's updates to `listen`, until `patches` and `until` are undone."""
    if optimizers.is_torch_optimizer(optimizer):
        _tap_torch(optimizer, listen, until)
        return
    stock = BACKEND == "jax" and keras.optimizers.Optimizer.stateless_apply
    if IS_KERAS_2:
        method, tap = "apply_gradients", _apply_gradients
    elif stock and type(optimizer).stateless_apply is not stock:
        method, tap = "stateless_apply", _stateless_apply  # It may never call `apply`.
    else:
        method, tap = SUMMED_APPLY if SUMMED_APPLY in vars(optimizer) else "apply", _apply
    patches.set(optimizer, method, device.plain_python(tap(optimizer, method, listen)))


def _apply(optimizer: Any, method: str, listen: Listener) -> Callable[..., Any]:
    original = getattr(optimizer, method)

    def apply(grads: Sequence[Tensor], trainable_variables: Any = None, **more: Any) -> Any:
        given = None if trainable_variables is None else list(trainable_variables)
        variables = optimizers.variables_trained_by(optimizer) if given is None else given

        def weights() -> list[Tensor]:
            return [native(each) for each in variables]

        # The class's method: on many replicas, the optimizer's own also weights the loss.
        is_scaled, scale_loss = optimizers.scales_loss(optimizer), type(optimizer).scale_loss
        scale = scale_loss(optimizer, 1.0) if is_scaled else None
        summed = grads if method == SUMMED_APPLY else device.sum_over_replicas(grads)
        finish = listen(Update(variables, summed, scale, weights))
        result = original(grads, **more) if given is None else original(grads, given, **more)
        if finish is not None:
            finish(weights)
        return result

    return apply


def _stateless_apply(optimizer: Any, method: str, listen: Listener) -> Callable[..., Any]:
    original = getattr(optimizer, method)

    def stateless_apply(optimizer_variables: Any, grads: Any, trainable_variables: Any) -> Any:
        with keras.StatelessScope(list(zip(optimizer.variables, optimizer_variables))):
            scale = device.detach(optimizer.scale_loss(1.0), "float32")
        variables = optimizers.variables_trained_by(optimizer)
        finish = listen(Update(variables, grads, scale, lambda: trainable_variables))
        result = original(optimizer_variables, grads, trainable_variables)
        if finish is not None:
            finish(lambda: result[0])
        return result

    return stateless_apply


def _apply_gradients(optimizer: Any, method: str, listen: Listener) -> Callable[..., Any]:
    """On Keras 2.6, whose gradients are already unscaled, and whose new weights nobody needs."""
    original = getattr(optimizer, method)

    def apply_gradients(grads_and_vars: Any, *args: Any, **kwargs: Any) -> Any:
        pairs = list(grads_and_vars)  # It may be a `zip`, which can be read only once.
        gradients, variables = [pair[0] for pair in pairs], [pair[1] for pair in pairs]
        listen(Update(variables, device.sum_over_replicas(gradients), None, lambda: variables))
        return original(pairs, *args, **kwargs)

    return apply_gradients


def _tap_torch(optimizer: Any, listen: Listener, until: contextlib.ExitStack) -> None:
    weights = [each for group in optimizer.param_groups for each in group["params"]]
    waiting: list[Any] = []

    def before(*_: Any) -> None:
        waiting[:] = [listen(Update(weights, [w.grad for w in weights], None, lambda: weights))]

    def after(*_: Any) -> None:
        for finish in filter(None, waiting):
            finish(lambda: weights)

    until.callback(optimizer.register_step_pre_hook(before).remove)
    until.callback(optimizer.register_step_post_hook(after).remove)
