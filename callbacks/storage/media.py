"""Images, tables and histograms in a run. A row has a small object in the place of each.

The object names its kind under `media`, by W&B's name for that kind. A histogram has its `counts`
and `edges`. Any other has the `path` of a file in media/, which is named for its content.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import re
import uuid
from typing import Any, Mapping

from .files import write_bytes
from .run_directory import RunDirectory

MEDIA = "media"
_FILE = re.compile(r"media/[0-9a-f]{16}(\.\w{1,8}){0,2}")
_MOST_ORIGINALS = 1000

# A file has not all that W&B's object has, such as an image's masks. So W&B gets the object itself,
# if that is still in this process.
_originals: dict[str, Any] = {}


def is_media(value: Any) -> bool:
    return type(value) is dict and type(value.get(MEDIA)) is str


def keep_original(original: Any) -> str:
    """Return the `token` by which `take_original` finds an object."""
    token = uuid.uuid4().hex[:12]
    _originals[token] = original
    for old in list(_originals)[:-_MOST_ORIGINALS]:
        _originals.pop(old, None)
    return token


def take_original(value: Mapping[str, Any]) -> Any:
    return _originals.pop(value.get("token", ""), None)


def write_file(directory: RunDirectory, content: bytes, suffix: str) -> str:
    """Keep a file in the run, and return its `path`."""
    name = f"{MEDIA}/{hashlib.sha256(content).hexdigest()[:16]}{suffix}"
    if not (directory.path / name).exists():
        directory.check_ownership()
        (directory.path / MEDIA).mkdir(parents=True, exist_ok=True)
        write_bytes(directory.path / name, content)
    return name


def read_file(directory: RunDirectory, value: Mapping[str, Any]) -> bytes | None:
    """Return the content of an object's file; None if it has none in the run."""
    name = str(value.get("path"))
    with contextlib.suppress(OSError):
        if _FILE.fullmatch(name) and not (directory.path / name).is_symlink():
            return directory.read_product(name)
    return None


def table_in(content: bytes) -> tuple[list[Any], list[list[Any]]]:
    """Return the columns and the rows of a table's file. A damaged file has none."""
    with contextlib.suppress(KeyError, TypeError, ValueError):
        table = json.loads(content)
        return list(table["columns"]), [list(row) for row in table["data"]]
    return [], []
