"""The files of a published model: on the Hugging Face Hub, or in a folder laid out alike."""

from __future__ import annotations

import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...callbacks.core.errors import BadInputError
from ...callbacks.core.files import replacing
from ..extras import import_extra

HUB = "hf://"

# All that keras-hub reads to build a backbone and its image converter, without the weights.
_DEFINITIONS = ("config.json", "preprocessor_config.json", "image_converter.json", "metadata.json")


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
        try:
            return Path(hub.hf_hub_download(self.name.removeprefix(HUB), name))
        except Exception as error:  # The hub's client and its HTTP library each have their own.
            if name == "config.json":
                raise self._failure(error) from error
            self.file("config.json")  # It fails too if the fault is not with this one file.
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

    def _failure(self, error: Exception) -> BadInputError:
        problem = " ".join(str(error).split())
        return BadInputError(f"{self.name} could not be loaded: {type(error).__name__}: {problem}")
