"""The export formats by name. Each is a module with `write` and `load`.

One that NNCF can quantize also has the steps apart: `convert`, `runner` and `save`.
"""

from __future__ import annotations

import importlib
from collections.abc import Callable
from typing import Any

from numpy.typing import NDArray

from ....callbacks.core.errors import BadInputError, did_you_mean
from ...process.imports import import_extra

# From a batch of inputs to its logits.
Runner = Callable[[NDArray[Any]], NDArray[Any]]

# Each format's module, and the libraries that it needs to be written.
FORMATS = {
    "keras": ("keras_file", ()),
    "saved_model": ("saved_model", ()),
    "onnx": ("onnx_file", ("onnx", "onnxruntime", "tf2onnx")),
    "openvino": ("openvino_ir", ("openvino",)),
}


class ExportError(OSError):
    """A model could not be exported, or its export is not true to it. The command exits with 1."""


def format_named(name: str) -> Any:
    if name not in FORMATS:
        raise BadInputError(
            f"{name!r} is none of the formats: {', '.join(FORMATS)}.{did_you_mean(name, FORMATS)}"
        )
    return importlib.import_module(f".{FORMATS[name][0]}", __name__)


def library(name: str) -> Any:
    return import_extra(name, "export", "This export")


def require_writers(name: str) -> None:
    for each in FORMATS[name][1]:
        library(each)
