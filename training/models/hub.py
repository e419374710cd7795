"""Image backbones from the Hugging Face Hub, through keras-hub, with a new head."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING, Any

from pydantic import field_validator

from ...callbacks.core.errors import BadInputError
from .backbone import BackboneConfig, Pretrained

if TYPE_CHECKING:
    import keras


class HubPreset(BackboneConfig):
    pretrained: Pretrained = True

    @field_validator("name")
    @classmethod
    def _owner_and_name(cls, name: str) -> str:
        if not re.fullmatch(r"hf://[\w.-]+/[\w.-]+", name):
            raise ValueError(f"must look like hf://owner/name, not {name!r}")
        return name

    def build(self, input_shape: tuple[int, ...], num_classes: int) -> keras.Model:
        import keras
        import numpy as np

        from .input_layers import Preprocess

        self.backbone_shape(input_shape)
        hub = _import_keras_hub(self.name)
        backbone = self._fetch(hub.models.Backbone, load_weights=self.pretrained is True)
        takes_images = len(backbone.inputs) == 1 and backbone.inputs[0].ndim == 4
        if not takes_images or not isinstance(backbone.output, keras.KerasTensor):
            raise BadInputError(
                f"{self.name} is a {type(backbone).__name__}. Only a backbone from images to one "
                "tensor of features can be given a head."
            )
        if self.resize and backbone.input_shape[1] not in (None, self.resize):
            raise BadInputError(
                f"{self.name} takes only images of size {backbone.input_shape[1]}, to which they "
                "are resized. Remove model.resize."
            )
        self.load_file(backbone)
        converter = self._fetch(hub.layers.ImageConverter)
        if converter is None:
            raise BadInputError(f"{self.name} does not say how its images are to be scaled.")
        # The converter is for values up to 255, and would also resize to the preset's own size.
        scale = 255 * np.ravel(1.0 if converter.scale is None else converter.scale)
        offset = np.ravel(0.0 if converter.offset is None else converter.offset)
        preprocess = Preprocess(scale.tolist(), offset.tolist(), name="preprocess")
        return self.with_head(preprocess, backbone, input_shape, num_classes)

    def _fetch(self, kind: Any, **options: Any) -> Any:
        try:
            return kind.from_preset(self.name, **options)
        except Exception as error:  # The hub's client and its HTTP library each have their own.
            problem = " ".join(str(error).split())
            raise BadInputError(
                f"{self.name} could not be loaded: {type(error).__name__}: {problem}"
            ) from error


def _import_keras_hub(name: str) -> Any:
    try:
        import keras_hub
    except (ImportError, AttributeError) as error:  # With another Keras, it fails either way.
        raise BadInputError(
            f"{name} needs keras-hub, which cannot be imported: {error}. Install it, and the "
            "Keras that it works with: pip install '.[transfer]'"
        ) from None
    return keras_hub
