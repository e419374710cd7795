"""Keeping the images, tables and histograms that callbacks log."""

from __future__ import annotations

import io
from pathlib import Path
from typing import Any

from ..compat.dashboard_clients import caption_of, file_of
from ..storage import json_files, media
from ..storage.run_directory import RunDirectory


def kept(value: Any, directory: RunDirectory, for_wandb: bool = False) -> Any:
    """Return what stands for a logged value in its row. Any file of it is written to the run.

    It takes W&B's objects, Pillow's images and Matplotlib's figures, and lists of them.

    Args:
        value: The value.
        directory: The run.
        for_wandb: Whether W&B is to get its own objects as they are.
    """
    if isinstance(value, (list, tuple)):
        return [kept(each, directory, for_wandb) for each in value]
    kinds = {f"{e.__module__.partition('.')[0]}.{e.__name__}" for e in type(value).__mro__}
    if kinds & {"PIL.Image", "matplotlib.Figure"}:
        content = io.BytesIO()
        (value.savefig if hasattr(value, "savefig") else value.save)(content, format="png")
        return {
            media.MEDIA: "Image",
            "path": media.write_file(directory, content.getvalue(), ".png"),
        }
    if not any(kind.startswith("wandb.") for kind in kinds):
        return value
    token = {"token": media.keep_original(value)} if for_wandb else {}
    return {media.MEDIA: type(value).__name__, **_fields_of(value, kinds, directory), **token}


def _fields_of(value: Any, kinds: set[str], directory: RunDirectory) -> dict[str, Any]:
    if "wandb.Histogram" in kinds:
        return {"counts": value.histogram, "edges": value.bins}
    if "wandb.Table" in kinds:
        table = json_files.dumps({"columns": value.columns, "data": kept(value.data, directory)})
        return {"path": media.write_file(directory, table.encode(), ".json")}
    path = file_of(value)
    if path is None or not Path(path).is_file():
        return {}
    name = media.write_file(directory, Path(path).read_bytes(), "".join(Path(path).suffixes[-2:]))
    return {"path": name, "caption": caption_of(value)}
