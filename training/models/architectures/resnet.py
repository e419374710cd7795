"""The residual networks for small images, of 6n + 2 layers."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ....callbacks.core.errors import BadInputError
from ...fields.sections import Count
from .config import ModelConfig

if TYPE_CHECKING:
    import keras


class ResNet(ModelConfig):
    width: Count = 16
    """The channels of the first of three stages."""

    def build(self, input_shape: tuple[int, ...], num_classes: int) -> keras.Model:
        import keras
        from keras import layers

        if len(input_shape) != 3:
            raise BadInputError(
                f"{self.name} needs images (height, width, channels), and a sample has the shape "
                f"{input_shape}. Try --model.name=mlp."
            )
        blocks = (int(self.name.removeprefix("resnet")) - 2) // 6
        images = keras.Input(input_shape, name="images")
        x = layers.ReLU(name="stem_relu")(_convolve(images, self.width, 3, 1, "stem_{}"))
        for stage in range(3):
            for block in range(blocks):
                stride = 2 if stage and not block else 1
                x = _block(x, self.width * 2**stage, stride, f"stage{stage + 1}_block{block + 1}")
        x = layers.GlobalAveragePooling2D(name="pool")(x)
        return keras.Model(images, layers.Dense(num_classes, name="logits")(x), name=self.name)


def _block(x: Any, filters: int, stride: int, name: str) -> Any:
    from keras import layers

    y = _convolve(x, filters, 3, stride, name + "_{}1")
    y = _convolve(layers.ReLU(name=f"{name}_relu1")(y), filters, 3, 1, name + "_{}2")
    if stride > 1:
        if x.shape[-1] < 16:  # On so few channels, oneDNN crashes in a strided 1x1's gradient.
            x, stride = layers.MaxPooling2D(1, stride, name=f"{name}_shortcut_stride")(x), 1
        x = _convolve(x, filters, 1, stride, name + "_shortcut_{}")
    return layers.ReLU(name=f"{name}_relu2")(layers.Add(name=f"{name}_add")([x, y]))


def _convolve(x: Any, filters: int, size: int, stride: int, name: str) -> Any:
    from keras import layers

    x = layers.Conv2D(
        filters,
        size,
        stride,
        "same",
        use_bias=False,
        kernel_initializer="he_normal",
        name=name.format("conv"),
    )(x)
    # Keras's momentum of 0.99 leaves the statistics of a short run far behind.
    return layers.BatchNormalization(momentum=0.9, epsilon=1e-5, name=name.format("norm"))(x)
