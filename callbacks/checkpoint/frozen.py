"""Finding the weights that a checkpoint can leave out, and storing each of them once."""

from __future__ import annotations

import math
from pathlib import Path
from typing import Any, Mapping, Sequence

import numpy as np

from ..backends import variables
from ..backends.checksums import checksums
from ..compat.layers import is_variable
from ..compat.saving import saved_layers
from ..storage.files import read_if_present, replacing, write_large
from .frozen_files import file_name

# A smaller weight, such as a bias or a moving mean, is not worth a file.
_FEWEST_VALUES = 2**12


class FrozenWeights:
    """Follows a model's large weights that are not trainable, for one call to `fit`.

    Each save compares their checksums with the first ones. A weight that has changed, or has been
    unfrozen, is in every checkpoint from then on.

    Args:
        folder: The run's `frozen/`; None on a worker that writes nothing.
    """

    def __init__(self, folder: Path | None) -> None:
        self._folder = folder
        self._first_checksums: dict[int, Any] = {}
        self._changed: set[int] = set()
        self._files: dict[int, list[Any]] = {}

    def watch(self, model: Any) -> None:
        """Note the weights before the first step, so that none that steps change is stored."""
        self._unchanged(model.weights)

    def left_out(self, model: Any, sources: Mapping[str, Any]) -> dict[str, list[Any]]:
        """Return the file, the type and the shape of each dataset that a checkpoint need not have.

        A file that is not yet in the folder is written now.
        """
        for weight in self._unchanged(model.weights):
            if id(weight) not in self._files:
                self._files[id(weight)] = self._store(weight)
        known = self._files.keys() - self._changed
        return {name: self._files[id(each)] for name, each in sources.items() if id(each) in known}

    def _unchanged(self, weights: Sequence[Any]) -> list[Any]:
        self._changed.update(id(e) for e in weights if e.trainable and id(e) in self._files)
        frozen = [each for each in weights if not each.trainable and id(each) not in self._changed]
        frozen = [e for e in frozen if math.prod(e.shape) >= _FEWEST_VALUES and e.dtype != "string"]
        for weight, checksum in zip(frozen, checksums(frozen)):
            if self._first_checksums.setdefault(id(weight), checksum) != checksum:
                self._changed.add(id(weight))
        return [each for each in frozen if id(each) not in self._changed]

    def _store(self, weight: Any) -> list[Any]:
        array = np.ascontiguousarray(variables.view(weight))  # All workers must gather it.
        content = array.reshape(-1).view(np.uint8).data
        name = file_name(content)
        if (
            self._folder is not None
            and file_name(read_if_present(self._folder / name) or b"") != name
        ):
            self._folder.mkdir(exist_ok=True)
            with replacing(self._folder / name) as partial:
                write_large(partial, content)
        return [name, array.dtype.name, list(array.shape)]


def lora_parts(model: Any, sources: Mapping[str, Any]) -> dict[str, tuple[Any, Any, Any, float]]:
    """Return the kernel, the two adapters and the scale of each dataset that is their sum."""
    computed = [name for name, source in sources.items() if not is_variable(source)]
    layers, found = saved_layers(model) if computed else {}, {}
    for name in computed:
        parts = _parts_of(layers.get(name.rpartition("/")[0]))
        if parts is not None and tuple(parts[0].shape) == tuple(sources[name].shape):
            found[name] = parts
    return found


def _parts_of(layer: Any) -> tuple[Any, Any, Any, float] | None:
    """Only of Keras's own layers is it known how they add their adapters."""
    is_stock = getattr(type(layer), "save_own_variables", int).__module__.startswith("keras.")
    if not (is_stock and getattr(layer, "lora_enabled", False)) or layer.quantization_mode:
        return None
    name = "embeddings" if hasattr(layer, "lora_embeddings_a") else "kernel"
    kernel = next((each for each in layer.weights if each.name == name), None)
    a, b = (getattr(layer, f"lora_{name}_{part}", None) for part in "ab")
    if not all(map(is_variable, (kernel, a, b))):
        return None
    return kernel, a, b, getattr(layer, "lora_alpha", layer.lora_rank) / layer.lora_rank
