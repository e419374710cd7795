"""Variables that only training makes. A resume must make them before it can load their values."""

from __future__ import annotations

import contextlib
from typing import Any, Sequence

from ..compat.layers import all_layers
from ..compat.optimizers import all_optimizers
from ..compat.packing import pack, unpack
from ..compat.resuming import scope_of
from ..compat.version import BACKEND, IS_KERAS_2, keras


class LateVariables:
    """Notes, as a call to `fit` begins, which of the model's layers are still to be built."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._is_followed = not IS_KERAS_2 and isinstance(model, keras.Model)
        layers = all_layers(model)[1:] if self._is_followed else []
        self._unbuilt = [layer for layer in layers if not layer.built]
        self._at_begin = list(model.variables) if self._is_followed else []
        self._optimizers = all_optimizers(model) if self._is_followed else []
        self._first_layout: list[Any] | None = None

    def after_first_execution(self) -> None:
        if self._is_followed:
            self._first_layout = self._layout()
            if BACKEND == "tensorflow" and not self._model.run_eagerly:  # A resume traces the step.
                self._at_begin = list(self._model.variables)

    def build_configs(self) -> list[Any]:
        """Return how each of those layers has been built since, in a form that can be saved."""
        return list(map(_build_config, self._unbuilt))

    def build(self, configs: Sequence[Any]) -> None:
        """Build the layers as `build_configs` has described them."""
        if len(configs) == len(self._unbuilt):
            with scope_of(self._model):
                for layer, config in zip(self._unbuilt, configs):
                    if config is not None and not layer.built:
                        layer.build_from_config(unpack(config))

    def why_not_restorable(self) -> str | None:
        """Return why this script, when it is run again, would not have the present variables."""
        if self._first_layout is None:
            return None
        rebuilt = (v for layer in self._unbuilt if _build_config(layer) for v in layer.variables)
        known = set(map(id, (*self._at_begin, *rebuilt)))
        for variable in self._model.variables:
            if id(variable) not in known:
                return (
                    f"the variable {variable.path} was made during training, and by no layer's "
                    "`build`. Make it before `fit`"
                )
        is_replaced = list(map(id, all_optimizers(self._model))) != list(map(id, self._optimizers))
        if is_replaced and self._layout() != self._first_layout:
            return (
                "the model has been given another kind of optimizer, or other weights to train, "
                "inside `fit`. Compile it between two calls of `fit` instead"
            )
        return None

    def _layout(self) -> list[Any]:
        optimizers = all_optimizers(self._model)
        return [(type(each), [tuple(v.shape) for v in each.variables]) for each in optimizers]


def _build_config(layer: Any) -> Any:
    with contextlib.suppress(TypeError):
        return pack(layer.get_build_config()) if layer.built else None
    return None
