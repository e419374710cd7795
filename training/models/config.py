"""The keys that every model has."""

from __future__ import annotations

import abc
from typing import TYPE_CHECKING

from ..config.fields import Choice

if TYPE_CHECKING:
    import keras


class ModelConfig(Choice, abc.ABC):
    """A model is a subclass with its own keys and a `build`, listed in `catalog.py`."""

    @abc.abstractmethod
    def build(self, input_shape: tuple[int, ...], num_classes: int) -> keras.Model:
        """Return a model that gives logits. Import Keras in here, so that configs load quickly."""
