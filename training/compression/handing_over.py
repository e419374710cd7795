"""Writing a prepared model as ONNX and as OpenVINO's IR, into a folder of the user's."""

from __future__ import annotations

import tempfile
from pathlib import Path

import keras

from ...callbacks.core.files import sync
from ..models.graph import require_graph
from ..serving.formats import ExportError, format_named, require_writers
from .stripping import for_serving

_FORMATS = ("onnx", "openvino")


def write_onnx_and_openvino(model: keras.Model, folder: Path) -> None:
    """Nothing in the folder changes until each file has been written and loaded back."""
    require_graph(model, "export_dir")
    for name in _FORMATS:
        require_writers(name)
    stripped = for_serving(model, keeps_ranges=True)
    beside = next(each for each in (folder, *folder.parents) if each.is_dir())
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=beside) as scratch:
        for name in _FORMATS:
            format_named(name).write(stripped, Path(scratch))
            try:
                format_named(name).load(Path(scratch))
            except Exception as error:  # Each runtime has its own.
                raise ExportError(f"{name} cannot load its own file: {error}") from None
        folder.mkdir(parents=True, exist_ok=True)
        for file in Path(scratch).iterdir():
            sync(file)
            file.replace(folder / file.name)
