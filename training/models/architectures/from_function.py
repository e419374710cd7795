"""A user's own model, named as `module:function`."""

from __future__ import annotations

import inspect
from typing import TYPE_CHECKING

from pydantic import Field

from ....callbacks.core.errors import BadInputError
from ....callbacks.core.secrets import HIDDEN
from ...fields.sections import Params
from ...process.imports import import_function
from .config import ModelConfig

if TYPE_CHECKING:
    import keras


class FromFunction(ModelConfig):
    params: Params = Field(default_factory=dict)
    """The function's arguments, after `input_shape` and `num_classes`."""

    def build(self, input_shape: tuple[int, ...], num_classes: int) -> keras.Model:
        import keras

        function = import_function(self.name, "model.name")
        # A run's own config has no secrets. To predict, the function must do without them.
        params = {key: value for key, value in self.params.items() if value != HIDDEN}
        try:
            inspect.signature(function).bind(input_shape, num_classes, **params)
        except TypeError as error:
            raise BadInputError(
                f"{self.name} cannot be called with (input_shape, num_classes, **model.params): "
                f"{error}."
            ) from None
        model = function(input_shape, num_classes, **params)
        if not isinstance(model, keras.Model):
            raise BadInputError(f"{self.name} returned {type(model).__name__}, not a Keras model.")
        return model
