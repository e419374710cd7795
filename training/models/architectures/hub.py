"""Backbones for images and for text, through keras-hub, with a new head."""

from __future__ import annotations

import json
import re
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import PrivateAttr, field_validator

from ....callbacks.core.errors import BadInputError
from ....callbacks.storage.files import replacing
from ...data import tokens as tokenizers
from ...data.signature import TOKEN_IDS
from ...process.imports import import_extra
from .backbone import FEATURES, BackboneConfig, Pretrained

if TYPE_CHECKING:
    import keras

_KEPT_DEFINITION = "backbone"

HUB = "hf://"

# All that keras-hub reads to build a backbone and its image converter, without the weights.
_DEFINITIONS = ("config.json", "preprocessor_config.json", "image_converter.json", "metadata.json")


def names_a_preset(name: str) -> bool:
    """Return whether a model's name is one of the hub's, or a folder's."""
    if re.search(r":\w+$", name):  # module:function
        return False
    return "/" in name or name.startswith(("bert-", "distilbert-")) or _is_a_folder(name)


class HubPreset(BackboneConfig):
    pretrained: Pretrained = True
    _assets: Path | None = PrivateAttr(None)

    @field_validator("name")
    @classmethod
    def _in_full(cls, name: str) -> str:
        if _is_a_folder(name):
            return str(Path(name).expanduser().absolute())
        if not re.fullmatch(r"([\w.-]+/)?[\w.-]+", name.removeprefix(HUB)):
            raise ValueError(f"must be a folder or look like hf://owner/name, not {name!r}")
        return HUB + name.removeprefix(HUB)

    def build(self, input_shape: tuple[int, ...], num_classes: int) -> keras.Model:
        if input_shape != TOKEN_IDS:
            self.backbone_shape(input_shape)
        preset = Preset(self.name) if self.pretrained is True else self._definition
        backbone = preset.load("Backbone", load_weights=self.pretrained is True)
        self.load_file(backbone)
        if input_shape == TOKEN_IDS:
            return self._for_text(backbone, num_classes)
        return self._for_images(backbone, input_shape, num_classes)

    def tokenizer(self, max_length: int) -> tokenizers.Tokenizer:
        definition = self._definition.file("config.json")
        if definition is None:
            raise BadInputError(f"{self.name} has no config.json, so it is not a model.")
        most = json.loads(definition.read_text("utf-8")).get("max_position_embeddings", max_length)
        if max_length > most:
            raise BadInputError(f"data.max_length is {max_length}, and {self.name} takes {most}.")
        if self._assets is not None:
            return tokenizers.Tokenizer.read(self._assets / tokenizers.FILE)
        return tokenizers.Tokenizer.of_model(self.name, Preset(self.name).file)

    def save_assets(self, folder: Path) -> None:
        if self._assets is None:
            Preset(self.name).copy_definition(folder / _KEPT_DEFINITION)

    def with_assets(self, folder: Path) -> HubPreset:
        copy = self.model_copy()
        copy._assets = folder if (folder / _KEPT_DEFINITION / "config.json").exists() else None
        return copy

    @property
    def _definition(self) -> Preset:
        return Preset(self.name if self._assets is None else str(self._assets / _KEPT_DEFINITION))

    def _for_text(self, backbone: keras.Model, num_classes: int) -> keras.Model:
        import keras
        from keras import layers, ops

        names = set(backbone.input) if isinstance(backbone.input, dict) else set()
        is_encoder = "bert" in type(backbone).__name__.lower()
        if not is_encoder or names - {"segment_ids"} != {"token_ids", "padding_mask"}:
            raise BadInputError(
                f"{self.name} is a {type(backbone).__name__}. Text needs an encoder such as BERT."
            )
        if self.resize:
            raise BadInputError("model.resize is for images, and cannot be used with text.")
        ids = keras.Input(TOKEN_IDS, dtype="int32", name="token_ids")
        mask = ops.cast(ops.not_equal(ids, self.tokenizer(1).pad_id), "int32")
        inputs = {"token_ids": ids, "padding_mask": mask, "segment_ids": ops.zeros_like(ids)}
        outputs = backbone({name: inputs[name] for name in sorted(names)})
        # The usual heads: on BERT's own pooler, and else a hidden layer on the first token.
        is_pooled = isinstance(outputs, dict)
        x = layers.Identity(name=FEATURES)(outputs["pooled_output"] if is_pooled else outputs[:, 0])
        logits = self.head(x, num_classes, usual_layers=() if is_pooled else x.shape[-1:])
        return keras.Model(ids, logits, name=f"{backbone.name}_classifier")

    def _for_images(
        self, backbone: keras.Model, input_shape: tuple[int, ...], num_classes: int
    ) -> keras.Model:
        import keras
        import numpy as np

        from .input_layers import Preprocess

        takes_images = len(backbone.inputs) == 1 and backbone.inputs[0].ndim == 4
        if not takes_images or not isinstance(backbone.output, keras.KerasTensor):
            raise BadInputError(
                f"{self.name} is a {type(backbone).__name__}. Images need a backbone from images "
                "to one tensor of features."
            )
        if self.resize and backbone.input_shape[1] not in (None, self.resize):
            raise BadInputError(
                f"{self.name} takes only images of size {backbone.input_shape[1]}, to which they "
                "are resized. Remove model.resize."
            )
        converter = self._definition.load("ImageConverter")
        if converter is None:
            raise BadInputError(f"{self.name} does not say how its images are to be scaled.")
        # The converter is for values up to 255, and would also resize to the preset's own size.
        scale = 255 * np.ravel(1.0 if converter.scale is None else converter.scale)
        offset = np.ravel(0.0 if converter.offset is None else converter.offset)
        preprocess = Preprocess(scale.tolist(), offset.tolist(), name="preprocess")
        return self.with_head(preprocess, backbone, input_shape, num_classes)


def _is_a_folder(name: str) -> bool:
    """Return whether a model's name is a folder's.

    A run's config holds the full path, and stays valid once that folder has gone.
    """
    return (
        Path(name).is_absolute()
        or name.startswith((".", "~"))
        or Path(name, "config.json").exists()
    )


@dataclass(frozen=True)
class Preset:
    name: str

    def file(self, name: str) -> Path | None:
        """Return one of the model's files, or None if it has no such file."""
        if not self.name.startswith(HUB):
            if not Path(self.name).is_dir():
                raise BadInputError(f"model.name is {self.name}, and there is no such folder.")
            return Path(self.name, name) if Path(self.name, name).is_file() else None
        hub = import_extra("huggingface_hub", "transfer", self.name)
        repository = self.name.removeprefix(HUB)
        try:
            return Path(hub.hf_hub_download(repository, name))
        except Exception as error:  # The hub's client and its HTTP library each have their own.
            # A mirror's 404 lacks the hub's own headers, and the client wraps it.
            answers = (getattr(each, "response", None) for each in (error, error.__cause__))
            is_404 = any(getattr(answer, "status_code", None) == 404 for answer in answers)
            was_404 = not isinstance(hub.try_to_load_from_cache(repository, name), str | None)
            # With HF_HUB_OFFLINE the cache is the model. But to lack this file is to lowercase.
            is_not_kept = hub.constants.HF_HUB_OFFLINE and name != "tokenizer_config.json"
            if name == "config.json" or not (is_404 or was_404 or is_not_kept):
                raise self._failure(error, name) from error
            self.file("config.json")  # It fails too if the whole model is missing.
            return None

    def load(self, kind: str, **options: Any) -> Any:
        """Return the model's `Backbone` or its `ImageConverter`."""
        keras_hub = import_extra("keras_hub", "transfer", self.name)
        module = keras_hub.models if kind == "Backbone" else keras_hub.layers
        try:
            return getattr(module, kind).from_preset(self.name, **options)
        except Exception as error:
            raise self._failure(error) from error

    def copy_definition(self, folder: Path) -> None:
        """Write a preset without weights. Its `config.json` comes last, and shows it is whole."""
        folder.mkdir(exist_ok=True)
        for name in reversed(_DEFINITIONS):
            if source := self.file(name):
                with replacing(folder / name) as partial:
                    shutil.copyfile(source, partial)

    def _failure(self, error: Exception, file: str = "") -> BadInputError:
        cause = f" ({error.__cause__})" if file and error.__cause__ else ""
        problem = " ".join(f"{file and f'{file}: '}{type(error).__name__}: {error}{cause}".split())
        return BadInputError(f"{self.name} could not be loaded: {problem}")
