"""What an evaluation may change in a model and around it, and putting that back."""

from __future__ import annotations

from typing import Any, Sequence

import numpy as np

from ..backends import device, variables
from ..backends.saved_state import sync
from ..compat.layers import recurrent_states
from ..compat.metrics import all_metrics
from ..compat.random_state import global_states, restore_global
from ..compat.stock_callbacks import ema_swaps, forget_swap

# A larger variable that is not trained is taken to be a frozen weight.
_LARGEST_KEPT_VARIABLE = 2**16


class BeforeEvaluation:
    """A copy of the random state, and of the variables that an evaluation may write.

    Those are the metrics, the states of stateful layers, and small variables that are not trained,
    such as the seeds of layers that also sample in tests.

    Args:
        model: The model.
        callbacks: Those that the evaluation will have. `SwapEMAWeights` on TensorFlow swaps by
            adding and subtracting, which rounds the weights. So with it, all of them are copied.
    """

    def __init__(self, model: Any, callbacks: Sequence[Any] = ()) -> None:
        self._model = model
        sync(model)
        self._random = global_states()
        self._swaps = ema_swaps(callbacks)
        groups = variables.state_variables(model)
        held = (*groups["model"], *groups["untracked"], *groups["random"])
        kept = [v for v in held if not v.trainable and np.prod(v.shape) <= _LARGEST_KEPT_VARIABLE]
        kept += [variable for metric in all_metrics(model) for variable in metric.variables]
        kept += recurrent_states(model)
        if self._swaps:
            kept += [*model.trainable_variables, *groups["optimizer"]]
        parts = (part for v in kept for part in device.on_each_replica(variables.native(v)) or [v])
        self._values = [(part, np.array(variables.view(part))) for part in parts]
        self._modes = [(m, m.training) for m in getattr(model, "modules", tuple)()]  # PyTorch's.

    def restore(self) -> None:
        sync(self._model)  # The step's state would otherwise be copied over these values later.
        restore_global(self._random)
        for variable, value in self._values:
            variable.assign(value)
        for module, is_training in self._modes:
            module.training = is_training
        for callback in self._swaps:
            forget_swap(callback)
