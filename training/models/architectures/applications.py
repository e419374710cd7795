"""The models of `keras.applications`, with a new head."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ....callbacks.core.errors import BadInputError
from .backbone import BackboneConfig

if TYPE_CHECKING:
    import keras

_STD = (0.229, 0.224, 0.225)
_MEAN = (0.485, 0.456, 0.406)
# What each family's `preprocess_input` does, restated for images in [0, 1]: scale, offset, BGR.
_BYTES = ([255.0], [0.0], False)
_SIGNED = ([2.0], [-1.0], False)
_CAFFE = ([255.0], [-103.939, -116.779, -123.68], True)
_TORCH = ([1 / s for s in _STD], [-m / s for m, s in zip(_MEAN, _STD, strict=True)], False)

# Listed here so that a misspelt name is found without importing Keras.
APPLICATIONS = {
    **{f"ConvNeXt{size}": _BYTES for size in ("Tiny", "Small", "Base", "Large", "XLarge")},
    **{f"DenseNet{depth}": _TORCH for depth in (121, 169, 201)},
    **{f"EfficientNetB{size}": _BYTES for size in range(8)},
    **{f"EfficientNetV2{size}": _BYTES for size in ("B0", "B1", "B2", "B3", "S", "M", "L")},
    **dict.fromkeys(("InceptionResNetV2", "InceptionV3", "Xception"), _SIGNED),
    **dict.fromkeys(("MobileNet", "MobileNetV2", "NASNetLarge", "NASNetMobile"), _SIGNED),
    **dict.fromkeys(("MobileNetV3Small", "MobileNetV3Large"), _BYTES),
    **{f"ResNet{depth}": _CAFFE for depth in (50, 101, 152)},
    **{f"ResNet{depth}V2": _SIGNED for depth in (50, 101, 152)},
    **dict.fromkeys(("VGG16", "VGG19"), _CAFFE),
}


class Application(BackboneConfig):
    def build(self, input_shape: tuple[int, ...], num_classes: int) -> keras.Model:
        import keras

        from .input_layers import Preprocess

        shape = self.backbone_shape(input_shape)
        try:
            backbone = getattr(keras.applications, self.name)(
                include_top=False, weights=None, input_shape=shape
            )
        except ValueError as error:
            raise BadInputError(
                f"{self.name} cannot take images of shape {shape}: {error} "
                "Set model.resize to a size that it takes."
            ) from None
        if self.pretrained is True:
            _copy_weights(self._download(shape), backbone)
        self.load_file(backbone)
        preprocess = Preprocess(*APPLICATIONS[self.name], name="preprocess")
        return self.with_head(preprocess, backbone, input_shape, num_classes)

    def _download(self, shape: tuple[int, ...]) -> keras.Model:
        import keras

        try:
            return getattr(keras.applications, self.name)(
                include_top=False, weights="imagenet", input_shape=shape
            )
        except Exception as error:  # Keras raises a bare Exception when a download fails.
            raise BadInputError(
                f"The ImageNet weights of {self.name} could not be downloaded: {error}. "
                "Without a network, set model.pretrained to the path of a weights file."
            ) from None


def _copy_weights(source: keras.Model, target: keras.Model) -> None:
    """Copy into a model built without weights, since that is what loads the checkpoints.

    EfficientNet has one more `Rescaling`, after its `Normalization`, when it is built with
    ImageNet's weights. That factor goes into the variance.
    """
    import numpy as np
    from keras import layers

    target.set_weights(source.get_weights())
    has_more = len(source.layers) > len(target.layers)
    for index, layer in enumerate(target.layers):
        if isinstance(layer, layers.Normalization) and layer.weights:
            if has_more:
                scale = np.array(source.layers[index + 1].scale)
                layer.adapt_variance.assign(layer.adapt_variance.numpy() / scale**2)
            layer.finalize_state()
