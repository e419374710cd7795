"""Turning the media that a run keeps into W&B's objects."""

from __future__ import annotations

import functools
import tempfile
from pathlib import Path
from typing import Any

from ..storage import media
from ..storage.run_directory import RunDirectory


def as_wandb(value: Any, directory: RunDirectory) -> Any:
    """Return a value of a row as W&B takes it. Media whose file is lost become None."""
    if type(value) is list and any(map(media.is_media, value)):
        return [each for each in (as_wandb(item, directory) for item in value) if each is not None]
    if not media.is_media(value):
        return value
    original = media.take_original(value)
    return _rebuilt(value, directory) if original is None else original


def _rebuilt(value: Any, directory: RunDirectory) -> Any:
    import wandb

    kind = value[media.MEDIA]
    if kind == "Histogram":
        return wandb.Histogram(np_histogram=(value["counts"], value["edges"]))
    content = media.read_file(directory, value)
    if content is None:
        return None
    if kind == "Table":
        columns, rows = media.table_in(content)
        cells = [[as_wandb(cell, directory) for cell in row] for row in rows]
        return wandb.Table(columns=columns, data=cells, allow_mixed_types=True)
    if kind == "Html":
        return wandb.Html(content.decode(errors="replace"), inject=False)
    if kind not in ("Image", "Audio", "Video", "Object3D", "Molecule"):
        return None
    path = Path(_scratch().name, Path(value["path"]).name)  # A bucket's run has no such file here.
    path.write_bytes(content)
    return getattr(wandb, kind)(str(path), caption=value.get("caption"))


@functools.lru_cache(maxsize=None)
def _scratch() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="fitrig-media-")
