"""What the models made of a published backbone and a new head share."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import BeforeValidator

from ....callbacks.core.errors import BadInputError
from ...fields.sections import Count, Counts, Share
from ...fields.yaml_files import SWITCHES
from .config import ModelConfig

if TYPE_CHECKING:
    import keras

# The layer whose output is all that the head sees.
FEATURES = "head_pool"


def _switch_or_path(value: Any) -> bool | str:
    if isinstance(value, bool):
        return value
    if value is None or isinstance(value, int | float | list | dict) or value == "":
        raise ValueError(f"must be true, false or the path of a weights file, not {value!r}")
    return SWITCHES.get(str(value).lower(), str(Path(value).expanduser()))


Pretrained = Annotated[bool | str, BeforeValidator(_switch_or_path)]


class BackboneConfig(ModelConfig):
    pretrained: Pretrained = False
    """Whether to download the published weights; or a Keras weights file of the backbone."""
    resize: Count | None = None
    """The side to resize images to. Most of `keras.applications` need 32 or more."""
    dropout: Share = 0.0
    """Before the last layer."""
    extra_layers: Counts | None = None
    """The widths of hidden layers in the head, in place of any usual one."""
    cache_features: bool = True
    """Whether to compute a frozen backbone's features only once."""

    def for_checkpoints(self) -> ModelConfig:
        return self.model_copy(update={"pretrained": False})

    def backbone_shape(self, input_shape: tuple[int, ...]) -> tuple[int, int, int]:
        """Return the shape of the images that the backbone gets."""
        if len(input_shape) != 3 or input_shape[-1] not in (1, 3):
            raise BadInputError(
                f"{self.name} needs images (height, width, 1 or 3 channels), and a sample has the "
                f"shape {input_shape}."
            )
        return self.resize or input_shape[0], self.resize or input_shape[1], 3

    def load_file(self, backbone: keras.Model) -> None:
        """Load the weights file that `pretrained` names, if it names one."""
        if not isinstance(self.pretrained, str):
            return
        try:
            backbone.load_weights(self.pretrained)
        except (OSError, ValueError) as error:
            problem = " ".join(str(error).split())[:300]
            raise BadInputError(
                f"model.pretrained is {self.pretrained!r}, which cannot be read as the weights of "
                f"{self.name} without its head: {problem}"
            ) from None

    def with_head(
        self,
        preprocess: keras.Layer,
        backbone: keras.Model,
        input_shape: tuple[int, ...],
        num_classes: int,
    ) -> keras.Model:
        """Return the whole model, from images in [0, 1] to logits."""
        import keras
        from keras import layers

        size = self.backbone_shape(input_shape)[:2]
        if None not in backbone.input_shape[1:3]:
            size = backbone.input_shape[1:3]
        x = images = keras.Input(input_shape, name="images")
        if size != input_shape[:2]:
            # Not `Resizing`: on Keras 3.15 its default, training=True, reaches later layers.
            x = keras.ops.image.resize(x, size)
        x = backbone(preprocess(x))
        pools = {4: layers.GlobalAveragePooling2D, 3: layers.GlobalAveragePooling1D}
        features = pools.get(x.ndim, layers.Identity)(name=FEATURES)(x)
        logits = self.head(features, num_classes)
        return keras.Model(images, logits, name=f"{backbone.name}_classifier")

    def head(self, x: Any, num_classes: int, usual_layers: Sequence[int] = ()) -> Any:
        """Return the logits for features. `usual_layers` stand in for absent `extra_layers`."""
        from keras import layers

        sizes = usual_layers if self.extra_layers is None else self.extra_layers
        for number, units in enumerate(sizes, start=1):
            x = layers.Dense(units, activation="relu", name=f"head_dense_{number}")(x)
        if self.dropout:
            x = layers.Dropout(self.dropout, name="head_dropout")(x)
        return layers.Dense(num_classes, name="logits")(x)
