"""What a model takes and gives. A run's assets and an export hold it, so that they need no data."""

from __future__ import annotations

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...callbacks.core.errors import BadInputError
from ...callbacks.storage import json_files
from ...callbacks.storage.files import write_text
from . import tokens as tokenizers
from .pixels import PixelRule

Shape = tuple[int | None, ...]

TOKEN_IDS: Shape = (None,)

_CLASS_NAMES, _INPUTS = "class_names.json", "inputs.json"
# Runs of 0.1 have no rule. These ranges round as those runs did, which was down to a whole byte.
_RULE_OF_VERSION_0_1 = PixelRule((127.5, 127.5 + 255 * 256), (0.499, 255.499), None, False)


@dataclass(frozen=True)
class Signature:
    """The shape and the dtype of one stored sample, and the class names in the logits' order.

    Attributes:
        crops: Whether an image of another aspect ratio is cut to its middle, or else stretched.
        pixels: How image files become bytes.
    """

    shape: Shape
    dtype: str
    class_names: list[str]
    crops: bool = True
    tokenizer: tokenizers.Tokenizer | None = None
    pixels: PixelRule = PixelRule()  # noqa: RUF009

    @classmethod
    def read(cls, folder: Path) -> Signature:
        names, inputs = (_read(folder, name) for name in (_CLASS_NAMES, _INPUTS))
        shape = tuple(inputs["shape"])
        is_text = shape == TOKEN_IDS
        tokenizer = tokenizers.Tokenizer.read(folder / tokenizers.FILE) if is_text else None
        return cls(shape, inputs["dtype"], names, inputs["crops"], tokenizer, _rule_in(inputs))

    def save(self, folder: Path) -> None:
        inputs = {"shape": list(self.shape), "dtype": self.dtype, "crops": self.crops}
        inputs["pixels"] = self.pixels._asdict()
        if self.tokenizer is not None:
            self.tokenizer.save(folder)
        write_text(folder / _INPUTS, json_files.dumps(inputs))
        write_text(folder / _CLASS_NAMES, json_files.dumps(self.class_names))

    def blank(self, count: int) -> NDArray[Any]:
        """Return a batch to try a model with."""
        return np.ones((count, *(size or 2 for size in self.shape)), self.dtype)


def pixel_rule_in(folder: Path) -> PixelRule:
    """Return the rule in a run's assets, without reading its tokenizer."""
    return _rule_in(_read(folder, _INPUTS))


def _rule_in(inputs: dict[str, Any]) -> PixelRule:
    rule = PixelRule(**inputs["pixels"]) if "pixels" in inputs else _RULE_OF_VERSION_0_1
    integers, floats = (each and (each[0], each[1]) for each in (rule.integers, rule.floats))
    return rule._replace(integers=integers, floats=floats)


def _read(folder: Path, name: str) -> Any:
    try:
        return json.loads((folder / name).read_text("utf-8"))
    except (OSError, ValueError) as error:
        raise BadInputError(f"Cannot read what the model in {folder} takes: {error}.") from None
